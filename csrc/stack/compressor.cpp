#include "stack/compressor.h"

#include <cmath>

namespace kt {
namespace {

// One sequence's tokens, which are in its tail or among the new ones. Positions count from the end of the padding.
class Tokens {
 public:
  Tokens(const Compressor& compressor, const Sequence& sequence, const Compressor::Inputs& inputs, const States& tails)
      : compressor_(compressor),
        sequence_(sequence),
        inputs_(inputs),
        tails_(tails),
        size_(compressor.tokens_per_entry),
        width_(inputs.values.width),
        pairs_(compressor.rope.inverse_frequencies.size()),
        row_width_(compressor.tail_width(width_, inputs.gates.data)),
        num_cached_(position_of(sequence.cached)) {}

  Range completed_entries() const { return {num_cached_ / size_, position_of(sequence_.end()) / size_}; }

  void store_entry(const Target& target, int64_t entry, const KVCache& cache) const {
    const int64_t width = width_ / (1 + compressor_.overlaps);
    std::vector<float> result = pool(entry, width);
    if (!compressor_.norm_weights.empty()) {
      const Norm norm{compressor_.norm_weights.data(), compressor_.epsilon, compressor_.norm_offset};
      target.normalize(result.data(), norm, width, result.data());
    }
    std::vector<float> tables(2 * pairs_);
    Token first = at(entry * size_);
    if (!compressor_.first_table_column) {
      compressor_.rope.tables(entry * size_, tables.data(), tables.data() + pairs_);
      first.cos = tables.data(), first.sin = tables.data() + pairs_;
    }
    apply_rope(target, result.data() + compressor_.first_rotated, pairs_, compressor_.pairing, first.cos, first.sin);
    cache.write(target, result.data(), width, cache.entry(sequence_, entry, size_));
  }

  // The past slots come first, since they read the tail that the sequence's own slot had.
  void store_tails() const {
    for (const auto& [token, slot] : *sequence_.past_slots) {
      if (token >= sequence_.cached && token < sequence_.end()) store_tail(position_of(token), slot);
    }
    store_tail(position_of(sequence_.end()), sequence_.state_slot);
  }

 private:
  struct Token {
    const float *values, *gates, *cos, *sin;
  };

  int64_t position_of(int64_t token) const { return std::max<int64_t>(0, token - sequence_.padding); }
  int64_t tail_start(int64_t length) const { return (length / size_ - compressor_.overlaps) * size_; }

  Token at(int64_t position) const {
    if (position < num_cached_) {
      const float* row = tails_.slot(sequence_.state_slot) + (position - tail_start(num_cached_)) * row_width_;
      const float* cos = row + (inputs_.gates.data ? 2 : 1) * width_;
      return {row, row + width_, cos, compressor_.first_table_column ? cos + 2 * pairs_ : nullptr};
    }
    const int64_t row = sequence_.row(sequence_.padding + position);
    Token token{inputs_.values.at(row), inputs_.gates.data ? inputs_.gates.at(row) : nullptr, nullptr, nullptr};
    if (compressor_.first_table_column) {
      const int64_t start = row * inputs_.rope_stride + *compressor_.first_table_column;
      token.cos = inputs_.cos + start, token.sin = inputs_.sin + start;
    }
    return token;
  }

  std::vector<float> pool(int64_t entry, int64_t width) const {
    const Range positions{std::max<int64_t>(0, entry - compressor_.overlaps) * size_, (entry + 1) * size_};
    const auto first_column = [&](int64_t position) {
      return compressor_.overlaps && position >= entry * size_ ? width : 0;
    };
    std::vector<float> peaks(width, -INFINITY), logits(width, 0), totals(width, 0), sums(width, 0);
    const auto read_logits = [&](int64_t position) {
      if (!inputs_.gates.data) return;
      std::copy_n(at(position).gates + first_column(position), width, logits.begin());
      if (compressor_.position_bias.empty()) return;
      const float* bias = &compressor_.position_bias[position % size_ * width_ + first_column(position)];
      for (int64_t i = 0; i < width; ++i) logits[i] += bias[i];
    };
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      read_logits(position);
      for (int64_t i = 0; i < width; ++i) peaks[i] = std::max(peaks[i], logits[i]);
    }
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      read_logits(position);
      const float* values = at(position).values + first_column(position);
      for (int64_t i = 0; i < width; ++i) {
        const float weight = std::exp(logits[i] - peaks[i]);
        totals[i] += weight;
        sums[i] += weight * values[i];
      }
    }
    for (int64_t i = 0; i < width; ++i) sums[i] /= totals[i];
    return sums;
  }

  // The tail after so many tokens. In the sequence's own slot rows only move up, so none is overwritten too early.
  void store_tail(int64_t length, int64_t slot) const {
    const int64_t start = tail_start(length);
    const bool only_grows = slot == sequence_.state_slot && start == tail_start(num_cached_);
    const Range changed = only_grows ? Range{num_cached_, length} : Range{start, start + compressor_.tail_rows()};
    for (int64_t position = changed.begin; position < changed.end; ++position) {
      float* place = tails_.slot(slot) + (position - start) * row_width_;
      if (position < 0 || position >= length) {
        std::fill_n(place, row_width_, 0.0f);
        continue;
      }
      const Token token = at(position);
      place = std::copy_n(token.values, width_, place);
      if (inputs_.gates.data) place = std::copy_n(token.gates, width_, place);
      if (!compressor_.first_table_column) continue;
      for (const float* table : {token.cos, token.cos, token.sin, token.sin}) place = std::copy_n(table, pairs_, place);
    }
  }

  const Compressor& compressor_;
  const Sequence& sequence_;
  const Compressor::Inputs& inputs_;
  const States& tails_;
  const int64_t size_, width_, pairs_, row_width_, num_cached_;
};

}  // namespace

void Compressor::run(const Cpu& cpu, std::span<const Sequence> sequences, const Inputs& inputs, const States& tails,
                     const KVCache& cache) const {
  std::vector<Tokens> all;
  std::vector<std::pair<size_t, int64_t>> entries;  // with their sequences
  for (const Sequence& sequence : sequences) {
    const Range completed = all.emplace_back(*this, sequence, inputs, tails).completed_entries();
    for (int64_t entry = completed.begin; entry < completed.end; ++entry) entries.emplace_back(all.size() - 1, entry);
  }
  cpu.for_each_row(entries.size(), tokens_per_entry * inputs.values.width,
                   [&](int64_t i) { all[entries[i].first].store_entry(cpu.target, entries[i].second, cache); });
  cpu.for_each_row(all.size(), tails.size, [&](int64_t i) { all[i].store_tails(); });
}

}  // namespace kt
