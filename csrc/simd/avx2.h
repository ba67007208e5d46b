// x86-64 with AVX2, FMA and F16C: Haswell, Zen and later.
#pragma once

#include <immintrin.h>

#include "simd/vectors.h"

namespace kt {

struct Avx2 : Vectors<Avx2, 8> {
  static constexpr const char* kName = "avx2";
  static constexpr int kPanels = 1;         // multiplied together
  static constexpr int kIntegerTokens = 4;  // multiplied together
  static constexpr int kFloatTokens = 6;
  static constexpr int kAccumulators = 12;  // of a product of plain matrices
  static constexpr bool kSumsInInt16 = true;

  KT_INLINE static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  using Vectors::load_floats;
  using Vectors::load_words;
  using Vectors::store_floats;
  KT_INLINE static Floats load_floats(const Half* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }
  KT_INLINE static Words load_words(const uint16_t* source) {
    return Words(_mm256_cvtepu16_epi32(load<__m128i>(source)));
  }
  KT_INLINE static Words load_words(const uint8_t* source) {
    return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
  }
  KT_INLINE static Ints load_ints(const int8_t* source) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(source))); }

  // An E4M3 float's bits, in the places of an fp16's, are a 256th of its value.
  KT_INLINE static Floats load_fp8_over_256(const int8_t* source) {
    const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(source)), 7);
    return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted));
  }

  KT_INLINE static void store_floats(Half* target, Floats values) {
    store(target, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  KT_INLINE static void store_int8(int8_t* target, Ints values) {
    const auto all = __m256i(values);
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    _mm_storeu_si64(target, _mm_packs_epi16(shorts, shorts));
  }

  // Replaces each byte, which is under 16, by that entry of the table.
  KT_INLINE static Words look_up(const uint8_t (&table)[16], Words bytes) {
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(bytes)));
  }

  // The same for each 16-bit half. With plain loads, because gathers are slower on AMD and on patched Intel CPUs.
  template <int Entries>
  KT_INLINE static Words look_up(const uint16_t (&table)[Entries], Words halves) {
    uint64_t indices[4];
    store(indices, halves);
    asm("" : "+m"(indices));  // or the compiler extracts each one from the register
    __m128i entries[2];
    KT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto entry = [&](int i) __attribute__((always_inline)) {
        return static_cast<int16_t>(table[static_cast<uint16_t>(indices[2 * half + i / 4] >> i % 4 * 16)]);
      };
      entries[half] = _mm_setr_epi16(entry(0), entry(1), entry(2), entry(3), entry(4), entry(5), entry(6), entry(7));
    }
    return Words(_mm256_setr_m128i(entries[0], entries[1]));
  }

  // Whether a comparison held in any lane.
  KT_INLINE static bool any(Ints mask) { return _mm256_movemask_ps(Floats(mask)); }

  // Stops the compiler from regrouping a chain of sums, which would spill the products.
  template <class Vector>
  KT_INLINE static Vector in_register(Vector value) {
    asm("" : "+x"(value));
    return value;
  }

  // Adds each lane's two int16 halves.
  KT_INLINE static Ints widen(__m256i pairs, int16_t factor = 1) {
    return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(factor)));
  }

  // The exact sum of (code - Center) * activation over `Columns` columns, for one row a lane.
  template <int Highest, int Center, int Columns>
  struct Dot {
    static_assert(2 * Highest * 127 <= INT16_MAX, "a pair of products must not saturate");
    static constexpr bool kNarrow = fits_int16(Highest, Center, Columns);
    using Sum = std::conditional_t<kNarrow, Shorts, Ints>;

    KT_INLINE static Sum start(Shorts negated_sums) {
      if constexpr (kNarrow) {
        return negated_sums * uint16_t{Center};
      } else {
        return widen(__m256i(negated_sums), Center);
      }
    }

    KT_INLINE static Sum add(Sum sum, Words codes, Words activations) {
      const __m256i pairs = _mm256_maddubs_epi16(__m256i(codes), __m256i(activations));
      return in_register(sum + (kNarrow ? Sum(pairs) : Sum(widen(pairs))));
    }

    KT_INLINE static Ints finish(Sum sum) { return kNarrow ? widen(__m256i(sum)) : Ints(sum); }
  };

  // Two products of full bytes would saturate, so the weight's sign moves to the activation.
  template <int Columns>
  struct Dot<255, 128, Columns> {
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
