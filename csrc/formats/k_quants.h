// GGUF's K-quants: blocks of 256 weights, whose spans have small integer scales under one fp16 scale.
#pragma once

#include "formats/tile.h"

namespace kt {

// What Q4_K and Q5_K share: eight spans, each with a 6-bit scale and a 6-bit offset.
template <int Bits>
struct OffsetKQuant : IntegerFormat<256, Bits, 0, 32, true> {
  struct Header {
    Half scale;
    Half offset;
    uint8_t factors[12];
  };

  struct Tile {
    Half scale[kPanelRows];
    Half offset[kPanelRows];
    Codes<6, 4> factors;  // the eight spans' scales, then their offsets
    Codes<Bits> codes[8];
  };

  static void pack_header(const Header& header, Tile& tile, int row) {
    // Spans 0-3 have a byte each. Spans 4-7 keep their low bits in bytes 8-11 and their top two above spans 0-3.
    const uint8_t* bytes = header.factors;
    uint8_t factors[16];
    for (int i = 0; i < 4; ++i) {
      factors[i] = bytes[i] & 63;
      factors[i + 4] = (bytes[i + 8] & 15) | bytes[i] >> 6 << 4;
      factors[i + 8] = bytes[i + 4] & 63;
      factors[i + 12] = bytes[i + 8] >> 4 | bytes[i + 4] >> 6 << 4;
    }
    tile.scale[row] = header.scale;
    tile.offset[row] = header.offset;
    tile.factors.store(row, factors);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats scale(const Tile& tile, int span, int first_row) {
    return Isa::load_f16(tile.scale + first_row) * factor<Isa>(tile, span, first_row);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats offset(const Tile& tile, int span, int first_row) {
    return Isa::load_f16(tile.offset + first_row) * factor<Isa>(tile, 8 + span, first_row);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats factor(const Tile& tile, int index, int first_row) {
    return Isa::to_floats(Isa::byte(tile.factors.template load<Isa>(index / 4, first_row), index % 4));
  }
};

struct Q4_K : OffsetKQuant<4> {
  static constexpr const char* kName = "Q4_K";

  struct Block {
    Header header;
    uint8_t nibbles[4][32];  // two groups share 32 bytes
  };

  static void pack(const Block& block, Tile& tile, int row) {
    pack_header(block.header, tile, row);
    KT_UNROLL
    for (int group = 0; group < 8; ++group) {
      uint8_t codes[32];
      for (int i = 0; i < 32; ++i) codes[i] = block.nibbles[group / 2][i] >> group % 2 * 4 & 15;
      tile.codes[group].store(row, codes);
    }
  }
};

struct Q5_K : OffsetKQuant<5> {
  static constexpr const char* kName = "Q5_K";

  struct Block {
    Header header;
    uint8_t fifth_bits[32];  // one bit a group
    uint8_t nibbles[4][32];  // as in Q4_K
  };

  static void pack(const Block& block, Tile& tile, int row) {
    pack_header(block.header, tile, row);
    KT_UNROLL
    for (int group = 0; group < 8; ++group) {
      uint8_t codes[32];
      for (int i = 0; i < 32; ++i) {
        const int low = block.nibbles[group / 2][i] >> group % 2 * 4 & 15;
        codes[i] = low | (block.fifth_bits[i] >> group & 1) << 4;
      }
      tile.codes[group].store(row, codes);
    }
  }
};

struct Q6_K : IntegerFormat<256, 6, 32, 16, false> {
  static constexpr const char* kName = "Q6_K";

  struct Block {
    uint8_t nibbles[2][2][32];  // in each half, groups 0 and 1 are the low nibbles and groups 2 and 3 the high ones
    uint8_t top_bits[2][32];    // in each half, two bits a group
    int8_t factors[16];
    Half scale;
  };

  struct Tile {
    Codes<6> codes[8];
    int8_t factors[16][kPanelRows];
    Half scale[kPanelRows];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.scale[row] = block.scale;
    for (int span = 0; span < 16; ++span) tile.factors[span][row] = block.factors[span];
    KT_UNROLL
    for (int group = 0; group < 8; ++group) {
      const int half = group / 4, place = group % 4;
      uint8_t codes[32];
      for (int i = 0; i < 32; ++i) {
        const int low = block.nibbles[half][place % 2][i] >> place / 2 * 4 & 15;
        codes[i] = low | (block.top_bits[half][i] >> place * 2 & 3) << 4;
      }
      tile.codes[group].store(row, codes);
    }
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats scale(const Tile& tile, int span, int first_row) {
    return Isa::load_f16(tile.scale + first_row) * Isa::to_floats(Isa::load_int8(&tile.factors[span][first_row]));
  }
};

}  // namespace kt
