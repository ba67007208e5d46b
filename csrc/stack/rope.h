// Rotary position embeddings.
#pragma once

#include <span>

#include "kernels/target.h"

namespace kt {

// Which columns turn together, and where they are afterwards.
enum class Pairing { kHalves, kNeighbours, kNeighboursToHalves };

// RoPE whose frequencies do not depend on the context's length.
struct Rope {
  std::span<const float> inverse_frequencies;
  float scale;

  // One row of each table.
  void tables(float position, float* cos, float* sin) const;
};

void apply_rope(const Target& target, float* values, int64_t pairs, Pairing pairing, const float* cos, const float* sin,
                bool is_inverse = false);

}  // namespace kt
