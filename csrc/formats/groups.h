// The integer weights of safetensors checkpoints: compressed-tensors, GPTQ, AutoRound and AWQ.
//
// Those keep codes, scales and zero points in separate tensors. weights/quantized/ joins them into these blocks.
#pragma once

#include "formats/small_blocks.h"

namespace kt {

// 32 unsigned codes in the order of their columns, the first in the low bits.
template <int Bits>
struct OrderedCodes {
  uint8_t bytes[4 * Bits];

  void pack(Codes<Bits>& target, int row) const {
    constexpr int kPerByte = 8 / Bits;
    uint8_t codes[32];
    for (int i = 0; i < 4 * Bits; ++i) {
      for (int j = 0; j < kPerByte; ++j) codes[kPerByte * i + j] = bytes[i] >> j * Bits & ((1 << Bits) - 1);
    }
    target.store(row, codes);
  }
};

// weight = scale * (code - zero point). Full bytes are centered, or the sum and its offset would nearly cancel.
template <int Bits, int Columns, class Scale = float>
struct IntegerGroups
    : IntegerFormat<Columns, Coding{.highest = (1 << Bits) - 1, .zero = Bits == 8 ? 128 : 0, .has_offset = true}> {
  struct [[gnu::packed]] Block {
    Scale scale;
    uint8_t zero_point;
    OrderedCodes<Bits> codes[Columns / kGroupColumns];
  };

  struct Tile {
    Scale scale[kPanelRows];
    uint8_t zero_point[kPanelRows];
    Codes<Bits> codes[Columns / kGroupColumns];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.scale[row] = block.scale;
    tile.zero_point[row] = block.zero_point;
    for (int group = 0; group < Columns / kGroupColumns; ++group) block.codes[group].pack(tile.codes[group], row);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats scale(const Tile& tile, int /*span*/, int first_row) {
    return Isa::load_floats(tile.scale + first_row);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Words zero_point(const Tile& tile, int first_row) {
    return Isa::load_words(tile.zero_point + first_row);
  }
};

struct INT4_G128 : IntegerGroups<4, 128> {
  static constexpr const char* kName = "INT4_G128";
};

struct INT4_G64 : IntegerGroups<4, 64> {
  static constexpr const char* kName = "INT4_G64";
};

struct INT4_G32 : IntegerGroups<4, 32> {
  static constexpr const char* kName = "INT4_G32";
};

// In groups this small, an fp32 scale would add a tenth to the weights.
struct INT4_G32_F16 : IntegerGroups<4, 32, Half> {
  static constexpr const char* kName = "INT4_G32_F16";
};

struct INT4_G32_BF16 : IntegerGroups<4, 32, Bfloat> {
  static constexpr const char* kName = "INT4_G32_BF16";
};

// Kimi-K2's: a bf16 scale, and no zero point.
struct INT4_G32_SYM : SymmetricBlocks<4, OrderedCodes<4>, Bfloat> {
  static constexpr const char* kName = "INT4_G32_SYM";
};

struct INT8_G128 : IntegerGroups<8, 128> {
  static constexpr const char* kName = "INT8_G128";
};

struct INT8_G64 : IntegerGroups<8, 64> {
  static constexpr const char* kName = "INT8_G64";
};

struct INT8_G32 : IntegerGroups<8, 32> {
  static constexpr const char* kName = "INT8_G32";
};

}  // namespace kt
