// A batch of sequences of any lengths, its activations, and the caches and states that it goes on from.
#pragma once

#include <map>
#include <span>
#include <utility>
#include <vector>

#include "runtime/cpu.h"

namespace kt {

// For each row of the batch, `count` runs of `width` floats.
struct Heads {
  float* data;
  int64_t row_stride;
  int64_t count, stride, width;

  float* at(int64_t row, int64_t head = 0) const { return data + row * row_stride + head * stride; }
  float* column(int64_t row, int64_t number) const { return at(row, number / width) + number % width; }  // of all heads
  Heads from_row(int64_t row) const { return {at(row), row_stride, count, stride, width}; }
};

// Tokens are numbered from the start of their sequence, whatever their RoPE positions.
struct Sequence {
  Range rows;                                          // of its new tokens in the batch
  int64_t cached;                                      // the number of its first new token
  int64_t padding;                                     // tokens before this one are never attended to
  std::span<const std::vector<int32_t>> block_tables;  // one for each group of caches
  int64_t state_slot;
  const std::map<int64_t, int64_t>* past_slots;  // by token: the slot that gets the state from before it
  // The runs of tokens, each from and to, for which MLA expands the latents. It absorbs for all others.
  std::span<const std::pair<int64_t, int64_t>> expanded{};

  int64_t token(int64_t row) const { return cached + row - rows.begin; }
  int64_t end() const { return token(rows.end); }

  // Splits off its first new tokens.
  Sequence take(int64_t count) {
    Sequence first = *this;
    first.rows.end = rows.begin += count;
    cached += count;
    return first;
  }
};

// Calls body(first row, pieces) for runs of at most `step` rows. The pieces' rows count from that first one.
template <class Body>
void for_each_chunk(std::span<const Sequence> sequences, int64_t step, const Body& body) {
  if (sequences.empty()) return;
  std::vector<Sequence> pieces;
  for_each_piece({sequences.front().rows.begin, sequences.back().rows.end}, step, [&](Range chunk) {
    pieces.clear();
    while (sequences.front().rows.end <= chunk.begin) sequences = sequences.subspan(1);
    for (Sequence piece : sequences) {
      if (piece.rows.begin >= chunk.end) break;
      const int64_t first = std::max(piece.rows.begin, chunk.begin), last = std::min(piece.rows.end, chunk.end);
      piece.cached = piece.token(first);
      piece.rows = {first - chunk.begin, last - chunk.begin};
      pieces.push_back(piece);
    }
    body(chunk.begin, std::span<const Sequence>(pieces));
  });
}

// One layer's [blocks][heads][block_size][width], in fp16 or fp32. A token's row holds its key and its value.
struct KVCache {
  std::byte* data;
  bool is_half;
  int64_t blocks, heads, block_size, width;
  int64_t group;   // which of a sequence's block tables it follows
  int64_t origin;  // the token at the start of that table's first block

  int64_t element_bytes() const { return is_half ? sizeof(Half) : sizeof(float); }
  int64_t left_in_block(int64_t token) const { return block_size - (token - origin) % block_size; }

  std::byte* row(const Sequence& sequence, int64_t head, int64_t token) const {
    const int64_t block = sequence.block_tables[group][(token - origin) / block_size];
    return data + ((block * heads + head) * block_size + (token - origin) % block_size) * width * element_bytes();
  }
};

// One of a layer's states, as [slots][size].
struct States {
  float* data;
  int64_t slots, size;

  float* slot(int64_t number) const { return data + number * size; }
};

}  // namespace kt
