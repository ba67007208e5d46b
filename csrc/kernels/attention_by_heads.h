// Flash attention for one token whose many heads share wide keys, as in absorbed MLA. The heads lie along the vectors,
// so no key is transposed, and the keys may lie anywhere. A head's arithmetic does not depend on the other heads.
#pragma once

#include "kernels/attention.h"

namespace kt {

template <class Isa, class Element>
class AttentionByHeads {
 public:
  static void attend(const HeadBlock& block, const KeyRows& keys, const AttentionState& state) {
    const AttentionByHeads kernel(block, keys, state);
    alignas(64) float weights[kBlockHeads][kTileKeys];
    kernel.score(weights);
    for (int head = 0; head < state.rows; ++head) weigh<Isa>(state, head, {0, keys.count}, weights[head]);
    kernel.add_values(weights);
  }

 private:
  using Floats = typename Isa::Floats;
  using Product = Dense<Isa, float, false>;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kQueryStrip = 128, kStripKeys = 6;   // columns that stay in L1 while so many keys at a time pass
  static constexpr int kValueStrip = 64, kStripHeads = 12;  // likewise

  KT_INLINE AttentionByHeads(const HeadBlock& block, const KeyRows& keys, const AttentionState& state)
      : block_(block), keys_(keys), state_(state) {}

  KT_INLINE static int at_most(int value, int limit) { return value < limit ? value : limit; }

  KT_INLINE void widen(int first_key, int count, int first_column, int columns, float* out) const {
    for (int key = 0; key < count; ++key) {
      const Element* row = static_cast<const Element*>(keys_.rows[first_key + key]) + first_column;
      for (int i = 0; i < columns; i += kLanes) Isa::store_floats(out + key * columns + i, Isa::load_floats(row + i));
    }
  }

  void score(float (*out)[kTileKeys]) const {
    const int heads = (state_.rows + kPanelRows - 1) / kPanelRows * kPanelRows, count = keys_.count;
    alignas(64) float by_key[kTileKeys][kBlockHeads], strip[kStripKeys * kQueryStrip];
    for (int column = 0; column < block_.key_width; column += kQueryStrip) {
      const int columns = at_most(block_.key_width - column, kQueryStrip);
      for (int key = 0; key < count; key += kStripKeys) {
        const int rows = at_most(count - key, kStripKeys);
        widen(key, rows, column, columns, strip);
        Product{strip, columns, block_.queries + column * heads, heads, by_key[key], kBlockHeads}.multiply(
            rows, columns, heads, column > 0);
      }
    }
    for (int key = 0; key < kTileKeys; key += kLanes) {
      for (int head = 0; head < heads; head += kLanes) {
        Floats square[kLanes];
        KT_UNROLL
        for (int i = 0; i < kLanes; ++i)
          square[i] = key + i < count ? Isa::load_floats(by_key[key + i] + head) : Floats{};
        Isa::transpose(square);
        KT_UNROLL
        for (int i = 0; i < kLanes; ++i) Isa::store_floats(out[head + i] + key, square[i]);
      }
    }
  }

  // Meanwhile, it prefetches the next keys at an even pace.
  void add_values(const float (*weights)[kTileKeys]) const {
    const int width = state_.value_width, heads = state_.rows;
    const int steps = (width + kValueStrip - 1) / kValueStrip * ((heads + kStripHeads - 1) / kStripHeads);
    alignas(64) float strip[kTileKeys * kValueStrip];
    for (int column = 0, step = 0; column < width; column += kValueStrip) {
      const int columns = at_most(width - column, kValueStrip);
      widen(0, keys_.count, block_.value_column + column, columns, strip);
      for (int head = 0; head < heads; head += kStripHeads, ++step) {
        prefetch_next<Isa, Element>(keys_, step, steps, block_.key_width);
        Product{weights[head], kTileKeys, strip, columns, state_.sums + head * width + column, width}.multiply(
            at_most(heads - head, kStripHeads), keys_.count, columns, true);
      }
    }
  }

  // Copies cannot alias the floats.
  const HeadBlock block_;
  const KeyRows keys_;
  const AttentionState state_;
};

template <class Isa>
void attend_by_heads(const HeadBlock& block, const KeyRows& keys, const AttentionState& state) {
  (keys.is_half ? AttentionByHeads<Isa, Half>::attend : AttentionByHeads<Isa, float>::attend)(block, keys, state);
}

// From [rows][columns] to [columns][rows], both multiples of 16.
template <class Isa>
void transpose(const float* values, int rows, int columns, float* out) {
  constexpr int kLanes = Isa::kLanes;
  for (int column = 0; column < columns; column += kLanes) {
    for (int row = 0; row < rows; row += kLanes) {
      typename Isa::Floats square[kLanes];
      KT_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = Isa::load_floats(values + (row + i) * columns + column);
      Isa::transpose(square);
      KT_UNROLL
      for (int i = 0; i < kLanes; ++i) Isa::store_floats(out + (column + i) * rows + row, square[i]);
    }
  }
}

}  // namespace kt
