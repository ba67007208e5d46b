// The kinds of attention. Each adds the batch's tokens to the cache, and attends to it: all of it, or a selection.
#pragma once

#include "runtime/matrix.h"
#include "stack/flash.h"
#include "stack/selection.h"

namespace kt {

// Writes each new token's parts side by side, each padded.
void store_rows(const Cpu& cpu, std::span<const Sequence> sequences, const KVCache& cache,
                std::initializer_list<Heads> parts);

// A cache row is a key and then a value, each padded to a multiple of 16.
struct GroupedAttention {
  float scale;
  int64_t window;
  const float* sinks;

  void run(const Cpu& cpu, std::span<const Sequence> sequences, const KVCache& cache, Heads queries, Heads keys,
           Heads values, const Selection* selection, Heads out) const;
};

// A head's key is W_k * latent beside a rotated part that all heads share, and its value is W_v * latent.
// A cache row is the latent and the rotated part, padded to a multiple of 16.
struct LatentAttention {
  std::shared_ptr<const Matrix> keys, values;  // a matrix a head
  bool keys_are_transposed;                    // as most GGUF files have them
  float scale;
  bool always_absorbs;

  int64_t rank() const { return values->columns(); }
  int64_t plain_width() const { return keys_are_transposed ? keys->columns() : keys->rows(); }

  void run(const Cpu& cpu, std::span<const Sequence> sequences, const KVCache& cache, Heads queries, Heads latents,
           const Selection* selection, Heads out) const;

 private:
  void absorbed(const Cpu& cpu, std::span<const Sequence> sequences, const KVCache& cache, Heads queries,
                const Selection* selection, Heads out) const;
  TileReader expanding_reader(const Cpu& cpu, const KVCache& cache, const Sequence& sequence, int64_t head,
                              int64_t rotated_width) const;
};

// DeepSeek-V4's. A row of either cache is one key, which is its own value.
struct CompressedAttention {
  float scale;
  int64_t window;
  const float* sinks;
  int64_t tokens_per_entry;  // of the compressed cache, if there is one

  void run(const Cpu& cpu, std::span<const Sequence> sequences, const KVCache& cache, const KVCache* compressed,
           Heads queries, Heads keys, const Selection* selection, Heads out) const;
};

}  // namespace kt
