// The scores by which sparse attention selects its entries. A score's arithmetic depends only on its own query and key.
#pragma once

#include "kernels/dense.h"

namespace kt {

template <class Isa, class Element>
class IndexerKernel {
 public:
  static void score(const IndexerQueries& queries, const KeyRows& keys) {
    transpose(keys, queries.width, queries.scratch);
    const int rows = queries.count * queries.heads, width = queries.width;
    const int passes = (rows + kScoreRows - 1) / kScoreRows;
    for (int pass = 0; pass < passes; ++pass) {
      prefetch_next<Isa, Element>(keys, pass, passes, width);
      alignas(64) float products[kScoreRows][kTileKeys];
      const int first = pass * kScoreRows, count = rows - first < kScoreRows ? rows - first : kScoreRows;
      Dense<Isa, float, false>{
          queries.values + first * width, width, queries.scratch, kTileKeys, products[0], kTileKeys}
          .multiply(count, width, kTileKeys, false);
      for (int i = 0; i < count; ++i) add_head(queries, first + i, products[i]);
    }
  }

 private:
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kScoreRows = 12;  // whose products stay in L1 beside the keys

  // To [width][kTileKeys]. The first key stands in for those that the tile lacks.
  static void transpose(const KeyRows& keys, int width, float* out) {
    for (int first = 0; first < kTileKeys; first += kLanes) {
      const Element* rows[kLanes];
      for (int i = 0; i < kLanes; ++i)
        rows[i] = static_cast<const Element*>(keys.rows[first + i < keys.count ? first + i : 0]);
      for (int column = 0; column < width; column += kLanes) {
        Floats square[kLanes];
        KT_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = Isa::load_floats(rows[i] + column);
        Isa::transpose(square);
        KT_UNROLL
        for (int i = 0; i < kLanes; ++i) Isa::store_floats(out + (column + i) * kTileKeys + first, square[i]);
      }
    }
  }

  KT_INLINE static void add_head(const IndexerQueries& queries, int row, const float* products) {
    float* scores = queries.scores + row / queries.heads * queries.scores_stride;
    if (!queries.head_weights) return (void)std::memcpy(scores, products, kTileKeys * sizeof(float));
    const bool is_first = row % queries.heads == 0;
    const Floats weight = Isa::splat(queries.head_weights[row]);
    for (int i = 0; i < kTileKeys; i += kLanes) {
      const Floats sum = is_first ? Floats{} : Isa::load_floats(scores + i);
      Isa::store_floats(scores + i, Isa::multiply_add(Isa::at_least(Isa::load_floats(products + i), 0), weight, sum));
    }
  }
};

template <class Isa>
void score_entries(const IndexerQueries& queries, const KeyRows& keys) {
  (keys.is_half ? IndexerKernel<Isa, Half>::score : IndexerKernel<Isa, float>::score)(queries, keys);
}

}  // namespace kt
