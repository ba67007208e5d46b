#include "simd/portable.h"

#include "kernels/make_target.h"

namespace kt {

extern constinit const Target kPortableTarget = make_target<Portable>(AllFormats{});

}  // namespace kt
