// GGUF's K-quants: blocks of 256 weights, whose spans have small integer scales under one fp16 scale.
#pragma once

#include "formats/tile.h"

namespace kt {

// Packs code(group, column) for a whole block.
template <unsigned Bits, class Source>
KT_INLINE void pack_codes(Codes<Bits> (&groups)[8], int row, const Source& code) {
  KT_UNROLL
  for (int group = 0; group < 8; ++group) {
    uint8_t codes[kGroupColumns];
    for (int i = 0; i < kGroupColumns; ++i) codes[i] = code(group, i);
    groups[group].store(row, codes);
  }
}

// Each span has a small scale and a small offset, and the block an fp16 factor for either.
template <int Bits, int Spans, int FactorBits>
struct OffsetKQuant
    : IntegerFormat<256, Coding{.highest = (1 << Bits) - 1, .span_columns = 256 / Spans, .has_offset = true}> {
  struct Tile {
    Half scale[kPanelRows];
    Half offset[kPanelRows];
    Numbers<FactorBits, 2 * Spans> factors;  // each span's scale, then its offset
    Codes<Bits> codes[8];
  };

  template <class Isa>
  KT_INLINE static typename Isa::Floats scale(const Tile& tile, int span, int first_row) {
    const auto factor = tile.factors.template load<Isa>(2 * span, first_row);
    return Isa::load_floats(tile.scale + first_row) * Isa::to_floats(factor);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats offset(const Tile& tile, int span, int first_row) {
    const auto factor = tile.factors.template load<Isa>(2 * span + 1, first_row);
    return Isa::load_floats(tile.offset + first_row) * Isa::to_floats(factor);
  }
};

struct Q2_K : OffsetKQuant<2, 16, 4> {
  static constexpr const char* kName = "Q2_K";

  struct Block {
    uint8_t factors[16];    // the scale in the low half, the offset in the high one
    uint8_t crumbs[2][32];  // four groups share 32 bytes
    Half scale;
    Half offset;
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.scale[row] = block.scale;
    tile.offset[row] = block.offset;
    tile.factors.store(row, [&](int i) { return block.factors[i / 2] >> i % 2 * 4 & 15; });
    pack_codes(tile.codes, row, [&](int group, int i) { return block.crumbs[group / 4][i] >> group % 4 * 2 & 3; });
  }
};

struct Q3_K : IntegerFormat<256, Coding{.highest = 7, .zero = 4, .span_columns = 16}> {
  static constexpr const char* kName = "Q3_K";

  struct Block {
    uint8_t third_bits[32];  // one bit a group
    uint8_t crumbs[2][32];   // as in Q2_K
    uint8_t low_factors[8];  // spans 0-7 in the low halves
    uint8_t top_factors[4];  // spans 0-3 in the lowest two bits
    Half scale;
  };

  struct Tile {
    Codes<3> codes[8];
    Numbers<6, 16> factors;
    Half scale[kPanelRows];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.scale[row] = block.scale;
    tile.factors.store(row, [&](int span) {
      return (block.low_factors[span % 8] >> span / 8 * 4 & 15) | (block.top_factors[span % 4] >> span / 4 * 2 & 3)
                                                                      << 4;
    });
    pack_codes(tile.codes, row, [&](int group, int i) {
      return (block.crumbs[group / 4][i] >> group % 4 * 2 & 3) | (block.third_bits[i] >> group & 1) << 2;
    });
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats scale(const Tile& tile, int span, int first_row) {
    return Isa::load_floats(tile.scale + first_row) * Isa::to_floats(tile.factors.load<Isa>(span, first_row) - 32);
  }
};

// How Q4_K's and Q5_K's blocks begin.
struct SixBitHeader {
  Half scale;
  Half offset;
  uint8_t low_spans[2][4];  // the scales of spans 0-3, then their offsets. Above each, the top bits for span + 4.
  uint8_t high_spans[4];    // for spans 4-7, the low bits of the scale and of the offset

  void pack(auto& tile, int row) const {
    tile.scale[row] = scale;
    tile.offset[row] = offset;
    tile.factors.store(row, [&](int i) {
      const int span = i / 2, is_offset = i % 2, shared = low_spans[is_offset][span % 4];
      return span < 4 ? shared & 63 : (high_spans[span % 4] >> is_offset * 4 & 15) | shared >> 6 << 4;
    });
  }
};

struct Q4_K : OffsetKQuant<4, 8, 6> {
  static constexpr const char* kName = "Q4_K";

  struct Block {
    SixBitHeader header;
    uint8_t nibbles[4][32];  // two groups share 32 bytes
  };

  static void pack(const Block& block, Tile& tile, int row) {
    block.header.pack(tile, row);
    pack_codes(tile.codes, row, [&](int group, int i) { return block.nibbles[group / 2][i] >> group % 2 * 4 & 15; });
  }
};

struct Q5_K : OffsetKQuant<5, 8, 6> {
  static constexpr const char* kName = "Q5_K";

  struct Block {
    SixBitHeader header;
    uint8_t fifth_bits[32];  // one bit a group
    uint8_t nibbles[4][32];  // as in Q4_K
  };

  static void pack(const Block& block, Tile& tile, int row) {
    block.header.pack(tile, row);
    pack_codes(tile.codes, row, [&](int group, int i) {
      return (block.nibbles[group / 2][i] >> group % 2 * 4 & 15) | (block.fifth_bits[i] >> group & 1) << 4;
    });
  }
};

struct Q6_K : IntegerFormat<256, Coding{.highest = 63, .zero = 32, .span_columns = 16}> {
  static constexpr const char* kName = "Q6_K";

  struct Block {
    uint8_t nibbles[2][2][32];  // in each half, groups 0 and 1 are the low nibbles and groups 2 and 3 the high ones
    uint8_t top_bits[2][32];    // in each half, two bits a group
    int8_t factors[16];
    Half scale;
  };

  struct Tile {  // the scales come first, since prefetches reach less far than a tile is long
    int8_t factors[16][kPanelRows];
    Half scale[kPanelRows];
    Codes<6> codes[8];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.scale[row] = block.scale;
    for (int span = 0; span < 16; ++span) tile.factors[span][row] = block.factors[span];
    pack_codes(tile.codes, row, [&](int group, int i) {
      const int half = group / 4, place = group % 4;
      return (block.nibbles[half][place % 2][i] >> place / 2 * 4 & 15) | (block.top_bits[half][i] >> place * 2 & 3)
                                                                             << 4;
    });
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats scale(const Tile& tile, int span, int first_row) {
    return Isa::load_floats(tile.scale + first_row) * Isa::to_floats(Isa::load_ints(&tile.factors[span][first_row]));
  }
};

}  // namespace kt
