// x86-64 with AVX-512 and VNNI: Cascade Lake, Zen 4 and later.
#pragma once

// GCC 12 warns of the undefined values that its own intrinsics pass on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "simd/vectors.h"

namespace kt {

struct Avx512 : Vectors<Avx512, 16> {
  static constexpr const char* kName = "avx512";
  static constexpr int kPanels = 2;
  static constexpr int kIntegerTokens = 6;
  static constexpr int kFloatTokens = 6;
  static constexpr int kAccumulators = 24;
  static constexpr bool kSumsInInt16 = false;

  KT_INLINE static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  using Vectors::load_floats;
  using Vectors::load_words;
  using Vectors::store_floats;
  KT_INLINE static Floats load_floats(const Half* source) { return _mm512_cvtph_ps(load<__m256i>(source)); }
  KT_INLINE static Words load_words(const uint16_t* source) {
    return Words(_mm512_cvtepu16_epi32(load<__m256i>(source)));
  }
  KT_INLINE static Words load_words(const uint8_t* source) {
    return Words(_mm512_cvtepu8_epi32(load<__m128i>(source)));
  }
  KT_INLINE static Ints load_ints(const int8_t* source) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(source))); }

  KT_INLINE static Floats load_fp8_over_256(const int8_t* source) {
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(source)), 7);
    return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted));
  }

  KT_INLINE static void store_floats(Half* target, Floats values) {
    store(target, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
  KT_INLINE static void store_int8(int8_t* target, Ints values) {
    store(target, _mm512_cvtepi32_epi8(__m512i(values)));
  }

  KT_INLINE static Words look_up(const uint8_t (&table)[16], Words bytes) {
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(bytes)));
  }

  // A permutation covers 64 entries, and the indices' higher bits choose among the results.
  template <int Entries>
  KT_INLINE static Words look_up(const uint16_t (&table)[Entries], Words halves) {
    return Words(look_up_part<Entries>(table, __m512i(halves)));
  }

  template <int Entries>
  KT_INLINE static __m512i look_up_part(const uint16_t* part, __m512i indices) {
    if constexpr (Entries == 64) {
      return _mm512_permutex2var_epi16(load<__m512i>(part), indices, load<__m512i>(part + 32));
    } else {
      return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(Entries / 2)),
                                     look_up_part<Entries / 2>(part, indices),
                                     look_up_part<Entries / 2>(part + Entries / 2, indices));
    }
  }

  KT_INLINE static bool any(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }

  template <int Highest, int Center, int Columns>
  struct Dot {
    using Sum = Ints;

    KT_INLINE static Sum start(Shorts negated_sums) {
      if constexpr (Center == 0) return Sum{};
      return Ints(_mm512_madd_epi16(__m512i(negated_sums), _mm512_set1_epi16(Center)));
    }

    KT_INLINE static Sum add(Sum sum, Words codes, Words activations) {
#if defined(__AVX512VNNI__) && !defined(__clang__)  // GCC 12 copies the sum between registers around the intrinsic
      asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(activations));
      return sum;
#else
      return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(activations)));
#endif
    }

    KT_INLINE static Ints finish(Sum sum) { return sum; }
  };
};

}  // namespace kt
