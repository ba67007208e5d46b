// Flash attention: a block of queries takes in one tile of keys, and no more scores than that ever exist.
#pragma once

#include "kernels/dense.h"
#include "kernels/rows.h"

namespace kt {

template <class Isa, class Element>
class AttentionKernel {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;

  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kScoreRows = 48;     // whose scores stay in L1
  static constexpr int kStreamedRows = 24;  // up to here, memory sets the pace and transposing the keys does not pay
  static constexpr int kLongKey = 256;      // nor from here, where a dot product's final sum is a small part of it
  static constexpr float kInfinity = __builtin_inff();

 public:
  static void attend(const QueryBlock& block, const KeyTile& tile) {
    // The rows are in order of position, so those that see the tile are a run.
    int first = 0, last = block.rows;
    while (first < last && block.visible[first].end <= tile.first) ++first;
    while (first < last && block.visible[last - 1].begin >= tile.first + tile.count) --last;

    if (last - first <= kStreamedRows) return attend_rows<true>(block, tile, first, last - first, false);
    const bool is_transposed = block.key_width < kLongKey;
    if (is_transposed) transpose_keys(tile, block.key_width, block.scratch);
    for (int row = first; row < last; row += kScoreRows) {
      attend_rows<false>(block, tile, row, last - row < kScoreRows ? last - row : kScoreRows, is_transposed);
    }
  }

 private:
  template <bool Ahead>
  static void attend_rows(const QueryBlock& block, const KeyTile& tile, int first, int rows, bool is_transposed) {
    alignas(64) float scores[kScoreRows][kTileKeys];
    const int width = block.key_width;
    const float* queries = block.queries + first * width;
    const int64_t ahead = kTileKeys * tile.stride;
    if (is_transposed) {
      Dense<Isa, float, false>{queries, width, block.scratch, kTileKeys, scores[0], kTileKeys}.multiply(
          rows, width, kTileKeys, false);
    } else {
      Dense<Isa, Element, Ahead>{queries,   width, static_cast<const Element*>(tile.keys), tile.stride, scores[0],
                                 kTileKeys, ahead}
          .multiply_transposed(rows, tile.count, width);
    }
    for (int row = 0; row < rows; ++row) weigh(block, tile, first + row, scores[row]);
    float* sums = block.sums + first * block.value_width;
    Dense<Isa, Element, Ahead>{
        scores[0], kTileKeys, static_cast<const Element*>(tile.values), tile.stride, sums, block.value_width, ahead}
        .multiply(rows, tile.count, block.value_width, true);
  }

  // Turns a row's scores into weights, 2^(score - peak). The peak need only be near the greatest score, so it rarely
  // moves.
  KT_INLINE static void weigh(const QueryBlock& block, const KeyTile& tile, int row, float* row_scores) {
    constexpr int kVectors = kTileKeys / kLanes;
    constexpr float kHeadroom = 16;
    Floats scores[kVectors];
    for (int i = 0; i < kVectors; ++i) scores[i] = Isa::load_floats(row_scores + i * kLanes);

    const int64_t begin = block.visible[row].begin - tile.first, end = block.visible[row].end - tile.first;
    if (begin > 0 || end < kTileKeys || tile.count < kTileKeys) {
      const int low = begin > 0 ? static_cast<int>(begin) : 0,
                high = end < tile.count ? static_cast<int>(end) : tile.count;
      Ints keys;
      for (int lane = 0; lane < kLanes; ++lane) keys[lane] = lane;
      for (int i = 0; i < kVectors; ++i, keys += kLanes) {
        scores[i] = keys >= low && keys < high ? scores[i] : Isa::splat(-kInfinity);
      }
    }

    Floats greatest = scores[0];
    for (int i = 1; i < kVectors; ++i) greatest = scores[i] > greatest ? scores[i] : greatest;
    float* totals = block.totals + row * kPanelRows;
    Floats total = Isa::load_floats(totals), peak = Isa::splat(block.peaks[row]);
    if (Isa::any(greatest > peak + kHeadroom)) {
      const Floats new_peak = Isa::greatest(greatest), decay = weight_of(peak - new_peak);
      float* sums = block.sums + row * block.value_width;
      for (int i = 0; i < block.value_width; i += kLanes)
        Isa::store_floats(sums + i, Isa::load_floats(sums + i) * decay);
      total *= decay;
      peak = new_peak;
      block.peaks[row] = peak[0];
    }
    for (int i = 0; i < kVectors; ++i) {
      const Floats weights = weight_of(scores[i] - peak);
      Isa::store_floats(row_scores + i * kLanes, weights);
      total += weights;
    }
    Isa::store_floats(totals, total);
  }

  // Negligible weights are zero, because subnormal products are slow.
  KT_INLINE static Floats weight_of(Floats exponent) { return exponent < -60 ? Floats{} : power_of_two<Isa>(exponent); }

  // out[column][key], with the last key repeated to fill the tile.
  static void transpose_keys(const KeyTile& tile, int width, float* out) {
    for (int first = 0; first < kTileKeys; first += kLanes) {
      for (int column = 0; column < width; column += kLanes) {
        Floats square[kLanes];
        KT_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          const int key = first + i < tile.count ? first + i : tile.count - 1;
          square[i] = Isa::load_floats(static_cast<const Element*>(tile.keys) + key * tile.stride + column);
        }
        Isa::transpose(square);
        KT_UNROLL
        for (int i = 0; i < kLanes; ++i) Isa::store_floats(out + (column + i) * kTileKeys + first, square[i]);
      }
    }
  }
};

template <class Isa>
void attend(const QueryBlock& block, const KeyTile& tile) {
  (tile.is_half ? AttentionKernel<Isa, Half>::attend : AttentionKernel<Isa, float>::attend)(block, tile);
}

}  // namespace kt
