// Unquantized weights. A tile is one group, column by column; the last tile of a row is padded with zeros.
#pragma once

#include "formats/tile.h"

namespace kt {

template <class Value>
struct FloatFormat {
  static constexpr bool kQuantized = false;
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
};

struct F32 : FloatFormat<float> {
  static constexpr const char* kName = "F32";

  template <class Isa>
  KT_INLINE static typename Isa::Floats load(const float* values) {
    return Isa::load_floats(values);
  }
};

struct F16 : FloatFormat<Half> {
  static constexpr const char* kName = "F16";

  template <class Isa>
  KT_INLINE static typename Isa::Floats load(const Half* values) {
    return Isa::load_f16(values);
  }
};

struct BF16 : FloatFormat<uint16_t> {
  static constexpr const char* kName = "BF16";

  template <class Isa>
  KT_INLINE static typename Isa::Floats load(const uint16_t* values) {
    return typename Isa::Floats(Isa::load_uint16(values) << 16);
  }
};

}  // namespace kt
