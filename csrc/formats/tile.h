// The vocabulary of the packed layout, which is the same for every instruction set (docs/kernels.md).
//
// A matrix is a run of panels of 16 rows. A panel is a run of tiles, each holding one source block of all 16 rows.
// If the format has a scale for each row, those come before the panel's tiles.
// Inside a tile, every field is stored row by row, so that a vector's lanes are different output rows.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define KT_INLINE [[gnu::always_inline]] inline
#define KT_PRAGMA(text) _Pragma(#text)
#define KT_UNROLL_BY(count) KT_PRAGMA(GCC unroll count)
#define KT_UNROLL KT_UNROLL_BY(16)

namespace kt {

constexpr int kPanelRows = 16;
constexpr int kGroupColumns = 32;  // the kernels' step; activations have one scale a group
constexpr int kQuadColumns = 4;    // one byte each in a 32-bit lane
constexpr int kGroupQuads = kGroupColumns / kQuadColumns;

// The bits of floats that C++20 lacks.
enum class Half : uint16_t {};
enum class Bfloat : uint16_t {};

// `Width` bits of each code of a group. A row's word holds 8 / Width quads, the first in the low bits of each byte.
template <int Width>
struct Plane {
  static constexpr int kQuadsPerWord = 8 / Width;
  static constexpr uint32_t kMask = ((1u << Width) - 1) * 0x01010101u;

  uint32_t words[Width][kPanelRows];

  // Stores bits [first_bit, first_bit + Width) of the row's 32 codes.
  void store(int row, const uint8_t* codes, int first_bit) {
    for (int word = 0; word < Width; ++word) {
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

// A group's unsigned codes of `Bits` bits, with no padding: one plane, or one for the low bits and one for the rest.
template <unsigned Bits, bool Split = !std::has_single_bit(Bits)>
struct Codes {
  Plane<Bits> plane;

  void store(int row, const uint8_t* codes) { plane.store(row, codes, 0); }

  // One code a byte, one row a lane.
  template <class Isa>
  KT_INLINE typename Isa::Words load(int quad, int first_row) const {
    return plane.template load<Isa, 0>(quad, first_row);
  }
};

template <unsigned Bits>
struct Codes<Bits, true> {
  static constexpr int kLowBits = std::bit_floor(Bits);

  Plane<kLowBits> low;
  Plane<Bits - kLowBits> high;

  void store(int row, const uint8_t* codes) {
    low.store(row, codes, 0);
    high.store(row, codes, kLowBits);
  }

  template <class Isa>
  KT_INLINE typename Isa::Words load(int quad, int first_row) const {
    return low.template load<Isa, 0>(quad, first_row) | high.template load<Isa, kLowBits>(quad, first_row);
  }
};

// `Count` unsigned numbers a row, such as scales or codebook indices, as one stream of bits.
template <int Bits, int Count>
struct Numbers {
  using Word = std::conditional_t<Bits * Count % 32 == 0, uint32_t, uint16_t>;
  static constexpr int kWordBits = 8 * sizeof(Word);

  Word words[Bits * Count / kWordBits][kPanelRows];

  // Stores number(0) to number(Count - 1).
  template <class Source>
  KT_INLINE void store(int row, const Source& number) {
    uint64_t pending = 0;
    KT_UNROLL_BY(64)
    for (int i = 0; i < Count; ++i) {
      const int word = i * Bits / kWordBits, shift = i * Bits % kWordBits;
      pending |= static_cast<uint64_t>(number(i)) << shift;
      if (shift + Bits >= kWordBits) {
        words[word][row] = static_cast<Word>(pending);
        pending >>= kWordBits;
      }
    }
  }

  // One row a lane.
  template <class Isa>
  KT_INLINE typename Isa::Words load(int index, int first_row) const {
    const int word = index * Bits / kWordBits, shift = index * Bits % kWordBits;
    auto bits = Isa::load_words(&words[word][first_row]) >> shift;
    if (kWordBits % Bits != 0 && shift + Bits > kWordBits)
      bits |= Isa::load_words(&words[word + 1][first_row]) << (kWordBits - shift);
    return bits & ((1u << Bits) - 1);
  }
};

// Bit i of a nibble, moved to bit 0 of byte i. The product copies the nibble 7 places apart.
constexpr uint32_t spread_bits(uint32_t nibble) { return nibble * 0x204081 & 0x01010101; }

// Every integer format means  weight = scale * (code - zero) - offset,  with one scale and offset for each span.
// Formats with the same coding share their arithmetic.
struct Coding {
  int highest;  // codes run from 0 to here
  int zero = 0;
  int span_columns = kGroupColumns;
  bool has_offset = false;
};

// A format adds its `kName`, its source `Block`, its `Tile`, `pack`, `scale` and maybe `offset` or `zero_point`.
template <int Columns, Coding TheCoding>
struct IntegerFormat {
  static constexpr bool kInteger = true;
  static constexpr int kBlockColumns = Columns;
  static constexpr int kTileColumns = Columns;
  static constexpr Coding kCoding = TheCoding;

  template <class Isa>
  KT_INLINE static typename Isa::Words codes(const auto& tile, int group, int quad, int first_row) {
    return tile.codes[group].template load<Isa>(quad, first_row);
  }
};

// Such a format's source rows each start with an fp32 scale, and its panels with those of their rows.
template <class Format>
concept HasRowScales = requires { Format::kRowScaleUnit; };

template <class Format>
constexpr int kPanelHeaderBytes = HasRowScales<Format> ? kPanelRows * sizeof(float) : 0;

}  // namespace kt
