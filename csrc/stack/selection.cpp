#include "stack/selection.h"

namespace kt {

std::span<const float> Selection::of(int64_t row, int64_t key_head) const {
  const float* first = entries.at(row, key_head % entries.count);
  return {first, std::partition_point(first, first + entries.width, [](float entry) { return entry >= 0; })};
}

int64_t Selection::num_tokens(const Sequence& sequence, int64_t row, int64_t key_head) const {
  const std::span own = of(row, key_head);
  const int64_t seen = sequence.num_seen(row), complete = seen / tokens_per_entry, tail = seen % tokens_per_entry;
  const bool has_unfinished = tail && !own.empty() && own.back() == complete;
  return (std::ssize(own) - has_unfinished) * tokens_per_entry + (has_unfinished || keeps_tail ? tail : 0);
}

void Selection::tokens(const Sequence& sequence, int64_t row, int64_t key_head, Range places, int64_t* out) const {
  const std::span own = of(row, key_head);
  const int64_t seen = sequence.num_seen(row), complete = seen / tokens_per_entry;
  for (int64_t place = places.begin; place < places.end;) {
    const int64_t index = place / tokens_per_entry, end = std::min(places.end, (index + 1) * tokens_per_entry);
    const int64_t entry = index < std::ssize(own) ? entry_number(own[index], complete + 1) : complete;
    const int64_t shift = (entry - index) * tokens_per_entry;
    check(end + shift <= seen, "a selection names an entry that the token does not see");
    for (; place < end; ++place) *out++ = sequence.padding + place + shift;
  }
}

// The answer for a token must not depend on where the step starts. So this goes by position: a token is dense if all
// its entries fit the budget, which is when the indexer takes them all without scoring.
int64_t Selection::num_dense(const Sequence& sequence) const {
  if (tokens_per_entry > 1 && !keeps_tail) return 0;
  return std::clamp<int64_t>(sequence.padding + entries.width * tokens_per_entry - sequence.cached, 0,
                             sequence.rows.size());
}

}  // namespace kt
