// Pools runs of tokens into the entries of a cache, as in runtime/program.py.
#pragma once

#include <optional>

#include "stack/batch.h"
#include "stack/rope.h"

namespace kt {

struct Compressor {
  struct Inputs {
    Heads values, gates;  // without gates, which then have no data, it takes the mean
    const float *cos, *sin;
    int64_t rope_stride;
  };

  int64_t tokens_per_entry;
  bool overlaps;
  std::span<const float> position_bias, norm_weights;  // either may be empty
  float epsilon, norm_offset;
  Rope rope;  // which may have no frequencies
  Pairing pairing;
  int64_t first_rotated;
  std::optional<int64_t> first_table_column;  // if it takes the first token's cos and sin from the RoPE tables

  int64_t tail_rows() const { return (1 + overlaps) * tokens_per_entry; }
  int64_t tail_width(int64_t values_width, bool has_gates) const {
    return (1 + has_gates) * values_width + (first_table_column ? 4 * rope.inverse_frequencies.size() : 0);
  }

  void run(const Cpu& cpu, std::span<const Sequence> sequences, const Inputs& inputs, const States& tails,
           const KVCache& cache) const;
};

}  // namespace kt
