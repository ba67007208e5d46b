// Float weights times fp32 activations, one group of 32 columns at a time.
#pragma once

#include "simd/vectors.h"

namespace kt {

template <class Isa, class Format>
struct FloatKernel {
  using Floats = typename Isa::Floats;
  using Tile = typename Format::Tile;

  struct Input {
    float values[kGroupColumns];
  };

  static constexpr int kTokens = Isa::kFloatTokens;
  static constexpr int kParts = Isa::kParts;

  // A group of weights that is widened as it is read.
  struct Packed {
    const Tile& tile;
    int group;  // always 0: a tile is one group

    KT_INLINE Floats weights(int column, int part) const {
      return Format::template load<Isa>(&tile.values[column][part * Isa::kLanes]);
    }
  };

  // The same, widened once for many tokens.
  struct Unpacked {
    Floats values[kGroupColumns][kParts];

    KT_INLINE void assign(const Packed& packed) {
      for (int column = 0; column < kGroupColumns; ++column) {
        for (int part = 0; part < kParts; ++part) values[column][part] = packed.weights(column, part);
      }
    }

    KT_INLINE Floats weights(int column, int part) const { return values[column][part]; }
  };

  KT_INLINE static void encode(const float* values, Input& input) { std::memcpy(&input, values, sizeof input); }

  // sums[token] += weights * inputs[token][group]. A token's arithmetic depends on neither `Tokens` nor `Weights`.
  template <int Tokens, class Weights>
  KT_INLINE static void accumulate(const Weights& weights, const Input* const* inputs, int64_t group,
                                   Floats (*sums)[kParts]) {
    Floats dots[Tokens][kParts] = {};  // a fresh chain for each group, so that consecutive groups overlap
    KT_UNROLL_BY(4)
    for (int column = 0; column < kGroupColumns; ++column) {
      Floats values[kParts];
      for (int part = 0; part < kParts; ++part) values[part] = weights.weights(column, part);
      KT_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        const Floats activation = Isa::splat(inputs[token][group].values[column]);
        for (int part = 0; part < kParts; ++part) {
          dots[token][part] = Isa::multiply_add(values[part], activation, dots[token][part]);
        }
      }
    }
    KT_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      for (int part = 0; part < kParts; ++part) sums[token][part] += dots[token][part];
    }
  }
};

}  // namespace kt
