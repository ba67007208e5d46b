// The list of weight formats. Tables that are indexed by format follow its order.
#pragma once

#include "formats/codebooks.h"
#include "formats/floats.h"
#include "formats/groups.h"
#include "formats/k_quants.h"
#include "formats/levels.h"
#include "formats/small_blocks.h"

namespace kt {

template <class... Formats>
struct FormatList {};

// clang-format off
using AllFormats = FormatList<
    F32, F16, BF16,
    Q4_0, Q4_1, Q5_0, Q5_1, Q8_0,
    Q2_K, Q3_K, Q4_K, Q5_K, Q6_K,
    IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S,
    IQ4_NL, IQ4_XS, MXFP4, MXFP4_G32, NVFP4, NVFP4_G16,
    INT4_G32, INT4_G32_F16, INT4_G32_BF16, INT4_G32_SYM, INT4_G64, INT4_G128,
    INT8_G32, INT8_G64, INT8_G128,
    FP8_G32, FP8_G64, FP8_G128>;
// clang-format on

}  // namespace kt
