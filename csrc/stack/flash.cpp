#include "stack/flash.h"

#include <atomic>
#include <cmath>
#include <numeric>

#include "runtime/pages.h"

namespace kt {
namespace {

constexpr int64_t kLeastPieceKeys = 256;

// Some tokens of one sequence, with all the query heads that share one key head.
struct Block {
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
        group_(flash.queries.count / flash.key_heads),
        key_width_(padded(flash.queries.width)),
        value_width_(padded(flash.out.width)) {
    int64_t keys = 0;
    for (const Sequence& sequence : sequences) {
      for_each_piece(sequence.rows, std::max<int64_t>(1, flash.block_rows / group_), [&](Range rows) {
        const Range seen{visible(sequence, rows.begin).begin, visible(sequence, rows.end - 1).end};
        for (int64_t head = 0; head < flash.key_heads; ++head) blocks_.push_back({&sequence, rows, head, seen, {}, 0});
        keys += seen.size() * flash.key_heads;
      });
    }
    std::ranges::stable_sort(blocks_, std::greater{},
                             [](const Block& block) { return block.rows.size() * block.keys.size(); });

    const int64_t piece_keys = std::max(kLeastPieceKeys, ceil_div(keys, cpu.threads == 1 ? 1 : 4 * cpu.threads));
    int64_t shared_floats = 0;
    for (Block& block : blocks_) {
      const int64_t count = std::max<int64_t>(1, block.keys.size());  // a block of padding still has its zeros to write
      block.pieces = Partition(count, std::max<int64_t>(1, count / piece_keys), kTileKeys);
      block.first_state = shared_floats;
      if (block.pieces.count() > 1) shared_floats += block.pieces.count() * state_floats(block);
      for (int64_t piece = 0; piece < block.pieces.count(); ++piece) tasks_.push_back({&block, piece});
    }
    shared_states_ = Scratch<float>(shared_floats);
  }

  void run(const std::function<TileReader(const Sequence&, int64_t)>& make_reader) {
    std::vector<std::atomic<int64_t>> finished(blocks_.size());
    parallel_for(cpu_.team(), tasks_.size(), [&](int64_t task) {
      const auto [block, piece] = tasks_[task];
      const int64_t pieces = block->pieces.count(), size = state_floats(*block);
      const Scratch<float> own_state(pieces == 1 ? size : 0);
      float* states = pieces == 1 ? own_state.data() : shared_states_.data() + block->first_state;
      attend(*block, piece, make_reader(*block->sequence, block->key_head), states + piece * size);
      if (++finished[block - blocks_.data()] == pieces) finish(*block, states);
    });
  }

 private:
  struct Task {
    const Block* block;
    int64_t piece;
  };

  // What a block has gathered from some keys, laid out as QueryBlock describes.
  struct State {
    float *sums, *totals, *peaks;
  };

  int64_t query_rows(const Block& block) const { return block.rows.size() * group_; }
  int64_t state_floats(const Block& block) const { return padded(query_rows(block) * (value_width_ + kPanelRows + 1)); }
  State state_at(const Block& block, float* floats) const {
    return {floats, floats + query_rows(block) * value_width_,
            floats + query_rows(block) * (value_width_ + kPanelRows)};
  }

  Range visible(const Sequence& sequence, int64_t row) const {
    const int64_t end = sequence.token(row) + 1;
    return {std::min(end, std::max(sequence.padding, flash_.window ? end - flash_.window : 0)), end};
  }

  void attend(const Block& block, int64_t piece, const TileReader& read, float* floats) const {
    const int64_t rows = query_rows(block), width = flash_.queries.width;
    const Scratch<float> queries(rows * key_width_), scratch(key_width_ * kTileKeys);
    std::vector<Range> ranges(rows);
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t row = block.rows.begin + i / group_;
      float* query = queries.data() + i * key_width_;
      std::fill_n(query, key_width_, 0.0f);
      cpu_.target.add_scaled(flash_.queries.at(row, block.key_head * group_ + i % group_), flash_.scale * kLog2E, width,
                             query);
      ranges[i] = visible(*block.sequence, row);
    }
    const State state = state_at(block, floats);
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
    const Range part = block.pieces[piece];
    for (Range keys{block.keys.begin + part.begin, std::min(block.keys.end, block.keys.begin + part.end)};
         keys.size() > 0;) {
      const KeyTile tile = read(keys);
      cpu_.target.attend(queries_block, tile);
      keys.begin += tile.count;
    }
  }

  // Joins the pieces' states into weighted averages.
  void finish(const Block& block, float* states) const {
    const int64_t pieces = block.pieces.count(), size = state_floats(block);
    const State state = state_at(block, states);
    for (int64_t i = 0; i < query_rows(block); ++i) {
      const int64_t head = block.key_head * group_ + i % group_;
      float peak = flash_.sinks ? flash_.sinks[head] * kLog2E : state.peaks[i];
      for (int64_t piece = 0; piece < pieces; ++piece) peak = std::max(peak, state.peaks[piece * size + i]);
      const auto share = [&](float score) { return score == peak ? 1 : std::exp2(score - peak); };

      float total = flash_.sinks ? share(flash_.sinks[head] * kLog2E) : 0;
      for (int64_t piece = 0; piece < pieces; ++piece) {
        const float* lanes = state.totals + piece * size + i * kPanelRows;
        total += share(state.peaks[piece * size + i]) * std::reduce(lanes, lanes + kPanelRows);
      }
      float* out = flash_.out.at(block.rows.begin + i / group_, head);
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
  const int64_t group_, key_width_, value_width_;
  std::vector<Block> blocks_;
  std::vector<Task> tasks_;
  Scratch<float> shared_states_{0};
};

}  // namespace

void Flash::run(const Cpu& cpu, std::span<const Sequence> sequences,
                const std::function<TileReader(const Sequence&, int64_t)>& make_reader) const {
  Run(*this, cpu, sequences).run(make_reader);
}

TileReader cache_reader(const Cache& cache, const Sequence& sequence, int64_t head, int64_t value_column) {
  return [&cache, &sequence, head, value_column](Range tokens) {
    const std::byte* row = cache.row(sequence, head, tokens.begin);
    const int count = std::min({tokens.size(), cache.left_in_page(tokens.begin), int64_t{kTileKeys}});
    return KeyTile{row, row + value_column * cache.element_bytes(), cache.width, cache.is_half, tokens.begin, count};
  };
}

}  // namespace kt
