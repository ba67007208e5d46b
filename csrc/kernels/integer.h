// Quantized weights times int8 activations, one group of 32 columns at a time.
#pragma once

#include "simd/vectors.h"

namespace kt {

// 32 activations, each scale * code.
struct QuantizedGroup {
  int8_t codes[kGroupColumns];  // -127 to 127: the kernels negate them
  float scale;
  // Of the codes, and of each half of them. They multiply the weights' offsets.
  float negated_sum;
  float negated_half_sums[2];
  // The same, apart for the first and last two columns of the quads, as a row's two int16 lanes see them. They center
  // the weights' codes.
  int16_t negated_lane_sums[2][2];

  template <int Spans>
  KT_INLINE float negated_span_sum(int span) const {
    return Spans == 2 ? negated_half_sums[span] : negated_sum;
  }
};

template <class Isa>
void encode_group(const float* values, QuantizedGroup& group) {
  using Ints = typename Isa::Ints;

  // Magnitudes are compared as integers, where a NaN ranks highest: it reaches the scale, and so the result.
  Ints greatest{};
  for (int i = 0; i < kGroupColumns; i += Isa::kLanes) {
    const Ints magnitudes = Ints(Isa::load_floats(values + i)) & 0x7fffffff;
    greatest = magnitudes > greatest ? magnitudes : greatest;
  }
  const float magnitude = typename Isa::Floats(Isa::greatest(greatest))[0];
  const float inverse = magnitude > 0x1p-120f ? 127 / magnitude : 0;
  group.scale = magnitude / 127;

  for (int half = 0; half < 2; ++half) {
    typename Isa::Words sums{};  // unsigned: a non-finite group may wrap around
    for (int i = 16 * half; i < 16 * half + 16; i += Isa::kLanes) {
      const Ints codes = Isa::round(Isa::load_floats(values + i) * inverse);
      Isa::store_int8(group.codes + i, codes);
      sums -= typename Isa::Words(codes);
    }
    sums = Isa::template sum<2>(sums);
    group.negated_lane_sums[half][0] = static_cast<int16_t>(sums[0]);
    group.negated_lane_sums[half][1] = static_cast<int16_t>(sums[2]);
    group.negated_half_sums[half] = static_cast<float>(static_cast<int32_t>(sums[0] + sums[2]));
  }
  group.negated_sum = group.negated_half_sums[0] + group.negated_half_sums[1];
}

template <class Isa, Coding kCoding>
struct IntegerKernel {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Shorts = typename Isa::Shorts;
  using Input = QuantizedGroup;

  static constexpr int kStripColumns = 256;
  static constexpr bool kHoldsSums = Isa::kAccumulators >= 24;  // in registers, from group to group
  static constexpr int kTokens = Isa::kIntegerTokens;
  static constexpr int kDirectTokens = Isa::kPanels * 8;  // up to here, unpacking a strip does not pay
  static constexpr int kParts = Isa::kPanels * Isa::kPanelParts;
  static constexpr int kSpans = kGroupColumns / kCoding.span_columns;
  static constexpr int kSpanQuads = kGroupQuads / kSpans;
  // Codes that would overflow int16 as they are get centered, if there is an offset to make up for it.
  static constexpr bool kRecentered =
      Isa::kSumsInInt16 && kCoding.has_offset && !fits_int16(kCoding.highest, kCoding.zero, kCoding.span_columns);
  static constexpr int kCenter = kRecentered ? (kCoding.highest + 1) / 2 : kCoding.zero;

  using Dot = typename Isa::template Dot<kCoding.highest, kCenter, kCoding.span_columns>;

  // A group of weights that is decoded as it is read.
  template <class Format>
  struct Packed {
    Tiles<Isa, typename Format::Tile> tiles;
    int group;

    static constexpr bool kHasZeroPoints = requires { &Format::Tile::zero_point; };

    KT_INLINE Words stored_codes(int quad, int part) const {
      return Format::template codes<Isa>(tiles.of(part), group, quad, tiles.first_row(part));
    }
    KT_INLINE Words codes(int quad, int part) const {
      using Bytes = typename VectorOf<uint8_t, sizeof(Words)>::Type;
      if constexpr (Isa::kCodesAreSigned) return Words(Bytes(stored_codes(quad, part)) - uint8_t{kCenter});
      return stored_codes(quad, part);
    }
    KT_INLINE Floats scale(int span, int part) const {
      return Format::template scale<Isa>(tiles.of(part), group * kSpans + span, tiles.first_row(part));
    }
    KT_INLINE Words zero(int part) const {
      if constexpr (kHasZeroPoints) return Format::template zero_point<Isa>(tiles.of(part), tiles.first_row(part));
      return Words{} + kCoding.zero;
    }
    KT_INLINE Floats stored_offset(int span, int part) const {
      return Format::template offset<Isa>(tiles.of(part), group * kSpans + span, tiles.first_row(part));
    }

    // What is left to subtract once the codes are centered.
    KT_INLINE Floats offset(int span, int part) const {
      const Floats shift = Isa::to_floats(zero(part) - kCenter);
      if constexpr (kHasZeroPoints) {
        return scale(span, part) * shift;
      } else if constexpr (kCenter == kCoding.zero) {
        return stored_offset(span, part);
      } else {
        return Isa::multiply_add(scale(span, part), shift, stored_offset(span, part));
      }
    }

    // The weights of one quad's columns.
    KT_INLINE void widen(int quad, int part, Floats* weights) const {
      const int span = quad / kSpanQuads;
      const Words bytes = stored_codes(quad, part);
      const Floats factor = scale(span, part);
      for (int i = 0; i < kQuadColumns; ++i) {
        weights[i] = factor * Isa::to_floats((bytes >> 8 * i & 255) - zero(part));
        if constexpr (kCoding.has_offset && !kHasZeroPoints) weights[i] -= stored_offset(span, part);
      }
    }
  };

  // The same, decoded once for several tokens.
  struct Unpacked {
    Words all_codes[kGroupQuads][kParts];
    Floats scales[kSpans][kParts];
    Floats offsets[kSpans][kParts];

    KT_INLINE void assign(const auto& packed) {
      KT_UNROLL
      for (int part = 0; part < kParts; ++part) {
        KT_UNROLL
        for (int quad = 0; quad < kGroupQuads; ++quad) all_codes[quad][part] = packed.codes(quad, part);
        KT_UNROLL
        for (int span = 0; span < kSpans; ++span) {
          scales[span][part] = packed.scale(span, part);
          if constexpr (kCoding.has_offset) offsets[span][part] = packed.offset(span, part);
        }
      }
    }

    KT_INLINE Words codes(int quad, int part) const { return all_codes[quad][part]; }
    KT_INLINE Floats scale(int span, int part) const { return scales[span][part]; }
    KT_INLINE Floats offset(int span, int part) const { return offsets[span][part]; }
  };

  KT_INLINE static Shorts negated_lane_sums(const Input& input, int span) {
    const auto half = Shorts(Isa::splat_word(input.negated_lane_sums[span]));
    return kSpans == 2 ? half : half + Shorts(Isa::splat_word(input.negated_lane_sums[1]));
  }

  // sums[token] += weights * inputs[token][group]. A token's arithmetic depends on neither `Tokens` nor `Weights`.
  template <int Tokens, class Weights, int Parts>
  KT_INLINE static void accumulate(const Weights& weights, const Input* const* inputs, int64_t group,
                                   Floats (*sums)[Parts]) {
    KT_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      typename Dot::Sum dots[Tokens][Parts];
      KT_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        const Shorts negated_sums = negated_lane_sums(inputs[token][group], span);
        for (int part = 0; part < Parts; ++part) dots[token][part] = Dot::start(negated_sums);
      }

      KT_UNROLL
      for (int quad = span * kSpanQuads; quad < (span + 1) * kSpanQuads; ++quad) {
        Words codes[Parts];
        for (int part = 0; part < Parts; ++part) codes[part] = weights.codes(quad, part);
        KT_UNROLL
        for (int token = 0; token < Tokens; ++token) {
          const auto activations = Isa::load_quad(inputs[token][group].codes + quad * kQuadColumns);
          for (int part = 0; part < Parts; ++part) {
            dots[token][part] = Dot::add(dots[token][part], codes[part], activations);
          }
        }
      }

      KT_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        const Input& input = inputs[token][group];
        const Floats scale = Isa::splat(input.scale);
        const Floats negated_sum = Isa::splat(input.template negated_span_sum<kSpans>(span));
        KT_UNROLL
        for (int part = 0; part < Parts; ++part) {
          Floats product = Isa::to_floats(Dot::finish(dots[token][part])) * weights.scale(span, part);
          if constexpr (kCoding.has_offset) {
            product = Isa::multiply_add(weights.offset(span, part), negated_sum, product);
          }
          sums[token][part] = Isa::multiply_add(product, scale, sums[token][part]);
        }
        // Or the compiler loads early, stores late and keeps copies, until the registers spill.
        if constexpr (Tokens > 1) asm volatile("" ::: "memory");
      }
    }
  }

  // The same for up to kDirectTokens. The codes stay in registers, as far as they fit, while the tokens take turns.
  KT_INLINE static void accumulate_few(const auto& packed, const Input* const* inputs, int tokens, int64_t group,
                                       Floats (*sums)[kParts]) {
    Unpacked weights;
    weights.assign(packed);
    KT_UNROLL_BY(1)
    for (int token = 0; token < tokens; ++token) accumulate<1>(weights, inputs + token, group, sums + token);
  }
};

}  // namespace kt
