// x86-64 with AVX2, FMA and F16C: Haswell, Zen and later.
#pragma once

#include <immintrin.h>

#include "simd/vectors.h"

namespace kt {

struct Avx2 : Vectors<Avx2, 8> {
  static constexpr const char* kName = "avx2";
  static constexpr int kIntegerTokens = 4;
  static constexpr int kFloatTokens = 6;

  KT_INLINE static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  KT_INLINE static Floats load_f16(const Half* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }
  KT_INLINE static Words load_uint16(const uint16_t* source) {
    return Words(_mm256_cvtepu16_epi32(load<__m128i>(source)));
  }
  KT_INLINE static Ints load_int8(const int8_t* source) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(source))); }

  KT_INLINE static void store_int8(int8_t* target, Ints values) {
    const auto all = __m256i(values);
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    _mm_storeu_si64(target, _mm_packs_epi16(shorts, shorts));
  }

  // Byte `index` of each lane.
  KT_INLINE static Words byte(Words words, int index) {
    const Words picks = Words{0, 4, 8, 12, 0, 4, 8, 12} + (0x80808000u + index);
    return Words(_mm256_shuffle_epi8(__m256i(words), __m256i(picks)));
  }

  // Stops the compiler from regrouping a chain of sums, which would spill the products.
  template <class Vector>
  KT_INLINE static Vector in_register(Vector value) {
    asm("" : "+x"(value));
    return value;
  }

  KT_INLINE static Ints widen(__m256i pairs) { return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))); }

  // The exact sum of (code - Center) * activation over `Columns` columns, for one row a lane.
  template <int Bits, int Center, int Columns>
  struct Dot {
    static_assert(fits_int16(Bits, Center, Columns));
    using Sum = Shorts;

    KT_INLINE static Sum start(Shorts negated_sums) { return negated_sums * uint16_t{Center}; }
    KT_INLINE static Sum add(Sum sum, Words codes, Words activations) {
      return in_register(sum + Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(activations))));
    }
    KT_INLINE static Ints finish(Sum sum) { return widen(__m256i(sum)); }
  };

  // Two products of full bytes would saturate, so the weight's sign moves to the activation.
  template <int Columns>
  struct Dot<8, 128, Columns> {
    using Sum = Ints;

    KT_INLINE static Sum start(Shorts) { return Sum{}; }
    KT_INLINE static Sum add(Sum sum, Words codes, Words activations) {
      const auto weights = __m256i(codes ^ 0x80808080u);
      const __m256i flipped = _mm256_sign_epi8(__m256i(activations), weights);
      return in_register(sum + widen(_mm256_maddubs_epi16(_mm256_abs_epi8(weights), flipped)));
    }
    KT_INLINE static Ints finish(Sum sum) { return sum; }
  };
};

}  // namespace kt
