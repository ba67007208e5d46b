// The loops over panels, shared by every format and instruction set.
#pragma once

#include "kernels/floating.h"
#include "kernels/integer.h"
#include "kernels/target.h"

namespace kt {

constexpr int kCacheLine = 64;
constexpr int kIntoL2 = 2;  // as the locality of a prefetch

// Takes an integer, because the last prefetches of a matrix point past its end.
template <class Isa>
KT_INLINE void prefetch(uintptr_t start, int bytes) {
  KT_UNROLL_BY(32)
  for (int line = 0; line < bytes; line += kCacheLine) __builtin_prefetch(reinterpret_cast<void*>(start + line));
}

// What to prefetch for the first of several streams. At its end that is the start of `next`, whose streams are taken to
// lie as far apart.
template <class Isa>
struct Lookahead {
  uintptr_t reach, end, jump;

  KT_INLINE Lookahead(const void* start, int64_t stream_bytes, int streams, const void* next)
      : reach(streams == 1 ? kPrefetchBytes : kPrefetchBytes / 2),
        end(reinterpret_cast<uintptr_t>(start) + stream_bytes),
        jump(reinterpret_cast<uintptr_t>(next) - end) {}

  KT_INLINE uintptr_t of(uintptr_t address) const { return address + reach + (address + reach < end ? 0 : jump); }
};

template <class Isa, class Input>
void encode(const float* values, int64_t count, std::byte* groups) {
  auto* input = reinterpret_cast<Input*>(groups);
  for (; count >= kGroupColumns; count -= kGroupColumns, values += kGroupColumns) encode_group<Isa>(values, *input++);
  if (count > 0) {
    float padded[kGroupColumns] = {};
    std::memcpy(padded, values, count * sizeof(float));
    encode_group<Isa>(padded, *input);
  }
}

// Finds the parts of a format's panels.
template <class Isa, class Format>
struct PanelLayout {
  using Tile = typename Format::Tile;

  KT_INLINE static int64_t bytes(int64_t tiles) { return kPanelHeaderBytes<Format> + tiles * int64_t{sizeof(Tile)}; }
  KT_INLINE static const Tile* tiles(const std::byte* panel) {
    return reinterpret_cast<const Tile*>(panel + kPanelHeaderBytes<Format>);
  }

  // What the tiles give for a part of the panel's rows, times the rows' own scales if they have any.
  KT_INLINE static typename Isa::Floats scaled(typename Isa::Floats values, const std::byte* panel, int part) {
    if constexpr (HasRowScales<Format>) {
      return values *
             (Isa::load_floats(reinterpret_cast<const float*>(panel) + part * Isa::kLanes) * Format::kRowScaleUnit);
    }
    return values;
  }

  // The same for a whole product's result.
  KT_INLINE static void scale_rows(const Product& product) {
    if constexpr (HasRowScales<Format>) {
      for (int panel = 0; panel < product.panel_count; ++panel) {
        const std::byte* header = product.panels + panel * bytes(product.tiles);
        for (int token = 0; token < product.tokens; ++token) {
          float* out = product.out + token * product.out_stride + panel * kPanelRows;
          for (int part = 0; part < Isa::kPanelParts; ++part, out += Isa::kLanes) {
            Isa::store_floats(out, scaled(Isa::load_floats(out), header, part));
          }
        }
      }
    }
  }
};

// What depends on a format's arithmetic but not on its layout. Many formats share one copy.
template <class Isa, class Kernel>
struct SharedLoops {
  using Input = typename Kernel::Input;
  using Sums = typename Isa::Floats[Kernel::kParts];  // one token's, across the panels

  // Unpacked at a time: they stay in L1 while every token passes over them.
  static constexpr int kStripGroups = Kernel::kStripColumns / kGroupColumns;

  struct Strip {
    typename Kernel::Unpacked groups[kStripGroups];
    int count;
    int64_t first_group;
    uintptr_t next_weights;  // what is still to prefetch of the next strip, in the first panel
    int64_t panel_distance;  // in bytes
    int prefetch_bytes;      // for each group that a batch of tokens passes over
  };

  template <int Tokens>
  KT_INLINE static void copy(const Sums* source, Sums* target) {
    KT_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      for (int part = 0; part < Kernel::kParts; ++part) target[token][part] = source[token][part];
    }
  }

  // Takes the tokens `Tokens` at a time, and hands the rest to a narrower copy of itself.
  template <int Tokens>
  [[gnu::noinline]] static void pass_over(Strip& strip, const Input* const* inputs, int tokens, Sums* all_sums) {
    const int count = strip.count, prefetch_bytes = strip.prefetch_bytes;
    const int64_t panel_distance = strip.panel_distance;
    uintptr_t next_weights = strip.next_weights;
    for (; tokens >= Tokens; tokens -= Tokens, inputs += Tokens, all_sums += Tokens) {
      const Input* batch[Tokens];
      for (int token = 0; token < Tokens; ++token) batch[token] = inputs[token] + strip.first_group;
      Sums held[Tokens];
      Sums* sums = Kernel::kHoldsSums ? held : all_sums;
      if constexpr (Kernel::kHoldsSums) copy<Tokens>(all_sums, held);
      KT_UNROLL_BY(1)
      for (int group = 0; group < count; ++group, next_weights += prefetch_bytes) {
        for (int line = 0; line < prefetch_bytes; line += kCacheLine) {
          for (int panel = 0; panel < Isa::kPanels; ++panel) {
            __builtin_prefetch(reinterpret_cast<void*>(next_weights + panel * panel_distance + line), 0, kIntoL2);
          }
        }
        Kernel::template accumulate<Tokens>(strip.groups[group], batch, group, sums);
      }
      if constexpr (Kernel::kHoldsSums) copy<Tokens>(held, all_sums);
    }
    strip.next_weights = next_weights;
    if constexpr (Tokens > 1) {
      if (tokens > 0) pass_over<Tokens - 1>(strip, inputs, tokens, all_sums);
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

template <class Isa, class Format, class Kernel = decltype(kernel_of<Isa, Format>())>
class PanelKernels {
  using Shared = SharedLoops<Isa, Kernel>;
  using Layout = PanelLayout<Isa, Format>;
  using Tile = typename Format::Tile;
  using Input = typename Kernel::Input;
  using Packed = typename Kernel::template Packed<Format>;
  using Sums = typename Shared::Sums;

  static constexpr int kTileGroups = Format::kTileColumns / kGroupColumns;
  static constexpr int kStripTiles = Shared::kStripGroups / kTileGroups;

  // The panels that are multiplied together: each has `count` tiles, and starts `distance` bytes after the last.
  struct Panels {
    const Tile* tiles;
    int64_t count, distance;

    KT_INLINE Packed group(int64_t tile, int group) const { return {{tiles + tile, distance}, group}; }
  };

 public:
  static constexpr FormatKernels table() { return {sizeof(Input), encode<Isa, Input>, multiply, widen}; }
  static void multiply(const Product& product) {
    if (product.tokens == 1) {
      multiply_directly<1>(product);
    } else if (product.tokens <= Kernel::kDirectTokens) {
      multiply_directly<Kernel::kDirectTokens>(product);
    } else {
      multiply_many(product);
    }
    Layout::scale_rows(product);
  }

 private:
  template <int Step = 1>
  KT_INLINE static void for_each_group(const auto& visit) {
    if constexpr (Isa::template kUnrollsTile<Format>) {
      KT_UNROLL
      for (int group = 0; group < kTileGroups; group += Step) visit(group);
    } else {
      KT_UNROLL_BY(1)
      for (int group = 0; group < kTileGroups; group += Step) visit(group);
    }
  }

  // A few tokens: the weights go from memory to registers, and memory sets the pace. The panels are cut into runs, and
  // the runs take turns after a few cache lines, so that the CPU's prefetcher follows each of them as a stream.
  template <int MostTokens>
  [[gnu::noinline]] static void multiply_directly(const Product& product) {
    constexpr int kTogether = MostTokens == 1 ? 1 : Isa::kPanels;  // runs in a turn
    constexpr int kGroupBytes = sizeof(Tile) / kTileGroups;
    constexpr int kTurnGroups = MostTokens == 1 && kGroupBytes < 4 * kCacheLine ? 2 : 1;
    static_assert(kTileGroups % kTurnGroups == 0);
    const auto* const* inputs = reinterpret_cast<const Input* const*>(product.inputs);
    const int tokens = MostTokens == 1 ? 1 : product.tokens;
    const int streams = product.streams > kTogether ? product.streams : kTogether;
    const int run = (product.panel_count + streams - 1) / streams;
    const int64_t count = product.tiles, panel_bytes = Layout::bytes(count), run_bytes = run * panel_bytes;
    const Lookahead<Isa> ahead(product.panels, run_bytes, streams, product.next);

    for (int first = 0; first < run; ++first) {
      const int runs = (product.panel_count - first + run - 1) / run;  // the last may have ended
      typename Isa::Floats sums[kMaxStreams / kTogether][MostTokens][kTogether * Isa::kPanelParts];
      for (int turn = 0; turn * kTogether < runs; ++turn) std::memset(sums[turn], 0, tokens * sizeof sums[0][0]);

      const std::byte* panel = product.panels + first * panel_bytes;
      for (int each = 0; HasRowScales<Format> && each < runs; ++each) {  // the line that the groups step over
        prefetch<Isa>(ahead.of(reinterpret_cast<uintptr_t>(panel)) + each * run_bytes, kPanelHeaderBytes<Format>);
      }
      const Tile* tile = Layout::tiles(panel);
      for (int64_t index = 0; index < count; ++index, ++tile) {
        for_each_group<kTurnGroups>([&](int first_group) __attribute__((always_inline)) {
          const uintptr_t later = ahead.of(reinterpret_cast<uintptr_t>(tile) + first_group * kGroupBytes);
          KT_UNROLL_BY(1)
          for (int turn = 0; turn * kTogether < runs; ++turn) {
            const int64_t offset = turn * kTogether * run_bytes;
            const int64_t distance = turn * kTogether + 1 < runs ? run_bytes : 0;  // or it is its own partner
            const auto* own = reinterpret_cast<const Tile*>(reinterpret_cast<const std::byte*>(tile) + offset);
            KT_UNROLL
            for (int group = first_group; group < first_group + kTurnGroups; ++group) {
              for (int i = 0; i < kTogether; ++i) {
                prefetch<Isa>(later + offset + i * distance + (group - first_group) * kGroupBytes, kGroupBytes);
              }
              const Packed packed{{own, distance}, group};
              if constexpr (MostTokens == 1) {
                Kernel::template accumulate<1>(packed, inputs, index * kTileGroups + group, sums[turn]);
                asm volatile("");  // or the compiler bunches the prefetches, and they stall the core
              } else {
                Kernel::accumulate_few(packed, inputs, tokens, index * kTileGroups + group, sums[turn]);
              }
            }
          }
        });
      }

      for (int each = 0; each < runs; ++each) {
        for (int token = 0; token < tokens; ++token) {
          float* out = product.out + token * product.out_stride + (each * run + first) * kPanelRows;
          std::memcpy(out, &sums[each / kTogether][token][each % kTogether * Isa::kPanelParts],
                      kPanelRows * sizeof *out);
        }
      }
    }
  }

  // The panels are cut into Isa::kPanels runs, each of which is read as a stream.
  static void multiply_many(const Product& product) {
    static_assert(Isa::kPanels <= 2);
    const auto* const* inputs = reinterpret_cast<const Input* const*>(product.inputs);
    const int run = (product.panel_count + Isa::kPanels - 1) / Isa::kPanels;
    const int64_t panel_bytes = Layout::bytes(product.tiles);
    Sums sums[kMaxProductTokens];
    for (int first = 0; first < run; ++first) {
      const int apart = first + run < product.panel_count ? run : 0;  // a panel without a partner is its own
      const Tile* tiles = Layout::tiles(product.panels + first * panel_bytes);
      const void* next = first + 1 < run ? static_cast<const void*>(tiles + product.tiles) : product.next;
      multiply_by_strips({tiles, product.tiles, apart * panel_bytes}, next, inputs, product.tokens, sums);
      for (int token = 0; token < product.tokens; ++token) {
        for (int panel = 0; panel < Isa::kPanels; ++panel) {
          float* out = product.out + token * product.out_stride + (first + panel * apart) * kPanelRows;
          std::memcpy(out, &sums[token][panel * Isa::kPanelParts], kPanelRows * sizeof(float));
        }
      }
    }
  }

  // Each strip is unpacked once, and the next one is fetched while the tokens pass over it.
  static void multiply_by_strips(const Panels& panels, const void* next, const Input* const* inputs, int tokens,
                                 Sums* sums) {
    std::memset(sums, 0, tokens * sizeof(Sums));
    const int steps = (tokens + Kernel::kTokens - 1) / Kernel::kTokens * Shared::kStripGroups;
    typename Shared::Strip strip;
    strip.prefetch_bytes = (kStripTiles * static_cast<int>(sizeof(Tile)) + steps - 1) / steps;
    strip.panel_distance = panels.distance;
    for (int64_t first = 0; first < panels.count; first += kStripTiles) {
      const int tiles = panels.count - first < kStripTiles ? static_cast<int>(panels.count - first) : kStripTiles;
      for (int tile = 0; tile < tiles; ++tile) {
        for_each_group([&](int group) __attribute__((always_inline)) {
          strip.groups[tile * kTileGroups + group].assign(panels.group(first + tile, group));
        });
      }
      strip.count = tiles * kTileGroups;
      strip.first_group = first * kTileGroups;
      strip.next_weights =
          reinterpret_cast<uintptr_t>(first + tiles < panels.count ? panels.tiles + first + tiles : next);
      Shared::template pass_over<Kernel::kTokens>(strip, inputs, tokens, sums);
    }
  }

  static void widen(const std::byte* panel, int64_t group, WideGroup& out) {
    const Panels panels{Layout::tiles(panel), 0, 0};
    const Packed packed = panels.group(group / kTileGroups, static_cast<uint64_t>(group) % kTileGroups);
    KT_UNROLL_BY(1)
    for (int part = 0; part < Isa::kPanelParts; ++part) {
      KT_UNROLL
      for (int quad = 0; quad < kGroupQuads; ++quad) {
        typename Isa::Floats weights[kQuadColumns];
        packed.widen(quad, part, weights);
        for (int i = 0; i < kQuadColumns; ++i) {
          float* column = out.values[quad * kQuadColumns + i];
          Isa::store_floats(column + part * Isa::kLanes, Layout::scaled(weights[i], panel, part));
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

// Reads memory as fast as can be, in so many streams.
template <class Isa>
uint32_t sum_words(const uint32_t* words, int64_t count, int streams) {
  const int64_t run = count / kPanelRows / streams * kPanelRows;
  const Lookahead<Isa> ahead(words, run * sizeof *words, streams, words + count);
  typename Isa::Words sums{};
  for (int64_t line = 0; line < run; line += kPanelRows) {
    const uintptr_t later = ahead.of(reinterpret_cast<uintptr_t>(words + line));
    for (int64_t start = 0; start < streams * run; start += run) {
      prefetch<Isa>(later + start * sizeof *words, kCacheLine);
      for (int lane = 0; lane < kPanelRows; lane += Isa::kLanes) sums += Isa::load_words(words + start + line + lane);
    }
  }
  uint32_t total = Isa::sum(sums)[0];
  for (int64_t i = streams * run; i < count; ++i) total += words[i];
  return total;
}

}  // namespace kt
