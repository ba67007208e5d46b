#include "simd/avx2.h"

#include "kernels/make_target.h"

namespace kt {

extern constinit const Target kAvx2Target = make_target<Avx2>(AllFormats{});

}  // namespace kt
