// Attention in which each token has a list of cache rows of its own.
#pragma once

#include "stack/flash.h"

namespace kt {

struct KeyLists {
  const KVCache& like;   // a cache with the rows' width and type
  int64_t value_column;  // where values start in a row
  std::function<int64_t(const Sequence&, int64_t row, int64_t key_head)> count;
  // Gives the rows at up to kTileKeys places of a list.
  std::function<void(const Sequence&, int64_t row, int64_t key_head, Range places, const std::byte** rows)> find;
};

// The lists take the place of the flash's window. The order of a token's sums depends only on its own list.
void attend_to_gathered(const Cpu& cpu, const Flash& flash, std::span<const Sequence> sequences, const KeyLists& lists);

}  // namespace kt
