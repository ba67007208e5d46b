// What the units in this folder define. Each has compiler flags of its own, so nothing of one may be called before
// dispatch.cpp has found its instructions in the CPU.
#pragma once

#include "kernels/target.h"

namespace kt {

extern const Target kPortableTarget, kAvx2Target, kAvx512Target, kNeonTarget;

// These take one of the above, and replace some of its products.
const Target& avx_vnni_target();
const Target& avx512_bf16_target();
const Target& amx_target();
const Target& amx_bf16_target();

}  // namespace kt
