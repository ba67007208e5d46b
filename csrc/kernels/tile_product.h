// What the two kernels on AMX's tiles share. Both cut a product into strips of columns: they gather the tokens' inputs
// for a strip into blocks of 16, which all panels then pass over, and keep the sums in the product's output.
#pragma once

#include "kernels/panel.h"
#include "simd/amx.h"

namespace kt {

constexpr int kMaxBlocks = kMaxProductTokens / Amx::kBlockTokens;

// Asks for a run of weights a few lines at a time, so that memory is busy while the tiles are.
struct Prefetcher {
  uintptr_t next;
  int step_lines;

  KT_INLINE void step() {
    KT_UNROLL_BY(1)
    for (int line = 0; line < step_lines; ++line, next += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<void*>(next), 0, kIntoL2);
    }
  }
};

struct TileProduct : Product {
  int64_t groups, panel_bytes;
  int blocks;

  template <class Format>
  KT_INLINE static TileProduct of(const Product& product) {
    return {product, product.tiles * (Format::kTileColumns / kGroupColumns),
            PanelLayout<Amx, Format>::bytes(product.tiles),
            (product.tokens + Amx::kBlockTokens - 1) / Amx::kBlockTokens};
  }

  KT_INLINE const std::byte* weights(int panel) const { return panels + panel * panel_bytes; }
  KT_INLINE float* sums(int block, int panel) const {
    return out + block * Amx::kBlockTokens * out_stride + panel * kPanelRows;
  }

  // The last token fills up the last block.
  template <class Input>
  KT_INLINE const Input* input(int token) const {
    return reinterpret_cast<const Input*>(inputs[token < tokens ? token : tokens - 1]);
  }

  KT_INLINE void clear_sums(int rows) const {
    for (int token = 0; token < rows; ++token) {
      std::memset(out + token * out_stride, 0, panel_count * kPanelRows * sizeof(float));
    }
  }

  KT_INLINE int groups_in_strip(int64_t first, int most) const {
    return groups - first < most ? static_cast<int>(groups - first) : most;
  }

  // Fetches the panel's strip of `count` groups from `first` on in so many steps; past the end, the next product's.
  KT_INLINE Prefetcher prefetcher(int panel, int64_t first, int count, int steps) const {
    const int group_bytes = static_cast<int>(panel_bytes / groups);
    const auto start = reinterpret_cast<uintptr_t>(first < groups ? panels + first * group_bytes : next);
    return {start + panel * panel_bytes, (count * group_bytes + steps * kCacheLine - 1) / (steps * kCacheLine)};
  }
};

}  // namespace kt
