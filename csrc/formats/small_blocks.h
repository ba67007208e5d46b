// GGUF's symmetric formats with one scale for 32 weights: Q4_0, Q5_0 and Q8_0.
#pragma once

#include "formats/tile.h"

namespace kt {

template <int Bits>
struct SmallBlockFormat : IntegerFormat<32, Bits, 1 << (Bits - 1), 32, false> {
  struct Tile {
    Half scale[kPanelRows];
    Codes<Bits> codes[1];

    void store(int row, Half row_scale, const uint8_t* row_codes) {
      scale[row] = row_scale;
      codes[0].store(row, row_codes);
    }
  };

  // Byte i holds column i in its low half and column i + 16 in its high half.
  static void split_nibbles(const uint8_t* nibbles, uint8_t* codes) {
    for (int i = 0; i < 16; ++i) {
      codes[i] = nibbles[i] & 15;
      codes[i + 16] = nibbles[i] >> 4;
    }
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats scale(const Tile& tile, int /*span*/, int first_row) {
    return Isa::load_f16(tile.scale + first_row);
  }
};

struct Q4_0 : SmallBlockFormat<4> {
  static constexpr const char* kName = "Q4_0";

  struct Block {
    Half scale;
    uint8_t nibbles[16];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    uint8_t codes[32];
    split_nibbles(block.nibbles, codes);
    tile.store(row, block.scale, codes);
  }
};

struct Q5_0 : SmallBlockFormat<5> {
  static constexpr const char* kName = "Q5_0";

  struct Block {
    Half scale;
    uint8_t fifth_bits[4];  // column i in bit i
    uint8_t nibbles[16];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    uint8_t codes[32];
    split_nibbles(block.nibbles, codes);
    tile.scale[row] = block.scale;
    tile.codes[0].low.store(row, codes, 0);

    // The plane wants column 4 * quad + i in bit `quad` of byte i. The product copies a quad's bits 7 places apart.
    uint32_t word = 0;
    for (int quad = 0; quad < kGroupQuads; ++quad) {
      const uint32_t bits = block.fifth_bits[quad / 2] >> quad % 2 * 4 & 15;
      word |= (bits * 0x204081 & 0x01010101) << quad;
    }
    tile.codes[0].high.words[0][row] = word;
  }
};

struct Q8_0 : SmallBlockFormat<8> {
  static constexpr const char* kName = "Q8_0";

  struct Block {
    Half scale;
    int8_t values[32];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    uint8_t codes[32];
    for (int i = 0; i < 32; ++i) codes[i] = block.values[i] + kZero;
    tile.store(row, block.scale, codes);
  }
};

}  // namespace kt
