// Flash attention: a block of queries takes in one tile of keys, and no more scores than that ever exist.
//
// A row's arithmetic depends only on the keys that it sees, and not on the other rows or on what else the tile holds.
#pragma once

#include "kernels/dense.h"
#include "kernels/rows.h"

namespace kt {

// Negligible weights are zero, because subnormal products are slow.
template <class Isa>
KT_INLINE typename Isa::Floats weight_of(typename Isa::Floats exponent) {
  return exponent < -60 ? typename Isa::Floats{} : power_of_two<Isa>(exponent);
}

// Places in the tile, which count from the multiple of kTileKeys before it.
struct Places {
  int begin, end;

  KT_INLINE int size() const { return end - begin; }
  KT_INLINE Places whole_panels() const {
    return {begin / kPanelRows * kPanelRows, (end + kPanelRows - 1) / kPanelRows * kPanelRows};
  }
};

// Turns a row's scores into weights, 2^(score - peak). The peak need only be near the greatest score, so it rarely
// moves.
template <class Isa>
KT_INLINE void weigh(const AttentionState& state, int row, Places seen, float* row_scores) {
  using Floats = typename Isa::Floats;
  constexpr int kLanes = Isa::kLanes, kVectors = kTileKeys / kLanes;
  constexpr float kHeadroom = 16;
  Floats scores[kVectors];
  for (int i = 0; i < kVectors; ++i) scores[i] = Isa::load_floats(row_scores + i * kLanes);

  if (seen.size() < kTileKeys) {
    typename Isa::Ints places;
    for (int lane = 0; lane < kLanes; ++lane) places[lane] = lane;
    for (int i = 0; i < kVectors; ++i, places += kLanes) {
      scores[i] = places >= seen.begin && places < seen.end ? scores[i] : Isa::splat(-__builtin_inff());
    }
  }

  Floats greatest = scores[0];
  for (int i = 1; i < kVectors; ++i) greatest = scores[i] > greatest ? scores[i] : greatest;
  float* totals = state.totals + row * kPanelRows;
  Floats total = Isa::load_floats(totals), peak = Isa::splat(state.peaks[row]);
  if (Isa::any(greatest > peak + kHeadroom)) {
    const Floats new_peak = Isa::greatest(greatest);
    if (peak[0] != kNoPeak) {
      const Floats decay = weight_of<Isa>(peak - new_peak);
      float* sums = state.sums + row * state.value_width;
      for (int i = 0; i < state.value_width; i += kLanes)
        Isa::store_floats(sums + i, Isa::load_floats(sums + i) * decay);
      total *= decay;
    }
    peak = new_peak;
    state.peaks[row] = peak[0];
  }
  for (int i = 0; i < kVectors; ++i) {
    const Floats weights = weight_of<Isa>(scores[i] - peak);
    Isa::store_floats(row_scores + i * kLanes, weights);
    total += weights;
  }
  Isa::store_floats(totals, total);
}

template <class Isa, class Element>
class AttentionKernel {
 public:
  static void attend(const QueryBlock& block, const KeyTile& tile, const AttentionState& state) {
    AttentionKernel(block, tile, state).run();
  }

 private:
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;

  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kScoreRows = 48;        // whose scores stay in L1
  static constexpr int kPrefetchingRows = 12;  // the last of many, which take about as long as memory does
  static constexpr int kLongKey = 256;  // from here on, a dot product's final sum costs less than transposing the keys
  static constexpr int kStripColumns = 64;  // of transposed keys, which stay in L1 beside the tile
  static constexpr int kStepColumns = 16;   // of one key, which are transposed for a step of the readahead

  KT_INLINE AttentionKernel(const QueryBlock& block, const KeyTile& tile, const AttentionState& state)
      : block_(block),
        tile_(tile),
        state_(state),
        start_(tile.first / kTileKeys * kTileKeys),
        held_{static_cast<int>(tile.first - start_), static_cast<int>(tile.first - start_) + tile.count} {}

  KT_INLINE void run() const {
    // The rows are in order of position, so those that see the tile are a run.
    int first = 0, last = state_.rows;
    while (first < last && block_.visible[first].end <= tile_.first) ++first;
    while (first < last && block_.visible[last - 1].begin >= tile_.first + tile_.count) --last;
    if (first == last) return;

    // A hidden key's weight is 0, which changes no sum unless its value is not finite. Then each row goes alone.
    const bool hides_keys = seen_by(first).end < held_.end || seen_by(last - 1).begin > held_.begin;
    const int step = hides_keys && !has_finite_values() ? 1 : kScoreRows;
    const bool is_one_pass = last - first <= step;
    if (!is_one_pass) {
      if (has_short_keys()) transpose_keys<false>(0, block_.key_width, nullptr);
      const int end = last - (step < kPrefetchingRows ? step : kPrefetchingRows);
      for (; first < end; first += step)
        attend_rows<false>(first, end - first < step ? end - first : step, false, nullptr);
      first = end;
    }
    Readahead ahead = readahead(last - first, is_one_pass);
    attend_rows<true>(first, last - first, is_one_pass, &ahead);
  }

  // The two ways to compute scores round differently, so nothing else may choose between them.
  KT_INLINE bool has_short_keys() const { return block_.key_width < kLongKey; }

  KT_INLINE Places seen_by(int row) const {
    const int64_t begin = block_.visible[row].begin - start_, end = block_.visible[row].end - start_;
    return {begin > held_.begin ? static_cast<int>(begin) : held_.begin,
            end < held_.end ? static_cast<int>(end) : held_.end};
  }

  KT_INLINE const Element* at(const void* keys_or_values, int place) const {
    return static_cast<const Element*>(keys_or_values) + (place - held_.begin) * tile_.stride;
  }

  // Spreads the next tile over all that is done for those rows.
  KT_INLINE Readahead readahead(int rows, bool transposes) const {
    if (!tile_.next) return {reinterpret_cast<uintptr_t>(tile_.keys), 0, 1};
    using Products = Dense<Isa, Element, true>;
    const int width = block_.key_width;
    const int steps =
        Products::steps(rows, kTileKeys, state_.value_width) +
        (has_short_keys() ? Products::steps(rows, width, kTileKeys) + transposes * kTileKeys * width / kStepColumns
                          : Products::transposed_steps(rows, kTileKeys, width));
    return {reinterpret_cast<uintptr_t>(tile_.next), tile_.next_count * tile_.stride * sizeof(Element), steps};
  }

  // `transposes` says that short keys are not in the scratch memory yet.
  template <bool Ahead>
  void attend_rows(int first, int rows, bool transposes, Readahead* ahead) const {
    alignas(64) float scores[kScoreRows][kTileKeys];
    const Places seen{seen_by(first).begin, seen_by(first + rows - 1).end};
    const int width = block_.key_width;
    const float* queries = block_.queries + first * width;
    const int64_t stride = tile_.stride;
    float* weights = scores[0] + seen.begin;
    if (has_short_keys()) {
      const Places places = seen.whole_panels();
      const int strip = transposes ? kStripColumns : width;
      for (int column = 0; column < width; column += strip) {
        const int columns = width - column < strip ? width - column : strip;
        if (transposes) transpose_keys<Ahead>(column, columns, ahead);
        const float* keys = block_.scratch + places.begin;
        Dense<Isa, float, Ahead>{queries + column, width, keys, kTileKeys, scores[0] + places.begin, kTileKeys, ahead}
            .multiply(rows, columns, places.size(), column > 0);
      }
    } else {
      Dense<Isa, Element, Ahead>{queries, width, at(tile_.keys, seen.begin), stride, weights, kTileKeys, ahead}
          .multiply_transposed(rows, seen.size(), width);
    }
    for (int row = 0; row < rows; ++row) weigh<Isa>(state_, first + row, seen_by(first + row), scores[row]);
    float* sums = state_.sums + first * state_.value_width;
    Dense<Isa, Element, Ahead>{weights, kTileKeys, at(tile_.values, seen.begin), stride, sums, state_.value_width,
                               ahead}
        .multiply(rows, seen.size(), state_.value_width, true);
  }

  bool has_finite_values() const {
    Ints has_nan{};
    for (int place = held_.begin; place < held_.end; ++place) {
      for (int i = 0; i < state_.value_width; i += kLanes)
        has_nan |= Isa::load_floats(at(tile_.values, place) + i) * 0 != 0;
    }
    return !Isa::any(has_nan);
  }

  // Some columns of the keys, as scratch[column][place].
  template <bool Ahead>
  void transpose_keys(int first_column, int columns, Readahead* readahead) const {
    Readahead ahead = Ahead ? *readahead : Readahead{};
    const Places held = held_, places = held.whole_panels();
    const int64_t stride = tile_.stride;
    for (int first = places.begin; first < places.end; first += kLanes) {
      float* out = block_.scratch + first;
      for (int column = 0; column < columns; column += kLanes) {
        Floats square[kLanes];
        if (first >= held.begin && first + kLanes <= held.end) {
          const Element* key = at(tile_.keys, first) + first_column + column;
          KT_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            if (Ahead && i % 4 == 0) ahead.advance(4 * kLanes / kStepColumns);
            square[i] = Isa::load_floats(key + i * stride);
          }
        } else {
          KT_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            const bool is_held = first + i >= held.begin && first + i < held.end;
            square[i] = is_held ? Isa::load_floats(at(tile_.keys, first + i) + first_column + column) : Floats{};
          }
        }
        Isa::transpose(square);
        KT_UNROLL
        for (int i = 0; i < kLanes; ++i) Isa::store_floats(out + (column + i) * kTileKeys, square[i]);
      }
    }
    if constexpr (Ahead) *readahead = ahead;
  }

  // Copies cannot alias the floats.
  const QueryBlock block_;
  const KeyTile tile_;
  const AttentionState state_;
  const int64_t start_;  // the position of place 0
  const Places held_;
};

template <class Isa>
void attend(const QueryBlock& block, const KeyTile& tile, const AttentionState& state) {
  (tile.is_half ? AttentionKernel<Isa, Half>::attend : AttentionKernel<Isa, float>::attend)(block, tile, state);
}

// If a row has seen no key in one of the two, it gets just what it has in the other.
template <class Isa>
void merge_states(const AttentionState& shared_state, const AttentionState& shared_other) {
  constexpr int kLanes = Isa::kLanes;
  const AttentionState state = shared_state, other = shared_other;  // copies cannot alias the floats
  for (int first = 0; first < state.rows; first += kLanes) {
    const int rows = state.rows - first < kLanes ? state.rows - first : kLanes;
    const auto own = load_some<Isa>(state.peaks + first, rows), others = load_some<Isa>(other.peaks + first, rows);
    const auto peaks = others > own ? others : own;
    store_some<Isa>(state.peaks + first, peaks, rows);
    float decays[2][kLanes];
    Isa::store_floats(decays[0], weight_of<Isa>(own - peaks));
    Isa::store_floats(decays[1], weight_of<Isa>(others - peaks));
    for (int row = 0; row < rows; ++row) {
      const auto decay = Isa::splat(decays[0][row]), other_decay = Isa::splat(decays[1][row]);
      const auto add = [&](float* sums, const float* added, int i) __attribute__((always_inline)) {
        Isa::store_floats(
            sums + i, Isa::multiply_add(Isa::load_floats(added + i), other_decay, Isa::load_floats(sums + i) * decay));
      };
      add(state.totals, other.totals, (first + row) * kPanelRows);
      for (int i = 0; i < state.value_width; i += kLanes)
        add(state.sums, other.sums, (first + row) * state.value_width + i);
    }
  }
}

}  // namespace kt
