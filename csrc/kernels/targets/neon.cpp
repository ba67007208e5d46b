#include "simd/neon.h"

#include "kernels/make_target.h"

namespace kt {

extern constinit const Target kNeonTarget = make_target<Neon>(AllFormats{});

}  // namespace kt
