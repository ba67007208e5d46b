#include "stack/indexer.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "runtime/check.h"
#include "runtime/memory.h"

namespace kt {
namespace {

constexpr int64_t kMostScores = 1 << 22;  // at a time, unless one token has more
constexpr int64_t kMostTokens = 256;      // whose queries are copied at a time
constexpr int64_t kBlockRows = 384;       // of queries' heads, which share the transposing of a tile of keys

// Orders floats as they compare, and gives a NaN a place too.
uint32_t rank_of(float score) {
  const uint32_t bits = std::bit_cast<uint32_t>(score + 0.0f);  // without -0
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// The numbers of the best scores, ascending. There are more scores than places. Of equal ones, the first wins.
void choose_best(std::span<const float> scores, std::span<float> best) {
  // Finds the rank of the last winner a byte at a time, among ever fewer candidates.
  const Scratch<uint32_t> memory(2 * scores.size());
  uint32_t *ranks = memory.data(), *candidates = ranks + scores.size(), threshold = 0;
  std::ranges::transform(scores, ranks, rank_of);
  std::span<const uint32_t> left(ranks, scores.size());
  size_t wanted = best.size();  // of those that are left
  for (int shift = 24; shift >= 0; shift -= 8) {
    uint32_t counts[256] = {}, digit = 255;
    for (const uint32_t rank : left) ++counts[rank >> shift & 255];
    for (; counts[digit] < wanted; --digit) wanted -= counts[digit];
    threshold |= digit << shift;
    size_t kept = 0;
    for (const uint32_t rank : left) candidates[kept] = rank, kept += (rank >> shift & 255) == digit;
    left = {candidates, kept};
  }
  for (size_t number = 0, place = 0; place < best.size(); ++number) {
    const bool wins_tie = ranks[number] == threshold && wanted > 0;
    best[place] = static_cast<int32_t>(number);
    place += (ranks[number] > threshold) | wins_tie;
    wanted -= wins_tie;
  }
}

// The scores of one sequence's queries for the rows of a cache.
class Scorer {
 public:
  // With `head_weights`, which may have no data, a token's heads give one score. Without, each gives its own.
  Scorer(const Cpu& cpu, const Sequence& sequence, const KVCache& cache, int64_t tokens_per_row, Heads queries,
         const Heads* head_weights)
      : cpu_(cpu),
        sequence_(sequence),
        cache_(cache),
        tokens_per_row_(tokens_per_row),
        queries_(queries),
        head_weights_(head_weights),
        per_token_(head_weights ? 1 : queries.count) {}

  // Calls use(row, head, scores) in parallel, with the scores of the cache's rows that the token sees.
  template <class Use>
  void run(Range rows, const Use& use) const {
    if (rows.size() == 0) return;
    const int64_t stride = round_up(num_keys(rows.end - 1), kTileKeys);
    const int64_t most =
        std::clamp<int64_t>(kMostScores / (per_token_ * stride), 1, std::min(kMostTokens, rows.size()));
    const Scratch<float> scores(most * per_token_ * stride);
    for_each_piece(rows, most, [&](Range piece) {
      score(piece, scores.data(), stride);
      parallel_for(cpu_.team(), piece.size() * per_token_, [&](int64_t i) {
        const int64_t row = piece.begin + i / per_token_;
        use(row, i % per_token_, std::span(scores.data() + i * stride, num_keys(row)));
      });
    });
  }

 private:
  int64_t num_keys(int64_t row) const { return sequence_.num_seen(row) / tokens_per_row_; }

  void score(Range rows, float* scores, int64_t stride) const {
    const int64_t heads = queries_.count, width = cache_.width;
    const Scratch<float> values(rows.size() * heads * width), weights(rows.size() * heads);
    cpu_.for_each_row(rows.size() * heads, width, [&](int64_t i) {
      const int64_t row = rows.begin + i / heads, head = i % heads;
      float* query = values.data() + i * width;
      std::fill(std::copy_n(queries_.at(row, head), queries_.width, query), query + width, 0.0f);
      weights.data()[i] = head_weights_ && head_weights_->data ? *head_weights_->column(row, head) : 1;
    });

    const Partition blocks(rows.size(), ceil_div(rows.size() * heads, kBlockRows), 1);
    const int64_t parts = ceil_div(cpu_.wanted_tasks(rows.size()), blocks.count());
    parallel_for(cpu_.team(), blocks.count() * parts, [&](int64_t task) {
      const Range block = blocks[task / parts];
      const Partition keys(num_keys(rows.begin + block.end - 1), parts, kTileKeys);
      if (task % parts >= keys.count()) return;
      const Scratch<float> scratch(width * kTileKeys);
      const IndexerQueries own{static_cast<int>(block.size() * per_token_),
                               static_cast<int>(heads / per_token_),
                               static_cast<int>(width),
                               values.data() + block.begin * heads * width,
                               head_weights_ ? weights.data() + block.begin * heads : nullptr,
                               scratch.data(),
                               scores + block.begin * per_token_ * stride,
                               stride};
      score_tiles(own, keys[task % parts]);
    });
  }

  void score_tiles(IndexerQueries queries, Range keys) const {
    const void* rows[2 * kTileKeys];
    const auto find_next = [&](int64_t first) {
      const int count = std::clamp<int64_t>(keys.end - first, 0, kTileKeys);
      for (int i = 0; i < count; ++i) rows[kTileKeys + i] = cache_.entry(sequence_, first + i, tokens_per_row_);
      return count;
    };
    float* scores = queries.scores;
    int count = find_next(keys.begin);
    for (int64_t first = keys.begin; count; first += kTileKeys) {
      std::copy_n(rows + kTileKeys, count, rows);
      const int next_count = find_next(first + kTileKeys);
      queries.scores = scores + first;
      cpu_.target.score_entries(queries, {rows, count, next_count, cache_.is_half});
      count = next_count;
    }
  }

  const Cpu& cpu_;
  const Sequence& sequence_;
  const KVCache& cache_;
  const int64_t tokens_per_row_;
  const Heads queries_;
  const Heads* head_weights_;
  const int64_t per_token_;  // rows of scores
};

// Gives all their entries to the first tokens, for as long as those fit. Returns the rows of the others.
template <class Count>
Range select_all_that_fit(const Cpu& cpu, const Sequence& sequence, Heads out, const Count& num_entries) {
  check(num_entries(sequence.rows.end - 1) <= kExactInFloat, "the context has too many entries for the indexer");
  int64_t end = sequence.rows.begin;
  while (end < sequence.rows.end && num_entries(end) <= out.width) ++end;
  cpu.for_each_row(end - sequence.rows.begin, out.count * out.width, [&](int64_t number) {
    const int64_t row = sequence.rows.begin + number;
    const int count = num_entries(row);
    for (int64_t head = 0; head < out.count; ++head) {
      float* entries = out.at(row, head);
      for (int i = 0; i < out.width; ++i) entries[i] = i < count ? i : -1;
    }
  });
  return {end, sequence.rows.end};
}

}  // namespace

void select_entries(const Cpu& cpu, std::span<const Sequence> sequences, const KVCache& cache, int64_t tokens_per_entry,
                    Heads queries, Heads head_weights, Heads out) {
  for (const Sequence& sequence : sequences) {
    const auto num_entries = [&](int64_t row) { return sequence.num_seen(row) / tokens_per_entry; };
    Scorer(cpu, sequence, cache, tokens_per_entry, queries, &head_weights)
        .run(select_all_that_fit(cpu, sequence, out, num_entries), [&](int64_t row, int64_t, std::span<float> scores) {
          choose_best(scores, std::span(out.at(row), out.width));
        });
  }
}

void select_blocks(const Cpu& cpu, std::span<const Sequence> sequences, const KVCache& cache, int64_t block_size,
                   int64_t local_blocks, Heads queries, Heads out) {
  for (const Sequence& sequence : sequences) {
    const auto num_blocks = [&](int64_t row) { return ceil_div(sequence.num_seen(row), block_size); };
    const auto choose = [&](int64_t row, int64_t head, std::span<float> scores) {
      const int64_t count = num_blocks(row);
      for (int64_t block = 0; block < count; ++block) {
        const std::span rest = scores.subspan(block * block_size);
        const float best = std::ranges::max(rest.first(std::min(block_size, std::ssize(rest))));
        scores[block] = count - block <= local_blocks ? INFINITY : best;
      }
      choose_best(scores.first(count), std::span(out.at(row, head), out.width));
    };
    Scorer(cpu, sequence, cache, 1, queries, nullptr).run(select_all_that_fit(cpu, sequence, out, num_blocks), choose);
  }
}

}  // namespace kt
