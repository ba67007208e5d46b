// Quantized weights times int8 activations on AMX's tiles, with the same bits in the result as IntegerKernel's.
//
// Every span has scales of its own, so its dot products leave their tile at once, and the vector unit scales them.
// That takes longer than the tiles do, and runs a block behind them, so that neither waits.
#pragma once

#include "kernels/tile_product.h"

namespace kt {

template <int SpanColumns, bool HasOffset>
class IntegerTiles {
  using Floats = Amx::Floats;
  using Registers = Amx::Registers;

  static constexpr int kTokens = Amx::kBlockTokens;
  static constexpr int kSpanQuads = SpanColumns / kQuadColumns;
  static constexpr int kGroupSpans = kGroupColumns / SpanColumns;
  static constexpr int kStripGroups = 8;
  static constexpr int kStripSpans = kStripGroups * kGroupSpans;

  struct SpanWeights {
    Amx::Words codes[kSpanQuads];
    Floats scale, offset;
  };

  struct alignas(64) SpanInputs {
    int8_t codes[kTokens][SpanColumns];
    float scales[kTokens];
    float negated_sums[kTokens];
  };

  using Dots = Amx::Ints[kTokens];

  // A strip of one panel, times one block of tokens.
  struct Piece {
    const SpanWeights* weights;
    const SpanInputs* inputs;
    float* sums;
  };

 public:
  template <class Format>
  static void multiply(const Product& product) {
    multiply_by_strips(TileProduct::of<Format>(product), unpack<Format>);
    PanelLayout<Amx, Format>::scale_rows(product);
  }

 private:
  using Unpack = void(const std::byte* panel, int64_t first_group, int groups, SpanWeights* out);

  template <class Format>
  static void unpack(const std::byte* panel, int64_t first_group, int groups, SpanWeights* out) {
    using Packed = typename IntegerKernel<Amx, Format::kCoding>::template Packed<Format>;
    constexpr int kTileGroups = Format::kTileColumns / kGroupColumns;
    const auto* tile = PanelLayout<Amx, Format>::tiles(panel) + first_group / kTileGroups;
    for (; groups > 0; groups -= kTileGroups, ++tile) {
      KT_UNROLL
      for (int group = 0; group < kTileGroups; ++group) {
        const Packed packed{{tile, 0}, group};
        KT_UNROLL
        for (int span = 0; span < kGroupSpans; ++span, ++out) {
          KT_UNROLL
          for (int quad = 0; quad < kSpanQuads; ++quad) out->codes[quad] = packed.codes(span * kSpanQuads + quad, 0);
          out->scale = packed.scale(span, 0);
          if constexpr (HasOffset) out->offset = packed.offset(span, 0);
        }
      }
    }
  }

  static void gather(const TileProduct& product, int64_t first_group, int groups, SpanInputs (*blocks)[kStripSpans]) {
    for (int token = 0; token < product.blocks * kTokens; ++token) {
      const QuantizedGroup* group = product.input<QuantizedGroup>(token) + first_group;
      const int row = token % kTokens;
      SpanInputs* out = blocks[token / kTokens];
      for (const QuantizedGroup* end = group + groups; group < end; ++group) {
        for (int span = 0; span < kGroupSpans; ++span, ++out) {
          std::memcpy(out->codes[row], group->codes + span * SpanColumns, SpanColumns);
          out->scales[row] = group->scale;
          if constexpr (HasOffset) out->negated_sums[row] = group->negated_span_sum<kGroupSpans>(span);
        }
      }
    }
  }

  [[gnu::noinline]] static void multiply_by_strips(const TileProduct& product, Unpack* unpack) {
    const Registers registers(kTokens, kSpanQuads);
    SpanInputs inputs[kMaxBlocks][kStripSpans];
    SpanWeights weights[2][kStripSpans];
    Dots dots[kStripSpans];
    product.clear_sums(product.blocks * kTokens);
    for (int64_t first = 0; first < product.groups; first += kStripGroups) {
      const int groups = product.groups_in_strip(first, kStripGroups), spans = groups * kGroupSpans;
      gather(product, first, groups, inputs);
      Piece behind{};
      Prefetcher ahead;
      for (int panel = 0; panel < product.panel_count; ++panel) {
        unpack(product.weights(panel), first, groups, weights[panel % 2]);
        ahead = product.prefetcher(panel, first + groups, kStripGroups, product.blocks * spans);
        for (int block = 0; block < product.blocks; ++block) {
          const Piece piece{weights[panel % 2], inputs[block], product.sums(block, panel)};
          (behind.sums ? advance<true, true> : advance<false, true>)(behind, piece, spans, product.out_stride, dots,
                                                                     ahead);
          behind = piece;
        }
      }
      advance<true, false>(behind, {}, spans, product.out_stride, dots, ahead);
    }
  }

  // Adds the `dots` of the piece that is behind to its sums, and replaces them by those of the next.
  template <bool Scales, bool Multiplies>
  [[gnu::noinline]] static void advance(Piece behind, Piece next, int spans, int64_t stride, Dots* dots,
                                        Prefetcher& shared_ahead) {
    Prefetcher ahead = shared_ahead;
    Floats sums[kTokens];
    if constexpr (Scales) {
      KT_UNROLL
      for (int token = 0; token < kTokens; ++token) sums[token] = Amx::load_floats(behind.sums + token * stride);
    }
    // Tile registers are not renamed, so consecutive spans take turns on different ones.
    const auto step = [&]<int Turn>(int span) __attribute__((always_inline)) {
      if (span + Turn >= spans) return;
      if constexpr (Scales) add(dots[span + Turn], behind.weights[span + Turn], behind.inputs[span + Turn], sums);
      if constexpr (Multiplies) {
        multiply_span<Turn>(next.weights[span + Turn], next.inputs[span + Turn], dots[span + Turn]);
        ahead.step();
      }
    };
    KT_UNROLL_BY(1)
    for (int span = 0; span < spans; span += 4) {
      step.template operator()<0>(span);
      step.template operator()<1>(span);
      step.template operator()<2>(span);
      step.template operator()<3>(span);
    }
    if constexpr (Scales) {
      KT_UNROLL
      for (int token = 0; token < kTokens; ++token) Amx::store_floats(behind.sums + token * stride, sums[token]);
    }
    shared_ahead = ahead;
  }

  template <int Turn>
  KT_INLINE static void multiply_span(const SpanWeights& weights, const SpanInputs& inputs, Dots& dots) {
    constexpr int kSums = Registers::kSums + Turn;
    constexpr int kInputs = Registers::kInputs + Turn % 2, kWeights = Registers::kWeights + Turn % 2;
    Registers::zero<kSums>();
    Registers::load<kInputs>(inputs.codes, SpanColumns);
    Registers::load<kWeights>(weights.codes, Amx::kRowBytes);
    Registers::multiply_bytes<kSums, kInputs, kWeights>();
    Registers::store<kSums>(dots, Amx::kRowBytes);
  }

  KT_INLINE static void add(const Dots& dots, const SpanWeights& weights, const SpanInputs& inputs, Floats* sums) {
    KT_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      Floats product = Amx::to_floats(dots[token]) * weights.scale;
      if constexpr (HasOffset) {
        product = Amx::multiply_add(weights.offset, Amx::splat(inputs.negated_sums[token]), product);
      }
      sums[token] = Amx::multiply_add(product, Amx::splat(inputs.scales[token]), sums[token]);
    }
  }
};

}  // namespace kt
