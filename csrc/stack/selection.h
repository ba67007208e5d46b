// What sparse attention attends to. An entry is a run of tokens, and entries count from the end of the padding.
#pragma once

#include "runtime/check.h"
#include "stack/batch.h"

namespace kt {

// A register may hold anything, so each number is checked before it becomes an address.
inline int64_t entry_number(float value, int64_t limit) {
  check(value >= 0 && value < limit, "a selection names an entry that the token does not see");
  return static_cast<int64_t>(value);
}

struct Selection {
  Heads entries;  // ascending, then -1. For all key heads together, or for each.
  int64_t tokens_per_entry;
  bool keeps_tail;  // the tokens after the last complete entry

  Selection from_row(int64_t row) const { return {entries.from_row(row), tokens_per_entry, keeps_tail}; }
  std::span<const float> of(int64_t row, int64_t key_head) const;

  int64_t num_tokens(const Sequence& sequence, int64_t row, int64_t key_head) const;
  // Those at some places of the row's list of tokens, which has `num_tokens` places.
  void tokens(const Sequence& sequence, int64_t row, int64_t key_head, Range places, int64_t* out) const;
  // How many of the sequence's first new tokens are sure to attend to all that they see.
  int64_t num_dense(const Sequence& sequence) const;
};

}  // namespace kt
