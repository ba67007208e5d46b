// Intel's matrix unit, beside AVX-512: Sapphire Rapids and later.
#pragma once

#include "simd/avx512_bf16.h"
#include "simd/tile_registers.h"

namespace kt {

struct Amx : Avx512Bf16 {
  static constexpr const char* kName = "amx";
  static constexpr int kPanels = 1;
  static constexpr bool kCodesAreSigned = true;
  static constexpr int kBlockTokens = 16;  // the rows of a tile
  static constexpr int kRowBytes = 64;

  // Shapes the registers for its lifetime. Each product does so anew, because torch shapes them too.
  struct Registers : TileRegisters {
    // The first of four registers of [tokens][16 rows], of two of [tokens][words], and of two of [words][16 rows].
    static constexpr int kSums = 0, kInputs = 4, kWeights = 6;

    KT_INLINE Registers(int tokens, int words) {
      struct alignas(64) {
        uint8_t palette = 1, start_row = 0, reserved[14] = {};
        uint16_t row_bytes[16] = {};
        uint8_t rows[16] = {};
      } configuration;
      for (int tile = 0; tile < 8; ++tile) {
        configuration.row_bytes[tile] = tile >= kInputs && tile < kWeights ? 4 * words : kRowBytes;
        configuration.rows[tile] = tile >= kWeights ? words : tokens;
      }
      configure(&configuration);
    }

    KT_INLINE ~Registers() { release(); }  // or every switch of threads would save 8 KB
  };
};

}  // namespace kt
