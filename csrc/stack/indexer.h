// The indexers of sparse attention, as in runtime/program.py. Neither scores a token whose entries fit the budget.
#pragma once

#include "stack/batch.h"

namespace kt {

// `head_weights` may have no data, for weights of 1.
void select_entries(const Cpu& cpu, std::span<const Sequence> sequences, const KVCache& cache, int64_t tokens_per_entry,
                    Heads queries, Heads head_weights, Heads out);

void select_blocks(const Cpu& cpu, std::span<const Sequence> sequences, const KVCache& cache, int64_t block_size,
                   int64_t local_blocks, Heads queries, Heads out);

}  // namespace kt
