// Float weights, which multiply fp32 activations. A tile holds them column by column.
#pragma once

#include <limits>

#include "formats/tile.h"

namespace kt {

// A tile is one group, and the last tile of a row is padded with zeros.
template <class Value>
struct FloatFormat {
  static constexpr bool kInteger = false;
  static constexpr bool kScaled = false;
  static constexpr int kBlockColumns = 1;
  static constexpr int kTileColumns = kGroupColumns;

  struct Block {
    Value values[kGroupColumns];
  };

  struct Tile {
    Value values[kGroupColumns][kPanelRows];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    for (int column = 0; column < kGroupColumns; ++column) tile.values[column][row] = block.values[column];
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats values(const Tile& tile, int column, int first_row) {
    return Isa::load_floats(&tile.values[column][first_row]);
  }
};

struct F32 : FloatFormat<float> {
  static constexpr const char* kName = "F32";
};

struct F16 : FloatFormat<Half> {
  static constexpr const char* kName = "F16";
};

struct BF16 : FloatFormat<Bfloat> {
  static constexpr const char* kName = "BF16";
};

// E4M3 floats under an fp32 scale. weights/quantized/ repeats a checkpoint's block or channel scales to fit.
template <int Columns>
struct Fp8Format {
  static constexpr bool kInteger = false;
  static constexpr bool kScaled = true;
  static constexpr int kBlockColumns = Columns;
  static constexpr int kTileColumns = Columns;

  struct Block {
    float scale;
    int8_t values[Columns];
  };

  struct Tile {
    float scale[kPanelRows];
    int8_t values[Columns][kPanelRows];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    int nans = 0;  // the kernel would read one as 480, so it spoils the scale instead
    for (const int8_t value : block.values) nans += (value & 0x7f) == 0x7f;
    tile.scale[row] = nans ? std::numeric_limits<float>::quiet_NaN() : block.scale;
    for (int column = 0; column < Columns; ++column) tile.values[column][row] = block.values[column];
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats values(const Tile& tile, int column, int first_row) {
    return Isa::load_fp8_over_256(&tile.values[column][first_row]);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats scale(const Tile& tile, int first_row) {
    return Isa::load_floats(tile.scale + first_row) * 256.0f;
  }
};

struct FP8_G128 : Fp8Format<128> {
  static constexpr const char* kName = "FP8_G128";
};

struct FP8_G64 : Fp8Format<64> {
  static constexpr const char* kName = "FP8_G64";
};

struct FP8_G32 : Fp8Format<32> {
  static constexpr const char* kName = "FP8_G32";
};

}  // namespace kt
