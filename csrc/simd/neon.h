// AArch64 with dot products: Neoverse, Graviton 2, Cortex-A75 and later.
#pragma once

#include <arm_neon.h>

#include "simd/vectors.h"

namespace kt {

struct Neon : Vectors<Neon, 4> {
  static constexpr const char* kName = "neon";
  static constexpr int kPanels = 1;
  static constexpr int kIntegerTokens = 3;
  static constexpr int kFloatTokens = 6;
  static constexpr int kAccumulators = 24;
  static constexpr bool kSumsInInt16 = false;
  static constexpr bool kCodesAreSigned = true;

  KT_INLINE static Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

  // Into the first lane only, which Dot chooses. Filling all would take a turn on the pipes that multiply.
  KT_INLINE static float load_quad(const int8_t* source) { return load<float>(source); }

  template <class Bytes>
  KT_INLINE static Bytes four_bytes(const void* source) {
    return Bytes(uint32x2_t{load<uint32_t>(source)});
  }

  using Vectors::load_floats;
  using Vectors::load_words;
  using Vectors::store_floats;
  KT_INLINE static Floats load_floats(const Half* source) { return vcvt_f32_f16(load<float16x4_t>(source)); }
  KT_INLINE static Words load_words(const uint16_t* source) { return vmovl_u16(load<uint16x4_t>(source)); }
  KT_INLINE static Words load_words(const uint8_t* source) {
    return vmovl_u16(vget_low_u16(vmovl_u8(four_bytes<uint8x8_t>(source))));
  }
  KT_INLINE static Ints load_ints(const int8_t* source) {
    return vmovl_s16(vget_low_s16(vmovl_s8(four_bytes<int8x8_t>(source))));
  }

  KT_INLINE static Floats load_fp8_over_256(const int8_t* source) {
    const int16x4_t shifted = vget_low_s16(vshll_n_s8(four_bytes<int8x8_t>(source), 7));
    return vcvt_f32_f16(vreinterpret_f16_s16(vbic_s16(shifted, vdup_n_s16(0x4000))));
  }

  KT_INLINE static void store_floats(Half* target, Floats values) { store(target, vcvt_f16_f32(values)); }
  KT_INLINE static void store_int8(int8_t* target, Ints values) {
    const int16x4_t shorts = vmovn_s32(values);
    store(target, uint32x2_t(vmovn_s16(vcombine_s16(shorts, shorts)))[0]);
  }

  KT_INLINE static Words look_up(const uint8_t (&table)[16], Words bytes) {
    return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes)));
  }

  // Not inlined: written out for every quad, it would multiply the time of the build.
  [[gnu::noinline, gnu::pure]] static Words look_up(const uint16_t* table, Words halves) {
    const auto indices = Shorts(halves);
    return Words(Shorts{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]], table[indices[4]],
                        table[indices[5]], table[indices[6]], table[indices[7]]});
  }

  KT_INLINE static bool any(Ints mask) { return vmaxvq_u32(Words(mask)); }

  static constexpr Ints kZeros{};

  template <int Highest, int Center, int Columns>
  struct Dot {
    using Sum = Ints;

    // A load too, since clearing a register would take such a turn.
    KT_INLINE static Sum start(Shorts) {
      Sum zeros;
      asm volatile("ldr %q0, [%1]" : "=w"(zeros) : "r"(&kZeros));
      return zeros;
    }

    // In assembly, because GCC 12 reorders the intrinsics until the sums spill.
    KT_INLINE static Sum add(Sum sum, Words codes, float activations) {
      asm volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(codes), "w"(activations));
      return sum;
    }
    KT_INLINE static Ints finish(Sum sum) { return sum; }
  };
};

}  // namespace kt
