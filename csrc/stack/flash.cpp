#include "stack/flash.h"

#include <atomic>
#include <cmath>
#include <numeric>

#include "runtime/memory.h"

namespace kt {
namespace {

constexpr int64_t kLeastPieceKeys = 256;

// Some tokens of one sequence, with all the query heads that share one key head.
struct QueryGroup {
  const Sequence* sequence;
  Range rows;
  int64_t key_head;
  Range keys;
  Partition pieces;     // of the keys
  int64_t first_state;  // in the shared states, if there are several pieces
};

class Run {
 public:
  Run(const Flash& flash, const Cpu& cpu, std::span<const Sequence> sequences)
      : flash_(flash),
        cpu_(cpu),
        heads_per_key_(flash.queries.count / flash.key_heads),
        key_width_(padded(flash.queries.width)),
        value_width_(padded(flash.out.width)) {
    int64_t keys = 0;
    for (const Sequence& sequence : sequences) {
      for_each_piece(sequence.rows, std::max<int64_t>(1, flash.block_rows / heads_per_key_), [&](Range rows) {
        const Range seen{visible(sequence, rows.begin).begin, visible(sequence, rows.end - 1).end};
        for (int64_t head = 0; head < flash.key_heads; ++head) groups_.push_back({&sequence, rows, head, seen, {}, 0});
        keys += seen.size() * flash.key_heads;
      });
    }
    std::ranges::stable_sort(groups_, std::greater{},
                             [](const QueryGroup& group) { return group.rows.size() * group.keys.size(); });

    const int64_t piece_keys = std::max(kLeastPieceKeys, ceil_div(keys, cpu.threads == 1 ? 1 : 4 * cpu.threads));
    int64_t shared_floats = 0;
    for (QueryGroup& group : groups_) {
      const int64_t count = std::max<int64_t>(1, group.keys.size());  // a group of padding still has its zeros to write
      group.pieces = Partition(count, std::max<int64_t>(1, count / piece_keys), kTileKeys);
      group.first_state = shared_floats;
      if (group.pieces.count() > 1) shared_floats += group.pieces.count() * state_floats(group);
      for (int64_t piece = 0; piece < group.pieces.count(); ++piece) tasks_.push_back({&group, piece});
    }
    shared_states_ = Scratch<float>(shared_floats);
  }

  void run(const std::function<TileReader(const Sequence&, int64_t)>& make_reader) {
    std::vector<std::atomic<int64_t>> finished(groups_.size());
    parallel_for(cpu_.team(), tasks_.size(), [&](int64_t task) {
      const auto [group, piece] = tasks_[task];
      const int64_t pieces = group->pieces.count(), size = state_floats(*group);
      const Scratch<float> own_state(pieces == 1 ? size : 0);
      float* states = pieces == 1 ? own_state.data() : shared_states_.data() + group->first_state;
      attend(*group, piece, make_reader(*group->sequence, group->key_head), states + piece * size);
      if (++finished[group - groups_.data()] == pieces) finish(*group, states);
    });
  }

 private:
  struct Task {
    const QueryGroup* group;
    int64_t piece;
  };

  // What a group has gathered from some keys, laid out as QueryBlock describes.
  struct State {
    float *sums, *totals, *peaks;
  };

  int64_t query_rows(const QueryGroup& group) const { return group.rows.size() * heads_per_key_; }
  int64_t state_floats(const QueryGroup& group) const {
    return padded(query_rows(group) * (value_width_ + kPanelRows + 1));
  }
  State state_at(const QueryGroup& group, float* floats) const {
    return {floats, floats + query_rows(group) * value_width_,
            floats + query_rows(group) * (value_width_ + kPanelRows)};
  }

  Range visible(const Sequence& sequence, int64_t row) const {
    const int64_t end = sequence.token(row) + 1;
    return {std::min(end, std::max(sequence.padding, flash_.window ? end - flash_.window : 0)), end};
  }

  void attend(const QueryGroup& group, int64_t piece, const TileReader& read, float* floats) const {
    const int64_t rows = query_rows(group), width = flash_.queries.width;
    const Scratch<float> queries(rows * key_width_), scratch(key_width_ * kTileKeys);
    std::vector<Range> ranges(rows);
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t row = group.rows.begin + i / heads_per_key_;
      float* query = queries.data() + i * key_width_;
      std::fill_n(query, key_width_, 0.0f);
      cpu_.target.add_scaled(flash_.queries.at(row, group.key_head * heads_per_key_ + i % heads_per_key_),
                             flash_.scale * kLog2E, width, query);
      ranges[i] = visible(*group.sequence, row);
    }
    const State state = state_at(group, floats);
    std::fill(state.sums, state.peaks, 0.0f);
    std::fill_n(state.peaks, rows, -std::numeric_limits<float>::max());

    const QueryBlock queries_block{static_cast<int>(rows),
                                   static_cast<int>(key_width_),
                                   static_cast<int>(value_width_),
                                   queries.data(),
                                   ranges.data(),
                                   state.peaks,
                                   state.totals,
                                   state.sums,
                                   scratch.data()};
    const Range part = group.pieces[piece];
    for (Range keys{group.keys.begin + part.begin, std::min(group.keys.end, group.keys.begin + part.end)};
         keys.size() > 0;) {
      const KeyTile tile = read(keys);
      cpu_.target.attend(queries_block, tile);
      keys.begin += tile.count;
    }
  }

  // Joins the pieces' states into weighted averages.
  void finish(const QueryGroup& group, float* states) const {
    const int64_t pieces = group.pieces.count(), size = state_floats(group);
    const State state = state_at(group, states);
    for (int64_t i = 0; i < query_rows(group); ++i) {
      const int64_t head = group.key_head * heads_per_key_ + i % heads_per_key_;
      float peak = flash_.sinks ? flash_.sinks[head] * kLog2E : state.peaks[i];
      for (int64_t piece = 0; piece < pieces; ++piece) peak = std::max(peak, state.peaks[piece * size + i]);
      const auto share = [&](float score) { return score == peak ? 1 : std::exp2(score - peak); };

      float total = flash_.sinks ? share(flash_.sinks[head] * kLog2E) : 0;
      for (int64_t piece = 0; piece < pieces; ++piece) {
        const float* lanes = state.totals + piece * size + i * kPanelRows;
        total += share(state.peaks[piece * size + i]) * std::reduce(lanes, lanes + kPanelRows);
      }
      float* out = flash_.out.at(group.rows.begin + i / heads_per_key_, head);
      std::fill_n(out, flash_.out.width, 0.0f);
      if (total == 0) continue;  // padding sees no key
      for (int64_t piece = 0; piece < pieces; ++piece) {
        const float factor = share(state.peaks[piece * size + i]) / total;
        cpu_.target.add_scaled(state.sums + piece * size + i * value_width_, factor, flash_.out.width, out);
      }
    }
  }

  const Flash& flash_;
  const Cpu& cpu_;
  const int64_t heads_per_key_, key_width_, value_width_;
  std::vector<QueryGroup> groups_;
  std::vector<Task> tasks_;
  Scratch<float> shared_states_{0};
};

}  // namespace

void Flash::run(const Cpu& cpu, std::span<const Sequence> sequences,
                const std::function<TileReader(const Sequence&, int64_t)>& make_reader) const {
  Run(*this, cpu, sequences).run(make_reader);
}

TileReader cache_reader(const KVCache& cache, const Sequence& sequence, int64_t head, int64_t value_column) {
  return [&cache, &sequence, head, value_column](Range tokens) {
    const std::byte* row = cache.row(sequence, head, tokens.begin);
    const int count = std::min({tokens.size(), cache.left_in_block(tokens.begin), int64_t{kTileKeys}});
    return KeyTile{row, row + value_column * cache.element_bytes(), cache.width, cache.is_half, tokens.begin, count};
  };
}

}  // namespace kt
