// Float weights times float activations, one group of 32 columns at a time.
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

// One column a step, all in fp32. bfloats.h has the other way.
template <class Isa>
struct SingleColumns {
  using Input = FloatGroup;
  using Operand = typename Isa::Floats;
  static constexpr int kColumns = 1;

  template <class Format>
  KT_INLINE static Operand weights(const typename Format::Tile& tile, int column, int first_row) {
    return Format::template values<Isa>(tile, column, first_row);
  }
  KT_INLINE static Operand activations(const Input& input, int step) { return Isa::splat(input.values[step]); }
  KT_INLINE static Operand multiply_add(Operand a, Operand b, Operand sums) { return Isa::multiply_add(a, b, sums); }
};

template <class Isa, bool Scaled, class Step = SingleColumns<Isa>>
struct FloatKernel {
  using Floats = typename Isa::Floats;
  using Input = typename Step::Input;
  using Operand = typename Step::Operand;

  static constexpr int kSteps = kGroupColumns / Step::kColumns;
  static constexpr int kStripColumns = 128 * Step::kColumns;
  static constexpr bool kHoldsSums = false;
  static constexpr int kTokens = Isa::kFloatTokens;
  static constexpr int kDirectTokens = 8;  // up to here, widening a strip does not pay
  static constexpr int kParts = Isa::kPanels * Isa::kPanelParts;

  // A group of weights that is widened as it is read.
  template <class Format>
  struct Packed {
    Tiles<Isa, typename Format::Tile> tiles;
    int group;

    KT_INLINE Operand values(int step, int part) const {
      const int column = group * kGroupColumns + step * Step::kColumns;
      return Step::template weights<Format>(tiles.of(part), column, tiles.first_row(part));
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
    Operand all_values[kSteps][kParts];
    Floats scales[kParts];

    KT_INLINE void assign(const auto& packed) {
      KT_UNROLL_BY(4)
      for (int step = 0; step < kSteps; ++step) {
        for (int part = 0; part < kParts; ++part) all_values[step][part] = packed.values(step, part);
      }
      if constexpr (Scaled) {
        for (int part = 0; part < kParts; ++part) scales[part] = packed.scale(part);
      }
    }

    KT_INLINE Operand values(int step, int part) const { return all_values[step][part]; }
    KT_INLINE Floats scale(int part) const { return scales[part]; }
  };

  // sums[token] += weights * inputs[token][group]. A token's arithmetic depends on neither `Tokens` nor `Weights`.
  template <int Tokens, class Weights, int Parts>
  KT_INLINE static void accumulate(const Weights& weights, const Input* const* inputs, int64_t group,
                                   Floats (*sums)[Parts]) {
    Floats dots[Tokens][Parts] = {};  // a fresh chain for each group, so that consecutive groups overlap
    KT_UNROLL_BY(4)
    for (int step = 0; step < kSteps; ++step) {
      Operand values[Parts];
      for (int part = 0; part < Parts; ++part) values[part] = weights.values(step, part);
      KT_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        const Operand activation = Step::activations(inputs[token][group], step);
        for (int part = 0; part < Parts; ++part) {
          dots[token][part] = Step::multiply_add(values[part], activation, dots[token][part]);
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

  // The same for up to kDirectTokens. A group does not fit the registers, so it is widened for every few of them.
  template <int Tokens = 4>
  KT_INLINE static void accumulate_few(const auto& packed, const Input* const* inputs, int tokens, int64_t group,
                                       Floats (*sums)[kParts]) {
    for (; tokens >= Tokens; tokens -= Tokens, inputs += Tokens, sums += Tokens) {
      accumulate<Tokens>(packed, inputs, group, sums);
    }
    if constexpr (Tokens > 1) accumulate_few<Tokens - 1>(packed, inputs, tokens, group, sums);
  }
};

}  // namespace kt
