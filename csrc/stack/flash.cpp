#include "stack/flash.h"

#include <atomic>
#include <bit>
#include <cmath>
#include <numeric>

#include "runtime/memory.h"

namespace kt {
namespace {

// The numbers of the pieces of that size which hold any of the keys.
Range pieces_of(Range keys, int64_t size) { return {keys.begin / size, ceil_div(keys.end, size)}; }

// Where the tree divides two or more pieces: before the one whose number ends in the most zero bits.
int64_t middle(Range pieces) {
  const int64_t last = pieces.end - 1;
  return last & -std::bit_floor<uint64_t>(pieces.begin ^ last);
}

void prefetch(const KeyTile& tile) {
  const int64_t bytes = tile.count * tile.stride * (tile.is_half ? sizeof(Half) : sizeof(float));
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(static_cast<const char*>(tile.keys) + i, 0, 2);
}

// Some tokens of one sequence, with all the query heads that share one key head.
struct QueryGroup {
  const Sequence* sequence;
  Range rows;
  int64_t key_head;
  Range keys;               // by position, which counts from the end of the padding
  Range parts{0, 1};        // a task for each. Several are numbered as pieces of `part_keys_`.
  int64_t first_state = 0;  // in the shared states, if there are several parts
};

// Equal states, one after another.
class StateArray {
 public:
  static int64_t floats_of_one(int64_t rows, int64_t value_width) {
    return padded(rows * (value_width + kPanelRows + 1));
  }

  StateArray(float* floats, int rows, int value_width) : floats_(floats), rows_(rows), value_width_(value_width) {}

  AttentionState operator[](int64_t index) const {
    float *sums = floats_ + index * floats_of_one(rows_, value_width_), *totals = sums + rows_ * value_width_;
    return {rows_, value_width_, sums, totals, totals + rows_ * kPanelRows};
  }

 private:
  float* floats_;
  int rows_, value_width_;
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
      const int64_t turn = (&sequence - sequences.data()) % flash.key_heads;
      const Range heads = flash.has_sequence_for_each_key_head ? Range{turn, turn + 1} : Range{0, flash.key_heads};
      for_each_piece(sequence.rows, std::max<int64_t>(1, flash.block_rows / heads_per_key_), [&](Range rows) {
        const Range seen{visible(sequence, rows.begin).begin, visible(sequence, rows.end - 1).end};
        for (int64_t head = heads.begin; head < heads.end; ++head) groups_.push_back({&sequence, rows, head, seen});
        keys += seen.size() * heads.size();
      });
    }
    std::ranges::stable_sort(groups_, std::greater{},
                             [](const QueryGroup& group) { return group.rows.size() * group.keys.size(); });

    part_keys_ =
        std::bit_floor<uint64_t>(std::max(flash_.piece_keys, cpu.threads == 1 ? 2 * keys : keys / (4 * cpu.threads)));
    int64_t shared_floats = 0;
    for (QueryGroup& group : groups_) {
      if (group.keys.size() >= 2 * part_keys_) {
        group.parts = pieces_of(group.keys, part_keys_);
        group.first_state = shared_floats;
        shared_floats += group.parts.size() * StateArray::floats_of_one(query_rows(group), value_width_);
      }
      for (int64_t part = group.parts.begin; part < group.parts.end; ++part) tasks_.push_back({&group, part});
    }
    shared_states_ = Scratch<float>(shared_floats);
  }

  void run(const std::function<TileReader(const Sequence&, int64_t)>& make_reader) {
    std::vector<std::atomic<int64_t>> finished(groups_.size());
    parallel_for(cpu_.team(), tasks_.size(), [&](int64_t task) {
      const auto [group, part] = tasks_[task];
      const bool is_whole = group->parts.size() == 1;
      const Range keys = is_whole ? group->keys
                                  : Range{std::max(group->keys.begin, part * part_keys_),
                                          std::min(group->keys.end, (part + 1) * part_keys_)};
      const int64_t rows = query_rows(*group), pieces = pieces_of(keys, flash_.piece_keys).size();
      const int64_t levels = pieces > 1 ? 1 + std::bit_width<uint64_t>(pieces - 1) : 1;
      const Scratch<float> floats(levels * StateArray::floats_of_one(rows, value_width_));
      const StateArray own(floats.data(), rows, value_width_);
      const StateArray shared(shared_states_.data() + group->first_state, rows, value_width_);
      const AttentionState state = is_whole ? own[0] : shared[part - group->parts.begin];
      attend(*group, keys, make_reader(*group->sequence, group->key_head), state, own);
      if (is_whole) {
        finish(*group, state);
      } else if (++finished[group - groups_.data()] == group->parts.size()) {
        finish(*group, merge_parts(*group, group->parts, shared));
      }
    });
  }

 private:
  struct Task {
    const QueryGroup* group;
    int64_t part;
  };

  // What a task needs at each level of the tree.
  struct Walk {
    Range keys;
    int64_t padding;
    const TileReader& read;
    QueryBlock block;
    StateArray by_level;
  };

  int64_t query_rows(const QueryGroup& group) const { return group.rows.size() * heads_per_key_; }

  Range visible(const Sequence& sequence, int64_t row) const {
    const int64_t end = sequence.num_seen(row);
    return {flash_.window ? std::max<int64_t>(0, end - flash_.window) : 0, end};
  }

  void attend(const QueryGroup& group, Range keys, const TileReader& read, const AttentionState& state,
              StateArray by_level) const {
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
    const QueryBlock block{static_cast<int>(key_width_), queries.data(), ranges.data(), scratch.data()};
    gather({keys, group.sequence->padding, read, block, by_level}, keys, state, 1);
  }

  // Overwrites the state, and the walk's from `level` on.
  void gather(const Walk& walk, Range keys, const AttentionState& state, int level) const {
    if (const Range pieces = pieces_of(keys, flash_.piece_keys); pieces.size() > 1) {
      const int64_t cut = middle(pieces) * flash_.piece_keys;
      gather(walk, {keys.begin, cut}, state, level);
      gather(walk, {cut, keys.end}, walk.by_level[level], level + 1);
      return cpu_.target.merge_states(state, walk.by_level[level]);
    }
    std::fill(state.sums, state.peaks, 0.0f);
    std::fill_n(state.peaks, state.rows, kNoPeak);
    for (int64_t first = keys.begin, end; first < keys.end; first = end) {
      end = std::min(keys.end, round_up(first + 1, kTileKeys));
      KeyTile tile = walk.read({first + walk.padding, end + walk.padding});
      if (first == walk.keys.begin) prefetch(tile);  // the kernel does so for the others
      tile.first = first;
      tile.next_count = std::min<int64_t>(kTileKeys, walk.keys.end - end);
      cpu_.target.attend(walk.block, tile, state);
    }
  }

  // The rest of the tree, in place.
  AttentionState merge_parts(const QueryGroup& group, Range parts, StateArray states) const {
    if (parts.size() == 1) return states[parts.begin - group.parts.begin];
    const AttentionState state = merge_parts(group, {parts.begin, middle(parts)}, states);
    cpu_.target.merge_states(state, merge_parts(group, {middle(parts), parts.end}, states));
    return state;
  }

  // Turns the sums into weighted averages.
  void finish(const QueryGroup& group, const AttentionState& state) const {
    for (int64_t i = 0; i < state.rows; ++i) {
      const int64_t head = group.key_head * heads_per_key_ + i % heads_per_key_;
      const float* lanes = state.totals + i * kPanelRows;
      float* out = flash_.out.at(group.rows.begin + i / heads_per_key_, head);
      std::fill_n(out, flash_.out.width, 0.0f);
      float total = std::reduce(lanes, lanes + kPanelRows);
      if (total == 0) continue;  // padding sees no key
      if (flash_.sinks) total += std::exp2(flash_.sinks[head] * kLog2E - state.peaks[i]);
      cpu_.target.add_scaled(state.sums + i * value_width_, 1 / total, flash_.out.width, out);
    }
  }

  const Flash& flash_;
  const Cpu& cpu_;
  const int64_t heads_per_key_, key_width_, value_width_;
  int64_t part_keys_;  // a power of two, so that each part is a branch of the tree
  std::vector<QueryGroup> groups_;
  std::vector<Task> tasks_;
  Scratch<float> shared_states_{0};
};

}  // namespace

void Flash::run(const Cpu& cpu, std::span<const Sequence> sequences,
                const std::function<TileReader(const Sequence&, int64_t)>& make_reader) const {
  if (!sequences.empty()) Run(*this, cpu, sequences).run(make_reader);
}

TileReader cache_reader(const KVCache& cache, const Sequence& sequence, int64_t head, int64_t value_column) {
  return [&cache, &sequence, head, value_column, joined = std::vector<std::byte>()](Range tokens) mutable {
    const std::byte* rows = cache.row(sequence, head, tokens.begin);
    const std::byte* next = tokens.end < sequence.end() ? cache.row(sequence, head, tokens.end) : nullptr;
    if (tokens.size() > cache.left_in_block(tokens.begin)) {
      const int64_t row_bytes = cache.row_bytes();
      joined.resize(tokens.size() * row_bytes);
      for (int64_t i = 0; i < tokens.size(); ++i)
        std::copy_n(cache.row(sequence, head, tokens.begin + i), row_bytes, &joined[i * row_bytes]);
      rows = joined.data(), next = nullptr;
    }
    return KeyTile{rows,         rows + value_column * cache.element_bytes(),
                   cache.width,  cache.is_half,
                   tokens.begin, static_cast<int>(tokens.size()),
                   next};
  };
}

}  // namespace kt
