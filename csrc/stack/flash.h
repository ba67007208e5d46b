// Divides attention into tasks: blocks of queries, and when those are few, parts of the context.
//
// The order of a query's sums is fixed by position. Keys are cut into pieces, each piece is summed tile by tile from
// zero, and the pieces are merged along one binary tree over their numbers. A task takes a branch of that tree. So
// neither the threads nor the other queries change a bit of the result.
#pragma once

#include <functional>

#include "stack/batch.h"

namespace kt {

// Gives the tile of up to kTileKeys tokens. It need only last until the next call.
using TileReader = std::function<KeyTile(Range tokens)>;

// A list of cache rows for each token and key head, in place of the tokens before it. A place in it counts as a
// position.
struct KeyLists {
  const KVCache& like;   // a cache with the rows' width and type
  int64_t value_column;  // where values start in a row
  std::function<int64_t(const Sequence&, int64_t row, int64_t key_head)> count;
  // Gives the rows at up to kTileKeys places of a list.
  std::function<void(const Sequence&, int64_t row, int64_t key_head, Range places, const void** rows)> find;
};

struct Flash {
  Heads queries, out;
  int64_t key_heads;
  float scale;
  int64_t window = 0;            // how many tokens a query sees, with itself; 0 for all
  const float* sinks = nullptr;  // for each head, a score that takes a share of the weight and has no value
  int64_t block_rows = 192;      // the queries that meet each tile together
  int64_t piece_keys = 256;      // a power of two. It is the least that a task takes, and each costs a merge.

  // Each task makes a reader of its own.
  void run(const Cpu& cpu, std::span<const Sequence> sequences,
           const std::function<TileReader(const Sequence&, int64_t key_head)>& make_reader) const;
  void run(const Cpu& cpu, std::span<const Sequence> sequences, const KeyLists& lists) const;  // without the window

  // Whether lists are the faster way even to keys that all tokens share. They then have a kernel that rounds otherwise.
  bool goes_by_heads() const { return queries.count / key_heads >= 32 && queries.width >= 256; }
};

// Reads the cache in place. Values start `value_column` into a row.
TileReader cache_reader(const KVCache& cache, const Sequence& sequence, int64_t head, int64_t value_column);

}  // namespace kt
