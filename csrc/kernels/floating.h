// Float weights times fp32 activations, one group of 32 columns at a time.
#pragma once

#include "simd/vectors.h"

namespace kt {

struct FloatGroup {
  float values[kGroupColumns];
};

template <class Isa>
KT_INLINE void encode_group(const float* values, FloatGroup& group) {
  std::memcpy(&group, values, sizeof group);
}

template <class Isa, bool Scaled>
struct FloatKernel {
  using Floats = typename Isa::Floats;
  using Input = FloatGroup;

  static constexpr int kStripColumns = 128;
  static constexpr bool kHoldsSums = false;
  static constexpr int kTokens = Isa::kFloatTokens;
  static constexpr int kParts = Isa::kPanels * Isa::kPanelParts;

  // A group of weights that is widened as it is read.
  template <class Format>
  struct Packed {
    Tiles<Isa, typename Format::Tile> tiles;
    int group;

    KT_INLINE Floats values(int column, int part) const {
      return Format::template values<Isa>(tiles.of(part), group * kGroupColumns + column, tiles.first_row(part));
    }
    KT_INLINE Floats scale(int part) const {
      return Format::template scale<Isa>(tiles.of(part), tiles.first_row(part));
    }

    // The weights of one quad's columns.
    KT_INLINE void widen(int quad, int part, Floats* weights) const {
      for (int i = 0; i < kQuadColumns; ++i) {
        weights[i] = values(quad * kQuadColumns + i, part);
        if constexpr (Scaled) weights[i] *= scale(part);
      }
    }
  };

  // The same, widened once for many tokens.
  struct Unpacked {
    Floats all_values[kGroupColumns][kParts];
    Floats scales[kParts];

    KT_INLINE void assign(const auto& packed) {
      KT_UNROLL_BY(4)
      for (int column = 0; column < kGroupColumns; ++column) {
        for (int part = 0; part < kParts; ++part) all_values[column][part] = packed.values(column, part);
      }
      if constexpr (Scaled) {
        for (int part = 0; part < kParts; ++part) scales[part] = packed.scale(part);
      }
    }

    KT_INLINE Floats values(int column, int part) const { return all_values[column][part]; }
    KT_INLINE Floats scale(int part) const { return scales[part]; }
  };

  // sums[token] += weights * inputs[token][group]. A token's arithmetic depends on neither `Tokens` nor `Weights`.
  template <int Tokens, class Weights, int Parts>
  KT_INLINE static void accumulate(const Weights& weights, const Input* const* inputs, int64_t group,
                                   Floats (*sums)[Parts]) {
    Floats dots[Tokens][Parts] = {};  // a fresh chain for each group, so that consecutive groups overlap
    KT_UNROLL_BY(4)
    for (int column = 0; column < kGroupColumns; ++column) {
      Floats values[Parts];
      for (int part = 0; part < Parts; ++part) values[part] = weights.values(column, part);
      KT_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        const Floats activation = Isa::splat(inputs[token][group].values[column]);
        for (int part = 0; part < Parts; ++part) {
          dots[token][part] = Isa::multiply_add(values[part], activation, dots[token][part]);
        }
      }
    }
    KT_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      for (int part = 0; part < Parts; ++part) {
        if constexpr (Scaled) dots[token][part] *= weights.scale(part);
        sums[token][part] += dots[token][part];
      }
    }
  }
};

}  // namespace kt
