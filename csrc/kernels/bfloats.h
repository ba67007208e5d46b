// Activations and weights as pairs of bfloats, for the instructions that multiply those.
#pragma once

#include "formats/floats.h"
#include "simd/vectors.h"

namespace kt {

constexpr int kGroupPairs = kGroupColumns / 2;
constexpr int kExactTerms = 3;  // of 8 bits each, as fp32 has 24

// 32 activations, each the sum of `Terms` bfloats.
template <int Terms>
struct BfloatGroup {
  uint32_t pairs[Terms][kGroupPairs];
};

template <class Isa, int Terms>
KT_INLINE void encode_group(const float* values, BfloatGroup<Terms>& group) {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  Floats first = Isa::load_floats(values), second = Isa::load_floats(values + Isa::kLanes);
  for (int term = 0; term + 1 < Terms; ++term) {
    const auto first_top = Floats(Words(first) & 0xffff0000), second_top = Floats(Words(second) & 0xffff0000);
    Isa::store(group.pairs[term], Isa::to_bfloats(first_top, second_top));
    first -= first_top;
    second -= second_top;
  }
  Isa::store(group.pairs[Terms - 1], Isa::to_bfloats(first, second));
}

// The formats whose stored values are all bfloats: BF16, and FP8 before its scale.
template <class Format>
concept HoldsBfloats = std::is_same_v<Format, BF16> || Format::kScaled;

// For FloatKernel: two columns a step, with the activations rounded.
template <class Isa>
struct PairedColumns {
  using Input = BfloatGroup<1>;
  using Operand = typename Isa::Words;
  static constexpr int kColumns = 2;

  template <class Format>
  KT_INLINE static Operand weights(const typename Format::Tile& tile, int column, int first_row) {
    if constexpr (std::is_same_v<Format, BF16>) {
      return Isa::pair_up(Isa::template load<Operand>(&tile.values[column]));
    } else {
      return Isa::pair_up(Isa::to_bfloats(Format::template values<Isa>(tile, column, first_row),
                                          Format::template values<Isa>(tile, column + 1, first_row)));
    }
  }
  KT_INLINE static Operand activations(const Input& input, int step) { return Isa::splat_word(&input.pairs[0][step]); }
  KT_INLINE static auto multiply_add(Operand a, Operand b, typename Isa::Floats sums) {
    return Isa::multiply_pairs(a, b, sums);
  }
};

}  // namespace kt
