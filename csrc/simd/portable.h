// Any little-endian CPU: 128-bit vectors that the compiler maps onto whatever the baseline offers.
#pragma once

#include "formats/quantize.h"
#include "simd/vectors.h"

namespace kt {

struct Portable : Vectors<Portable, 4> {
  static constexpr const char* kName = "portable";
  static constexpr int kPanels = 1;
  static constexpr int kIntegerTokens = 2;
  static constexpr int kFloatTokens = 2;
  static constexpr int kAccumulators = 12;
  static constexpr bool kSumsInInt16 = true;
  template <class Format>
  static constexpr bool kUnrollsTile = false;

  using SignedShorts = VectorOf<int16_t, 16>::Type;

  KT_INLINE static Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

  using Vectors::load_floats;
  using Vectors::load_words;
  using Vectors::store_floats;
  KT_INLINE static Words load_words(const uint16_t* source) {
    return Words{source[0], source[1], source[2], source[3]};
  }
  KT_INLINE static Words load_words(const uint8_t* source) { return Words{source[0], source[1], source[2], source[3]}; }
  KT_INLINE static Ints load_ints(const int8_t* source) { return Ints{source[0], source[1], source[2], source[3]}; }
  KT_INLINE static Floats load_floats(const Half* source) {
    return from_half_bits(load_words(reinterpret_cast<const uint16_t*>(source)));
  }
  KT_INLINE static Floats load_fp8_over_256(const int8_t* source) {
    return from_half_bits(Words(load_ints(source)) << 7 & 0xbfff);
  }

  // Not inlined: written out for every quad, these two would multiply the time of the build.
  [[gnu::noinline, gnu::pure]] static Words look_up(const uint8_t (&table)[16], Words bytes) {
    auto entries = VectorOf<uint8_t, 16>::Type(bytes);
    for (int i = 0; i < 16; ++i) entries[i] = table[entries[i]];
    return Words(entries);
  }

  [[gnu::noinline, gnu::pure]] static Words look_up(const uint16_t* table, Words halves) {
    auto entries = Shorts(halves);
    for (int i = 0; i < 8; ++i) entries[i] = table[entries[i]];
    return Words(entries);
  }

  KT_INLINE static Floats from_half_bits(Words bits) {
    const Words magnitude = bits & 0x7fff;
    const Words normal = (magnitude << 13) + ((127 - 15) << 23);
    const Words finite = magnitude < 0x400 ? Words(to_floats(magnitude) * 0x1p-24f) : normal;
    return Floats((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x8000) << 16);
  }

  KT_INLINE static void store_floats(Half* target, Floats values) {
    for (int lane = 0; lane < kLanes; ++lane) target[lane] = to_half(values[lane]);
  }

  KT_INLINE static bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

  KT_INLINE static void store_int8(int8_t* target, Ints values) {
    for (int lane = 0; lane < kLanes; ++lane) target[lane] = static_cast<int8_t>(values[lane]);
  }

  KT_INLINE static Ints widen(Shorts pairs) { return (Ints(Words(pairs) << 16) >> 16) + (Ints(pairs) >> 16); }

  // The exact sum of (code - Center) * activation over `Columns` columns, for one row a lane.
  template <int Highest, int Center, int Columns>
  struct Dot {
    static constexpr bool kNarrow = fits_int16(Highest, Center, Columns);
    using Sum = std::conditional_t<kNarrow, Shorts, Ints>;

    KT_INLINE static Sum start(Shorts) { return Sum{}; }

    KT_INLINE static Sum add(Sum sum, Words codes, Words activations) {
      const Shorts even =
          ((Shorts(codes) & 255) - uint16_t{Center}) * Shorts(SignedShorts(Shorts(activations) << 8) >> 8);
      const Shorts odd = ((Shorts(codes) >> 8) - uint16_t{Center}) * Shorts(SignedShorts(activations) >> 8);
      if constexpr (kNarrow) {
        return sum + even + odd;
      } else {
        return sum + widen(even + odd);
      }
    }

    KT_INLINE static Ints finish(Sum sum) {
      if constexpr (kNarrow) {
        return widen(sum);
      } else {
        return sum;
      }
    }
  };
};

}  // namespace kt
