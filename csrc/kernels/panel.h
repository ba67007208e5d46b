// The loops over panels, shared by every format and instruction set.
#pragma once

#include "kernels/floating.h"
#include "kernels/integer.h"
#include "kernels/target.h"

namespace kt {

// What depends on a format's arithmetic but not on its layout. Many formats share one copy.
template <class Isa, class Kernel>
struct SharedLoops {
  using Input = typename Kernel::Input;
  using Sums = typename Isa::Floats[Isa::kParts];  // one token's, across a panel

  static constexpr int kStripGroups = 8;  // unpacked at a time: they stay in L1 while every token passes over them
  static constexpr int kCacheLine = 64;

  struct Strip {
    typename Kernel::Unpacked groups[kStripGroups];
    int count;
    int64_t first_group;
    uintptr_t next_weights;  // what is still to prefetch of the next strip
    int prefetch_bytes;      // for each group that a batch of tokens passes over
  };

  static void encode(const float* values, int64_t count, std::byte* groups) {
    auto* input = reinterpret_cast<Input*>(groups);
    for (; count >= kGroupColumns; count -= kGroupColumns, values += kGroupColumns) Kernel::encode(values, *input++);
    if (count > 0) {
      float padded[kGroupColumns] = {};
      std::memcpy(padded, values, count * sizeof(float));
      Kernel::encode(padded, *input);
    }
  }

  // Takes an integer, because the last prefetches of a matrix point past its end.
  KT_INLINE static void prefetch(uintptr_t start, int bytes) {
    KT_UNROLL
    for (int line = 0; line < bytes; line += kCacheLine) __builtin_prefetch(reinterpret_cast<void*>(start + line));
  }

  // Takes the tokens `Tokens` at a time, and hands the rest to a narrower copy of itself.
  template <int Tokens>
  [[gnu::noinline]] static void pass_over(Strip& strip, const Input* const* inputs, int tokens, Sums* sums) {
    const int count = strip.count, prefetch_bytes = strip.prefetch_bytes;
    uintptr_t next_weights = strip.next_weights;
    for (; tokens >= Tokens; tokens -= Tokens, inputs += Tokens, sums += Tokens) {
      const Input* batch[Tokens];
      for (int token = 0; token < Tokens; ++token) batch[token] = inputs[token] + strip.first_group;
      KT_UNROLL_BY(1)
      for (int group = 0; group < count; ++group, next_weights += prefetch_bytes) {
        for (int line = 0; line < prefetch_bytes; line += kCacheLine) prefetch(next_weights + line, 1);
        Kernel::template accumulate<Tokens>(strip.groups[group], batch, group, sums);
      }
    }
    strip.next_weights = next_weights;
    if constexpr (Tokens > 1) {
      if (tokens > 0) pass_over<Tokens - 1>(strip, inputs, tokens, sums);
    }
  }
};

template <class Isa, class Format>
consteval auto kernel_of() {
  if constexpr (Format::kInteger) {
    return IntegerKernel<Isa, Format::kCoding>{};
  } else {
    return FloatKernel<Isa, Format::kScaled>{};
  }
}

template <class Isa, class Format>
class PanelKernels {
  using Kernel = decltype(kernel_of<Isa, Format>());
  using Shared = SharedLoops<Isa, Kernel>;
  using Tile = typename Format::Tile;
  using Input = typename Kernel::Input;
  using Packed = typename Kernel::template Packed<Format>;
  using Sums = typename Shared::Sums;

  static constexpr int kTileGroups = Format::kTileColumns / kGroupColumns;
  static constexpr int kStripTiles = Shared::kStripGroups / kTileGroups;
  static constexpr int kPrefetchDistance = 1024;

 public:
  static constexpr FormatKernels table() { return {sizeof(Input), Shared::encode, multiply, widen}; }

 private:
  static void multiply(const Product& product) {
    const Input* inputs[kMaxProductTokens];
    for (int token = 0; token < product.tokens; ++token) {
      inputs[token] = reinterpret_cast<const Input*>(product.inputs[token]);
    }
    Sums sums[kMaxProductTokens];
    for (int panel = 0; panel < product.panel_count; ++panel) {
      const Tile* tiles = reinterpret_cast<const Tile*>(product.panels) + panel * product.tiles;
      if (product.tokens == 1) {
        multiply_directly(tiles, product.tiles, inputs, sums);
      } else {
        multiply_by_strips(tiles, product.tiles, inputs, product.tokens, sums);
      }
      for (int token = 0; token < product.tokens; ++token) {
        std::memcpy(product.out + token * product.out_stride + panel * kPanelRows, sums[token], sizeof(Sums));
      }
    }
  }

  // One token: the weights go from memory to registers, and memory sets the pace.
  static void multiply_directly(const Tile* tiles, int64_t count, const Input* const* inputs, Sums* out) {
    constexpr int kGroupBytes = sizeof(Tile) / kTileGroups;
    Sums sums[1] = {};
    for (int64_t tile = 0; tile < count; ++tile) {
      KT_UNROLL
      for (int group = 0; group < kTileGroups; ++group) {
        Shared::prefetch(reinterpret_cast<uintptr_t>(tiles + tile) + group * kGroupBytes + kPrefetchDistance,
                         kGroupBytes);
        Kernel::template accumulate<1>(Packed{tiles[tile], group}, inputs, tile * kTileGroups + group, sums);
        asm volatile("");  // or the compiler bunches the tile's prefetches, and they stall the core
      }
    }
    std::memcpy(out, sums, sizeof sums);
  }

  // Several tokens: each strip is unpacked once, and the next one is fetched while the tokens pass over it.
  static void multiply_by_strips(const Tile* tiles, int64_t count, const Input* const* inputs, int tokens, Sums* sums) {
    std::memset(sums, 0, tokens * sizeof(Sums));
    const int steps = (tokens + Kernel::kTokens - 1) / Kernel::kTokens * Shared::kStripGroups;
    typename Shared::Strip strip;
    strip.prefetch_bytes = (kStripTiles * static_cast<int>(sizeof(Tile)) + steps - 1) / steps;
    for (int64_t first = 0; first < count; first += kStripTiles) {
      const int strip_tiles = count - first < kStripTiles ? static_cast<int>(count - first) : kStripTiles;
      for (int tile = 0; tile < strip_tiles; ++tile) {
        KT_UNROLL
        for (int group = 0; group < kTileGroups; ++group) {
          strip.groups[tile * kTileGroups + group].assign(Packed{tiles[first + tile], group});
        }
      }
      strip.count = strip_tiles * kTileGroups;
      strip.first_group = first * kTileGroups;
      strip.next_weights = reinterpret_cast<uintptr_t>(tiles + first + strip_tiles);
      Shared::template pass_over<Kernel::kTokens>(strip, inputs, tokens, sums);
    }
  }

  static void widen(const std::byte* panel, int64_t group, WideGroup& out) {
    const Tile& tile = reinterpret_cast<const Tile*>(panel)[group / kTileGroups];
    const Packed packed{tile, static_cast<int>(static_cast<uint64_t>(group) % kTileGroups)};
    KT_UNROLL_BY(1)
    for (int part = 0; part < Isa::kParts; ++part) {
      KT_UNROLL
      for (int quad = 0; quad < kGroupQuads; ++quad) {
        typename Isa::Floats weights[kQuadColumns];
        packed.widen(quad, part, weights);
        for (int i = 0; i < kQuadColumns; ++i) {
          Isa::store_floats(&out.values[quad * kQuadColumns + i][part * Isa::kLanes], weights[i]);
        }
      }
    }
  }
};

// sums[column][row] += weights[column][row] * factors[row]
template <class Isa>
void add_scaled_rows(const WideGroup& weights, const float* factors, WideGroup& sums) {
  for (int row = 0; row < kPanelRows; row += Isa::kLanes) {
    const auto factor = Isa::load_floats(factors + row);
    for (int column = 0; column < kGroupColumns; ++column) {
      float* sum = &sums.values[column][row];
      Isa::store_floats(
          sum, Isa::multiply_add(Isa::load_floats(&weights.values[column][row]), factor, Isa::load_floats(sum)));
    }
  }
}

}  // namespace kt
