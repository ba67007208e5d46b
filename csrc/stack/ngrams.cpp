#include "stack/ngrams.h"

#include "runtime/check.h"

namespace kt {

void NGrams::run(const Cpu& cpu, std::span<const Sequence> sequences, std::span<const int64_t> ids,
                 const States& history, float* out) const {
  const int64_t heads = sizes.size(), kept = history.size;
  std::vector<int64_t> rows(ids.size() * heads), context;
  for (const Sequence& sequence : sequences) {
    float* state = history.slot(sequence.state_slot);
    context.clear();  // the history, and then the new ids
    for (int64_t token = sequence.cached - kept; token < sequence.end(); ++token) {
      if (token < sequence.padding) {
        context.push_back(eos);
      } else if (token < sequence.cached) {
        const float id = state[kept + token - sequence.cached];
        check(id >= 0 && id < kExactInFloat, "the n-grams' history holds no token id");
        context.push_back(id);
      } else {
        context.push_back(ids[sequence.row(token)]);
      }
    }
    for (int64_t i = 0; i < sequence.rows.size(); ++i)
      hash(&context[kept + i], &rows[(sequence.rows.begin + i) * heads]);
    for (const auto& [token, slot] : *sequence.past_slots) {
      if (token >= sequence.cached && token < sequence.end())
        std::copy_n(&context[token - sequence.cached], kept, history.slot(slot));
    }
    std::copy(context.end() - kept, context.end(), state);
  }
  table->read(cpu, rows, out);
}

// Each head's row. The products wrap around, and the remainders are not negative, as in torch.
void NGrams::hash(const int64_t* last_id, int64_t* rows) const {
  const int64_t longest = multipliers.size(), heads_per_length = sizes.size() / (longest - 1);
  uint64_t mixed = static_cast<uint64_t>(*last_id) * multipliers[0];
  bool has_ended = false;
  for (int64_t back = 1, head = 0; back < longest; ++back) {
    has_ended |= last_id[-back] == eos;
    mixed ^= static_cast<uint64_t>(has_ended ? eos : last_id[-back]) * multipliers[back];
    for (; head < back * heads_per_length; ++head) {
      const int64_t remainder = static_cast<int64_t>(mixed) % sizes[head];
      rows[head] = offsets[head] + remainder + (remainder < 0 ? sizes[head] : 0);
    }
  }
}

}  // namespace kt
