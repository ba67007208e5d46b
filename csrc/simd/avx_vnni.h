// AVX2 with VNNI's dot products, but no AVX-512: Alder Lake, Sierra Forest and later.
#pragma once

#include "simd/avx2.h"

namespace kt {

struct AvxVnni : Avx2 {
  static constexpr const char* kName = "avx_vnni";
  static constexpr int kIntegerTokens = 6;  // a dot product takes five cycles, and two start in each
  static constexpr bool kSumsInInt16 = false;
  template <class Format>
  static constexpr bool kUnrollsTile = !requires { Format::codebook; };

  template <int Highest, int Center, int Columns>
  struct Dot {
    using Sum = Ints;

    KT_INLINE static Sum start(Shorts negated_sums) { return Center ? widen(__m256i(negated_sums), Center) : Sum{}; }
    KT_INLINE static Sum add(Sum sum, Words codes, Words activations) {
#if defined(__AVXVNNI__) && !defined(__clang__)  // as in avx512.h
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(activations));
      return sum;
#else
      return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes), __m256i(activations)));
#endif
    }
    KT_INLINE static Ints finish(Sum sum) { return sum; }
  };
};

}  // namespace kt
