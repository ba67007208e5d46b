#include "simd/avx512.h"

#include "kernels/make_target.h"

namespace kt {

extern constinit const Target kAvx512Target = make_target<Avx512>(AllFormats{});

}  // namespace kt
