// Formats whose four bits choose one of 16 unevenly spaced levels: IQ4_NL, IQ4_XS, MXFP4 and NVFP4.
#pragma once

#include "formats/groups.h"

namespace kt {

// The code of each level.
struct Levels {
  uint8_t codes[16] = {};

  constexpr Levels(const int (&values)[16], int zero) {
    for (int i = 0; i < 16; ++i) codes[i] = values[i] + zero;
  }
};

template <int Columns>
struct NonLinearFormat : IntegerFormat<Columns, Coding{.highest = 255, .zero = 128}> {
  static constexpr Levels kLevels{{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, 128};

  template <class Isa>
  KT_INLINE static typename Isa::Words codes(const auto& tile, int group, int quad, int first_row) {
    return Isa::look_up(kLevels.codes, tile.levels[group].template load<Isa>(quad, first_row));
  }
};

struct IQ4_NL : NonLinearFormat<32> {
  static constexpr const char* kName = "IQ4_NL";

  struct Block {
    Half scale;
    SplitNibbles levels;
  };

  struct Tile {
    Half scale[kPanelRows];
    Codes<4> levels[1];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.scale[row] = block.scale;
    block.levels.pack(tile.levels[0], row);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats scale(const Tile& tile, int /*span*/, int first_row) {
    return Isa::load_floats(tile.scale + first_row);
  }
};

struct IQ4_XS : NonLinearFormat<256> {
  static constexpr const char* kName = "IQ4_XS";

  struct Block {
    Half scale;
    uint16_t top_factors;
    uint8_t low_factors[4];
    SplitNibbles levels[8];
  };

  struct Tile {
    Half scale[kPanelRows];
    Numbers<6, 8> factors;
    Codes<4> levels[8];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.scale[row] = block.scale;
    tile.factors.store(row, [&](int span) {
      return (block.low_factors[span / 2] >> span % 2 * 4 & 15) | (block.top_factors >> 2 * span & 3) << 4;
    });
    for (int group = 0; group < 8; ++group) block.levels[group].pack(tile.levels[group], row);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats scale(const Tile& tile, int span, int first_row) {
    return Isa::load_floats(tile.scale + first_row) * Isa::to_floats(tile.factors.load<Isa>(span, first_row) - 32);
  }
};

// E2M1 floats. Doubled, they are integers.
template <int Columns, int SpanColumns>
struct Fp4Format : IntegerFormat<Columns, Coding{.highest = 24, .zero = 12, .span_columns = SpanColumns}> {
  static constexpr Levels kLevels{{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 12};

  template <class Isa>
  KT_INLINE static typename Isa::Words codes(const auto& tile, int group, int quad, int first_row) {
    return Isa::look_up(kLevels.codes, tile.levels[group].template load<Isa>(quad, first_row));
  }
};

// Under a power of two.
template <class SourceLevels>
struct Microscaled : Fp4Format<32, 32> {
  struct Block {
    uint8_t exponent;
    SourceLevels levels;
  };

  struct Tile {
    uint8_t exponent[kPanelRows];
    Codes<4> levels[1];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.exponent[row] = block.exponent;
    block.levels.pack(tile.levels[0], row);
  }

  // 2^(exponent - 128), of which the two smallest are subnormal.
  template <class Isa>
  KT_INLINE static typename Isa::Floats scale(const Tile& tile, int /*span*/, int first_row) {
    const auto exponent = typename Isa::Ints(Isa::load_words(tile.exponent + first_row));
    return typename Isa::Floats(exponent > 1 ? (exponent - 1) << 23 : (exponent + 1) << 21);
  }
};

struct MXFP4 : Microscaled<SplitNibbles> {
  static constexpr const char* kName = "MXFP4";
};

// The same in safetensors' order.
struct MXFP4_G32 : Microscaled<OrderedCodes<4>> {
  static constexpr const char* kName = "MXFP4_G32";
};

// Under an E4M3 scale for each 16, and an fp32 scale for the tensor. Each row has a copy of that one, so that the rows
// of several tensors can form one matrix.
template <int Columns>
struct Nvfp4Format : Fp4Format<Columns, 16> {
  static constexpr float kRowScaleUnit = 128;  // `scale` is a 256th of the span's, and the levels are doubled

  struct Tile {
    int8_t scales[Columns / 16][kPanelRows];
    Codes<4> levels[Columns / kGroupColumns];
  };

  template <class Isa>
  KT_INLINE static typename Isa::Floats scale(const Tile& tile, int span, int first_row) {
    return Isa::load_fp8_over_256(&tile.scales[span][first_row]);
  }
};

struct NVFP4 : Nvfp4Format<64> {
  static constexpr const char* kName = "NVFP4";

  struct Block {
    uint8_t scales[4];     // ggml ignores their sign, and reads NaN as zero
    uint8_t levels[4][8];  // byte i of a span holds its column i in the low half and i + 8 in the high one
  };

  static void pack(const Block& block, Tile& tile, int row) {
    for (int span = 0; span < 4; ++span) {
      tile.scales[span][row] = block.scales[span] == 0x7f ? 0 : block.scales[span] & 0x7f;
      uint32_t quads[2];
      std::memcpy(quads, block.levels[span], sizeof quads);
      auto* words = &tile.levels[span / 2].plane.words[span % 2 * 2];
      words[0][row] = (quads[0] & 0x0f0f0f0f) | (quads[1] << 4 & 0xf0f0f0f0);
      words[1][row] = (quads[0] >> 4 & 0x0f0f0f0f) | (quads[1] & 0xf0f0f0f0);
    }
  }
};

// The same in safetensors' order, where a row may end after any span. Its last tile is then padded with zeros.
struct NVFP4_G16 : Nvfp4Format<32> {
  static constexpr const char* kName = "NVFP4_G16";
  static constexpr int kBlockColumns = 16;

  struct Block {
    struct {
      int8_t scale;
      uint8_t levels[8];
    } spans[2];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    OrderedCodes<4> levels;
    for (int span = 0; span < 2; ++span) {
      tile.scales[span][row] = block.spans[span].scale;
      std::memcpy(levels.bytes + 8 * span, block.spans[span].levels, 8);
    }
    levels.pack(tile.levels[0], row);
  }
};

}  // namespace kt
