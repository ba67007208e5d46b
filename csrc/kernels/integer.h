// Quantized weights times int8 activations, one group of 32 columns at a time.
#pragma once

#include "simd/vectors.h"

namespace kt {

// 32 activations, each scale * code.
struct QuantizedGroup {
  int8_t codes[kGroupColumns];  // -127 to 127: the kernels negate them
  float scale;
  float negated_sum;  // of the codes; multiplies the weights' offset
  // The same for each half of the group, apart for the first and last two columns of the quads, as a row's two int16
  // lanes see them. They center the weights' codes.
  int16_t negated_lane_sums[2][2];
};

template <class Isa>
void quantize_group(const float* values, QuantizedGroup& group) {
  using Ints = typename Isa::Ints;

  // Magnitudes are compared as integers, where a NaN ranks highest: it reaches the scale, and so the result.
  Ints greatest{};
  for (int i = 0; i < kGroupColumns; i += Isa::kLanes) {
    const Ints magnitudes = Ints(Isa::load_floats(values + i)) & 0x7fffffff;
    greatest = magnitudes > greatest ? magnitudes : greatest;
  }
  int32_t bits = 0;
  for (int lane = 0; lane < Isa::kLanes; ++lane) bits = greatest[lane] > bits ? greatest[lane] : bits;
  const float magnitude = Isa::template load<float>(&bits);
  const float inverse = magnitude > 0x1p-120f ? 127 / magnitude : 0;
  group.scale = magnitude / 127;

  uint32_t total = 0;  // unsigned: a non-finite group may wrap around
  for (int half = 0; half < 2; ++half) {
    typename Isa::Words sums{};
    for (int i = 16 * half; i < 16 * half + 16; i += Isa::kLanes) {
      const Ints codes = Isa::round(Isa::load_floats(values + i) * inverse);
      Isa::store_int8(group.codes + i, codes);
      sums -= typename Isa::Words(codes);
    }
    uint32_t lane_sums[2] = {};
    KT_UNROLL
    for (int lane = 0; lane < Isa::kLanes; ++lane) lane_sums[lane / 2 % 2] += sums[lane];
    for (int lane = 0; lane < 2; ++lane) group.negated_lane_sums[half][lane] = static_cast<int16_t>(lane_sums[lane]);
    total += lane_sums[0] + lane_sums[1];
  }
  group.negated_sum = static_cast<float>(static_cast<int32_t>(total));
}

template <class Isa, class Format>
struct IntegerKernel {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Shorts = typename Isa::Shorts;
  using Tile = typename Format::Tile;
  using Input = QuantizedGroup;

  static constexpr int kTokens = Isa::kIntegerTokens;
  static constexpr int kParts = Isa::kParts;
  static constexpr int kSpans = kGroupColumns / Format::kSpanColumns;
  static constexpr int kSpanQuads = kGroupQuads / kSpans;
  // Codes that would overflow int16 as they are get centered, and the offset makes up for it.
  static constexpr int kCenter =
      fits_int16(Format::kBits, Format::kZero, Format::kSpanColumns) ? Format::kZero : 1 << (Format::kBits - 1);
  static_assert(kCenter == Format::kZero || Format::kHasOffset);
  static_assert(kSpans == 1 || !Format::kHasOffset, "QuantizedGroup has one sum for offsets");

  using Dot = typename Isa::template Dot<Format::kBits, kCenter, Format::kSpanColumns>;

  // A group of weights that is decoded as it is read.
  struct Packed {
    const Tile& tile;
    int group;

    KT_INLINE Words codes(int quad, int part) const {
      return tile.codes[group].template load<Isa>(quad, part * Isa::kLanes);
    }
    KT_INLINE Floats scale(int span, int part) const {
      return Format::template scale<Isa>(tile, group * kSpans + span, part * Isa::kLanes);
    }
    KT_INLINE Floats offset(int part) const {
      const Floats stored = Format::template offset<Isa>(tile, group, part * Isa::kLanes);
      if constexpr (kCenter == Format::kZero) return stored;
      return Isa::multiply_add(scale(0, part), Isa::splat(Format::kZero - kCenter), stored);
    }

    KT_INLINE Floats weights(int column, int part) const {
      const Floats code = Isa::to_floats(Isa::byte(codes(column / kQuadColumns, part), column % kQuadColumns));
      const Floats scaled = scale(column / Format::kSpanColumns, part) * (code - float{Format::kZero});
      if constexpr (Format::kHasOffset) return scaled - Format::template offset<Isa>(tile, group, part * Isa::kLanes);
      return scaled;
    }
  };

  // The same, decoded once for many tokens.
  struct Unpacked {
    Words all_codes[kGroupQuads][kParts];
    Floats scales[kSpans][kParts];
    Floats offsets[kParts];

    KT_INLINE void assign(const Packed& packed) {
      KT_UNROLL
      for (int part = 0; part < kParts; ++part) {
        KT_UNROLL
        for (int quad = 0; quad < kGroupQuads; ++quad) all_codes[quad][part] = packed.codes(quad, part);
        for (int span = 0; span < kSpans; ++span) scales[span][part] = packed.scale(span, part);
        if constexpr (Format::kHasOffset) offsets[part] = packed.offset(part);
      }
    }

    KT_INLINE Words codes(int quad, int part) const { return all_codes[quad][part]; }
    KT_INLINE Floats scale(int span, int part) const { return scales[span][part]; }
    KT_INLINE Floats offset(int part) const { return offsets[part]; }
  };

  KT_INLINE static void encode(const float* values, Input& input) { quantize_group<Isa>(values, input); }

  KT_INLINE static Shorts negated_lane_sums(const Input& input, int span) {
    const auto half = Shorts(Isa::splat_word(input.negated_lane_sums[span]));
    return kSpans == 2 ? half : half + Shorts(Isa::splat_word(input.negated_lane_sums[1]));
  }

  // sums[token] += weights * inputs[token][group]. A token's arithmetic depends on neither `Tokens` nor `Weights`.
  template <int Tokens, class Weights>
  KT_INLINE static void accumulate(const Weights& weights, const Input* const* inputs, int64_t group,
                                   Floats (*sums)[kParts]) {
    KT_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      typename Dot::Sum dots[Tokens][kParts];
      KT_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        const auto start = Dot::start(negated_lane_sums(inputs[token][group], span));
        for (int part = 0; part < kParts; ++part) dots[token][part] = start;
      }

      KT_UNROLL
      for (int quad = span * kSpanQuads; quad < (span + 1) * kSpanQuads; ++quad) {
        Words codes[kParts];
        for (int part = 0; part < kParts; ++part) codes[part] = weights.codes(quad, part);
        KT_UNROLL
        for (int token = 0; token < Tokens; ++token) {
          const Words activations = Isa::splat_word(inputs[token][group].codes + quad * kQuadColumns);
          for (int part = 0; part < kParts; ++part) {
            dots[token][part] = Dot::add(dots[token][part], codes[part], activations);
          }
        }
      }

      KT_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        const Floats scale = Isa::splat(inputs[token][group].scale);
        const Floats negated_sum = Isa::splat(inputs[token][group].negated_sum);
        KT_UNROLL
        for (int part = 0; part < kParts; ++part) {
          Floats product = Isa::to_floats(Dot::finish(dots[token][part])) * weights.scale(span, part);
          if constexpr (Format::kHasOffset) product = Isa::multiply_add(weights.offset(part), negated_sum, product);
          sums[token][part] = Isa::multiply_add(product, scale, sums[token][part]);
        }
      }
    }
  }
};

}  // namespace kt
