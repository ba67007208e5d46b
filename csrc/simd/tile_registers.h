// AMX's eight tile registers. In assembly, because the intrinsics take no computed register numbers, and GCC's do not
// tell it which memory they read: it deletes the stores that fill a configuration.
#pragma once

#include "formats/tile.h"

namespace kt {

struct TileRegisters {
  KT_INLINE static void configure(const void* configuration) {
    asm volatile("ldtilecfg (%0)" ::"r"(configuration) : "memory");
  }
  KT_INLINE static void release() { asm volatile("tilerelease"); }

  template <int Tile>
  KT_INLINE static void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
  }

  template <int Tile>
  KT_INLINE static void load(const void* rows, int64_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(Tile), "r"(rows), "r"(stride) : "memory");
  }

  template <int Tile>
  KT_INLINE static void store(void* rows, int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(Tile), "r"(rows), "r"(stride) : "memory");
  }

  // Sums += Left * Right, where a word of either factor is four signed bytes, or two bfloats.
  template <int Sums, int Left, int Right>
  KT_INLINE static void multiply_bytes() {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
  }

  template <int Sums, int Left, int Right>
  KT_INLINE static void multiply_bfloats() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
  }
};

}  // namespace kt
