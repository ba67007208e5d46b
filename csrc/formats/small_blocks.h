// GGUF's formats with one fp16 scale for 32 evenly spaced weights: Q4_0, Q5_0 and Q8_0, and Q4_1 and Q5_1 with a
// minimum.
#pragma once

#include "formats/tile.h"

namespace kt {

// Byte i holds column i in its low half and column i + 16 in its high half.
struct SplitNibbles {
  uint8_t bytes[16];

  void pack(Plane<4>& plane, int row) const {
    uint8_t codes[32];
    for (int i = 0; i < 16; ++i) {
      codes[i] = bytes[i] & 15;
      codes[i + 16] = bytes[i] >> 4;
    }
    plane.store(row, codes, 0);
  }

  void pack(Codes<4>& codes, int row) const { pack(codes.plane, row); }
};

struct FiveBits {
  uint8_t fifth_bits[4];  // column i in bit i
  SplitNibbles nibbles;

  void pack(Codes<5>& codes, int row) const {
    nibbles.pack(codes.low, row);
    uint32_t word = 0;
    for (int quad = 0; quad < kGroupQuads; ++quad)
      word |= spread_bits(fifth_bits[quad / 2] >> quad % 2 * 4 & 15) << quad;
    codes.high.words[0][row] = word;
  }
};

struct SignedBytes {
  int8_t values[32];

  void pack(Codes<8>& codes, int row) const {
    uint8_t biased[32];
    for (int i = 0; i < 32; ++i) biased[i] = values[i] + 128;
    codes.store(row, biased);
  }
};

template <int Bits, class SourceCodes, class Scale = Half>
struct SymmetricBlocks : IntegerFormat<32, Coding{.highest = (1 << Bits) - 1, .zero = 1 << (Bits - 1)}> {
  struct Block {
    Scale scale;
    SourceCodes codes;
  };

  struct Tile {
    Scale scale[kPanelRows];
    Codes<Bits> codes[1];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.scale[row] = block.scale;
    block.codes.pack(tile.codes[0], row);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats scale(const Tile& tile, int /*span*/, int first_row) {
    return Isa::load_floats(tile.scale + first_row);
  }
};

template <int Bits, class SourceCodes>
struct BlocksWithMinimum : IntegerFormat<32, Coding{.highest = (1 << Bits) - 1, .has_offset = true}> {
  struct Block {
    Half scale;
    Half minimum;
    SourceCodes codes;
  };

  struct Tile {
    Half scale[kPanelRows];
    Half minimum[kPanelRows];
    Codes<Bits> codes[1];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.scale[row] = block.scale;
    tile.minimum[row] = block.minimum;
    block.codes.pack(tile.codes[0], row);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats scale(const Tile& tile, int /*span*/, int first_row) {
    return Isa::load_floats(tile.scale + first_row);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats offset(const Tile& tile, int /*span*/, int first_row) {
    return -Isa::load_floats(tile.minimum + first_row);
  }
};

struct Q4_0 : SymmetricBlocks<4, SplitNibbles> {
  static constexpr const char* kName = "Q4_0";
};

struct Q5_0 : SymmetricBlocks<5, FiveBits> {
  static constexpr const char* kName = "Q5_0";
};

struct Q8_0 : SymmetricBlocks<8, SignedBytes> {
  static constexpr const char* kName = "Q8_0";
};

struct Q4_1 : BlocksWithMinimum<4, SplitNibbles> {
  static constexpr const char* kName = "Q4_1";
};

struct Q5_1 : BlocksWithMinimum<5, FiveBits> {
  static constexpr const char* kName = "Q5_1";
};

}  // namespace kt
