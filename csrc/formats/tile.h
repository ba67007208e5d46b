// The vocabulary of the packed layout, which is the same for every instruction set (docs/packed-layout.md).
//
// A matrix is a run of panels of 16 rows. A panel is a run of tiles, each holding one source block of all 16 rows.
// Inside a tile, every field is stored row by row, so that a vector's lanes are different output rows.
#pragma once

#include <cstdint>
#include <cstring>

#define KT_INLINE [[gnu::always_inline]] inline
#define KT_PRAGMA(text) _Pragma(#text)
#define KT_UNROLL_BY(count) KT_PRAGMA(GCC unroll count)
#define KT_UNROLL KT_UNROLL_BY(16)

namespace kt {

constexpr int kPanelRows = 16;
constexpr int kGroupColumns = 32;  // the kernels' step; activations have one scale a group
constexpr int kQuadColumns = 4;    // one byte each in a 32-bit lane
constexpr int kGroupQuads = kGroupColumns / kQuadColumns;

using Half = uint16_t;  // the bits of an IEEE binary16

// `Quads` quads of `Width`-bit fields. A row's word holds 8 / Width quads, the first in the low bits of each byte.
template <int Width, int Quads>
struct Plane {
  static constexpr int kQuadsPerWord = 8 / Width;
  static constexpr uint32_t kMask = ((1u << Width) - 1) * 0x01010101u;

  uint32_t words[Quads / kQuadsPerWord][kPanelRows];

  // Stores bits [first_bit, first_bit + Width) of the row's 4 * Quads codes.
  void store(int row, const uint8_t* codes, int first_bit) {
    for (int word = 0; word < Quads / kQuadsPerWord; ++word) {
      uint32_t packed = 0;
      for (int field = 0; field < kQuadsPerWord; ++field, codes += kQuadColumns) {
        uint32_t quad;
        std::memcpy(&quad, codes, sizeof quad);
        packed |= (quad >> first_bit & kMask) << field * Width;
      }
      words[word][row] = packed;
    }
  }

  template <class Isa, int FirstBit>
  KT_INLINE typename Isa::Words load(int quad, int first_row) const {
    const auto packed = Isa::load_words(&words[quad / kQuadsPerWord][first_row]);
    const int shift = quad % kQuadsPerWord * Width - FirstBit;
    return (shift >= 0 ? packed >> shift : packed << -shift) & kMask << FirstBit;
  }
};

// Unsigned codes of `Bits` bits, with no padding: one plane, or a 4-bit plane and one for the bits above it.
template <int Bits, int Quads = kGroupQuads, bool Split = (8 % Bits != 0)>
struct Codes {
  Plane<Bits, Quads> plane;

  void store(int row, const uint8_t* codes) { plane.store(row, codes, 0); }

  // One code a byte, one row a lane.
  template <class Isa>
  KT_INLINE typename Isa::Words load(int quad, int first_row) const {
    return plane.template load<Isa, 0>(quad, first_row);
  }
};

template <int Bits, int Quads>
struct Codes<Bits, Quads, true> {
  Plane<4, Quads> low;
  Plane<Bits - 4, Quads> high;

  void store(int row, const uint8_t* codes) {
    low.store(row, codes, 0);
    high.store(row, codes, 4);
  }

  template <class Isa>
  KT_INLINE typename Isa::Words load(int quad, int first_row) const {
    return low.template load<Isa, 0>(quad, first_row) | high.template load<Isa, 4>(quad, first_row);
  }
};

// Every integer format means  weight = scale * (code - kZero) - offset,  with one scale and offset for each span of
// kSpanColumns columns. A format adds its source `Block`, its `Tile`, `pack`, `scale` and, if it has one, `offset`.
template <int Columns, int Bits, int Zero, int SpanColumns, bool HasOffset>
struct IntegerFormat {
  static constexpr bool kQuantized = true;
  static constexpr int kBlockColumns = Columns;
  static constexpr int kTileColumns = Columns;
  static constexpr int kBits = Bits;
  static constexpr int kZero = Zero;
  static constexpr int kSpanColumns = SpanColumns;
  static constexpr bool kHasOffset = HasOffset;
};

}  // namespace kt
