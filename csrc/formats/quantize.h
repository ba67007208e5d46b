// Round-to-nearest quantization of float weights, giving the same blocks as ggml's reference quantizer.
#pragma once

#include "formats/format.h"
#include "formats/tile.h"

namespace kt {

// Rounds to nearest, ties to even.
Half to_half(float value);

// Writes `count` values (a multiple of 32) as source blocks.
using Quantizer = void (*)(const float* values, int64_t count, std::byte* blocks);

// Throws std::invalid_argument unless the format is Q8_0 or Q4_0.
Quantizer find_quantizer(const Format& format);

}  // namespace kt
