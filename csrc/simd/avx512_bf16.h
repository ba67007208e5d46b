// AVX-512 with BF16: Cooper Lake, Sapphire Rapids, Zen 4 and later.
#pragma once

#include "simd/avx512.h"

namespace kt {

struct Avx512Bf16 : Avx512 {
  // The 32 values in order, each rounded to nearest.
  KT_INLINE static Words to_bfloats(Floats first, Floats second) { return Words(_mm512_cvtne2ps_pbh(second, first)); }

  // From two columns of 16 bfloats to each row's pair.
  KT_INLINE static Words pair_up(Words columns) {
    const Words rows{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return Words(_mm512_permutexvar_epi16(__m512i(rows | (rows + 16) << 16), __m512i(columns)));
  }

  KT_INLINE static Floats multiply_pairs(Words a, Words b, Floats sums) {
    return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
  }
};

}  // namespace kt
