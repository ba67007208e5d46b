// The list of weight formats. Tables that are indexed by format follow its order.
#pragma once

#include "formats/floats.h"
#include "formats/k_quants.h"
#include "formats/small_blocks.h"

namespace kt {

template <class... Formats>
struct FormatList {};

using AllFormats = FormatList<F32, F16, BF16, Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K>;

}  // namespace kt
