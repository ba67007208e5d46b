#include "stack/attention.h"

#include <numeric>

#include "runtime/linear.h"

namespace kt {
namespace {

constexpr int64_t kAbsorbedTokens = 128;      // at a time, because each has a latent for every head
constexpr int64_t kAbsorbedBlockRows = 96;    // few, because they are wide
constexpr int64_t kExpandedBlockRows = 1024;  // many, because each block expands the context again
constexpr int64_t kExpandedPieceKeys = 8192;  // many, because the sums of such a block are slow to merge

// One projection a head.
std::vector<Projection> by_head(const Matrix& matrix, Heads input, Heads out) {
  std::vector<Projection> projections;
  for (int64_t head = 0; head < input.count; ++head) {
    projections.push_back({&matrix, head, input.at(0, head), input.row_stride, out.at(0, head), out.row_stride});
  }
  return projections;
}

// Whether MLA expands for that token of the sequence, and the next token for which that may change.
std::pair<bool, int64_t> form_at(const Sequence& sequence, int64_t token) {
  int64_t next = sequence.end();
  for (const auto& [first, end] : sequence.expanded) {
    if (first <= token && token < end) return {true, std::min(end, sequence.end())};
    if (first > token) next = std::min(next, first);
  }
  return {false, next};
}

}  // namespace

void store_rows(const Cpu& cpu, std::span<const Sequence> sequences, const KVCache& cache,
                std::initializer_list<Heads> parts) {
  cpu.for_each_row(sequences.back().rows.end, cache.heads * cache.width, [&](int64_t row) {
    const Sequence& sequence =
        *std::ranges::upper_bound(sequences, row, {}, [](const Sequence& s) { return s.rows.end; });
    for (int64_t head = 0; head < cache.heads; ++head) {
      std::byte* target = cache.row(sequence, head, sequence.token(row));
      const auto write = [&](const float* values, int64_t count) {
        if (cache.is_half) {
          cpu.target.to_halves(values, count, reinterpret_cast<Half*>(target));
        } else {
          std::copy_n(values, count, reinterpret_cast<float*>(target));
        }
        target += count * cache.element_bytes();
      };
      for (const Heads& part : parts) {
        const int64_t whole = part.width / kPanelRows * kPanelRows;
        float rest[kPanelRows] = {};
        std::copy_n(part.at(row, head) + whole, part.width - whole, rest);
        write(part.at(row, head), whole);
        write(rest, padded(part.width) - whole);
      }
    }
  });
}

void GroupedAttention::run(const Cpu& cpu, std::span<const Sequence> sequences, const KVCache& cache, Heads queries,
                           Heads keys, Heads values, Heads out) const {
  store_rows(cpu, sequences, cache, {keys, values});
  Flash{queries, out, keys.count, scale, window, sinks}.run(
      cpu, sequences,
      [&](const Sequence& sequence, int64_t head) { return cache_reader(cache, sequence, head, padded(keys.width)); });
}

void LatentAttention::run(const Cpu& cpu, std::span<const Sequence> sequences, const KVCache& cache, Heads queries,
                          Heads latents, Heads out) const {
  store_rows(cpu, sequences, cache, {latents});
  const bool can_expand = !always_absorbs && !(keys_are_transposed && plain_width() % kPanelRows != 0);
  std::vector<Sequence> to_expand, to_absorb;
  const auto absorb_neighbours = [&] {
    for_each_chunk(to_absorb, kAbsorbedTokens, [&](int64_t row, std::span<const Sequence> pieces) {
      absorbed(cpu, pieces, cache, queries.from_row(row), out.from_row(row));
    });
    to_absorb.clear();
  };
  for (Sequence rest : sequences) {
    while (rest.rows.size() > 0) {
      const auto [expands, end] = can_expand ? form_at(rest, rest.cached) : std::pair{false, rest.end()};
      if (expands) absorb_neighbours();
      (expands ? to_expand : to_absorb).push_back(rest.take(end - rest.cached));
    }
  }
  absorb_neighbours();
  if (to_expand.empty()) return;
  const Flash flash{queries, out, queries.count, scale, 0, nullptr, kExpandedBlockRows, kExpandedPieceKeys};
  flash.run(cpu, to_expand, [&](const Sequence& sequence, int64_t head) {
    return expanding_reader(cpu, cache, sequence, head, latents.width - rank());
  });
}

// W_k goes onto the queries and W_v onto the results, so that all heads attend to the latents themselves.
void LatentAttention::absorbed(const Cpu& cpu, std::span<const Sequence> sequences, const KVCache& cache, Heads queries,
                               Heads out) const {
  const int64_t rows = sequences.back().rows.end, heads = queries.count;
  const int64_t rotated_width = queries.width - plain_width(), width = rank() + rotated_width;
  const Scratch<float> query_floats(rows * heads * width), result_floats(rows * heads * rank());
  const Heads latent_queries{query_floats.data(), heads * width, heads, width, width};
  const Heads results{result_floats.data(), heads * rank(), heads, rank(), rank()};

  (keys_are_transposed ? project : project_transposed)(cpu, by_head(*keys, queries, latent_queries), rows);
  cpu.for_each_row(rows * heads, rotated_width, [&](int64_t i) {
    const int64_t row = i / heads, head = i % heads;
    std::copy_n(queries.at(row, head) + plain_width(), rotated_width, latent_queries.at(row, head) + rank());
  });
  Flash{latent_queries, results, 1, scale, 0, nullptr, kAbsorbedBlockRows}.run(
      cpu, sequences, [&](const Sequence& sequence, int64_t) { return cache_reader(cache, sequence, 0, 0); });
  project(cpu, by_head(*values, results, out), rows);
}

// Computes one head's keys and values from a tile of latents at a time.
TileReader LatentAttention::expanding_reader(const Cpu& cpu, const KVCache& cache, const Sequence& sequence,
                                             int64_t head, int64_t rotated_width) const {
  const int64_t plain = plain_width(), key_width = padded(plain + rotated_width),
                stride = key_width + padded(values->rows());
  const int64_t latent_floats = kTileKeys * cache.width, tile_floats = kTileKeys * stride;
  const auto floats =
      std::make_shared<Scratch<float>>(latent_floats + tile_floats + keys_are_transposed * rank() * plain);
  float *widened = floats->data(), *tile_rows = widened + latent_floats, *key_weights = tile_rows + tile_floats;
  std::fill_n(tile_rows, tile_floats, 0.0f);
  if (keys_are_transposed) {  // their blocks run the wrong way for the integer kernels
    std::vector<int64_t> rows(rank());
    std::iota(rows.begin(), rows.end(), 0);
    keys->dequantize(cpu, head, rows, key_weights);
  }

  return [=, this, &cpu, &cache, floats = floats, read = cache_reader(cache, sequence, 0, 0)](Range tokens) {
    const KeyTile tile = read(tokens);
    if (tile.is_half) cpu.target.from_halves(static_cast<const Half*>(tile.keys), tile.count * cache.width, widened);
    const float* latents = tile.is_half ? widened : static_cast<const float*>(tile.keys);
    const Projection projections[] = {{values.get(), head, latents, cache.width, tile_rows + key_width, stride},
                                      {keys.get(), head, latents, cache.width, tile_rows, stride}};
    project(Cpu{cpu.target, 1}, {projections, keys_are_transposed ? 1u : 2u}, tile.count);
    if (keys_are_transposed) {
      cpu.target.multiply_dense({latents, cache.width, key_weights, tile_rows, stride, tile.count,
                                 static_cast<int>(rank()), static_cast<int>(plain), false});
    }
    for (int i = 0; i < tile.count; ++i) {
      std::copy_n(latents + i * cache.width + rank(), rotated_width, tile_rows + i * stride + plain);
    }
    return KeyTile{tile_rows, tile_rows + key_width, stride, false, tile.first, tile.count};
  };
}

}  // namespace kt
