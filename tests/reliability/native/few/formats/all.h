// Takes the place of csrc/formats/all.h, for a quick build: one format of floats, and two of integers.
#pragma once

#include "formats/codebooks.h"
#include "formats/floats.h"
#include "formats/k_quants.h"
#include "formats/small_blocks.h"

namespace kt {

template <class... Formats>
struct FormatList {};

using AllFormats = FormatList<F32, Q8_0, Q4_K>;

}  // namespace kt
