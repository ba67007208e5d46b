// GGUF's IQ1, IQ2 and IQ3 types, where an index into a codebook gives the magnitudes of four or eight weights.
//
// They are decoded an octet (eight columns) at a time, into a word of eight nibbles: the first quad in the low halves
// of the bytes, and the second in the high halves. A nibble is a magnitude's rank with a sign bit above it, and
// chooses one of 16 levels.
#pragma once

#include "formats/levels.h"

namespace kt {

constexpr uint32_t kSignBits = 0x88888888;

// Where a column's rank lies in a codebook's entry of four or eight columns.
constexpr int entry_bit(int column, int columns) {
  return column % 2 * 8 + (columns == 4 ? column / 2 * 4 : column / 4 * 4 + column % 4 / 2 * 2);
}

// A group's signs. Bit `octet` of each nibble belongs to that octet.
struct Signs {
  uint32_t words[kPanelRows];

  // octet_signs(octet) has column i in bit i.
  static uint32_t interleave(const auto& octet_signs) {
    uint32_t word = 0;
    for (int octet = 0; octet < 4; ++octet) {
      const uint32_t bits = octet_signs(octet);
      word |= (spread_bits(bits & 15) | spread_bits(bits >> 4) << 4) << octet;
    }
    return word;
  }

  void store(int row, const uint8_t* bytes) {
    words[row] = interleave([&](int octet) { return bytes[octet]; });
  }

  template <class Isa>
  KT_INLINE typename Isa::Words load(int octet, int first_row) const {
    return Isa::load_words(words + first_row) << (3 - octet) & kSignBits;
  }
};

// The same where every octet has an even number of minus signs. That leaves four spare bits, stored as the parities.
struct EvenSigns {
  uint32_t words[kPanelRows];

  // The octets' parities, in the top nibble. That is also where their eighth signs lie.
  template <class Word>
  KT_INLINE static Word parities(Word word) {
    word ^= word << 16;
    word ^= word << 8;
    return (word ^ word << 4) & 0xf0000000;
  }

  void store(int row, const auto& seven_signs, uint32_t spare) {
    const uint32_t word = Signs::interleave(seven_signs);
    words[row] = word | (parities(word) ^ spare << 28);
  }

  // From a source word of four times seven signs, and four more bits.
  void store(int row, const uint8_t* bytes) {
    uint32_t source;
    std::memcpy(&source, bytes, sizeof source);
    store(row, [&](int octet) { return source >> 7 * octet & 127; }, source >> 28);
  }

  template <class Isa>
  KT_INLINE typename Isa::Words load(int octet, int first_row) const {
    const auto word = Isa::load_words(words + first_row);
    return (word ^ parities(word)) << (3 - octet) & kSignBits;
  }

  template <class Isa>
  KT_INLINE typename Isa::Words spare(int first_row) const {
    return parities(Isa::load_words(words + first_row)) >> 28;
  }
};

// `Self` adds `kLevels` and `kUnit`, and may replace `index`, `signs` and `factor`.
// A span's scale is  block scale * (2 * factor + 1) * kUnit.
template <class Self, int Entries, int EntryColumns, int Reach, int SpanColumns>
struct CodebookFormat : IntegerFormat<256, Coding{.highest = 2 * Reach, .zero = Reach, .span_columns = SpanColumns}> {
  static constexpr int kEntryColumns = EntryColumns;
  alignas(64) static inline uint16_t codebook[Entries];  // gguf-py's, installed at import as `entry_bit` says

  template <class Isa>
  KT_INLINE static typename Isa::Words codes(const auto& tile, int group, int quad, int first_row) {
    const auto nibbles =
        ranks<Isa>(tile, 4 * group + quad / 2, first_row) | Self::template signs<Isa>(tile, group, quad / 2, first_row);
    return Isa::look_up(Self::kLevels.codes, nibbles >> quad % 2 * 4 & 0x0f0f0f0f);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Floats scale(const auto& tile, int span, int first_row) {
    const auto factor = Self::template factor<Isa>(tile, span, first_row);
    return Isa::load_floats(tile.scale + first_row) * Self::kUnit * Isa::to_floats(2 * factor + 1);
  }

  // Entries are looked up two at a time: an octet's two quads, or two octets.
  template <class Isa>
  KT_INLINE static typename Isa::Words ranks(const auto& tile, int octet, int first_row) {
    const int first = EntryColumns == 4 ? 2 * octet : octet & ~1;
    const auto indices =
        Self::template index<Isa>(tile, first, first_row) | Self::template index<Isa>(tile, first + 1, first_row) << 16;
    const auto pair = Isa::look_up(codebook, indices);
    if constexpr (EntryColumns == 4) {
      const auto moved = (pair ^ pair >> 12) & 0xf0f0;
      return pair ^ moved ^ moved << 12;
    }
    return octet % 2 ? (pair >> 16 & 0x3333) | (pair >> 2 & 0x33330000) : (pair & 0x3333) | (pair << 14 & 0x33330000);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Words index(const auto& tile, int place, int first_row) {
    return tile.indices.template load<Isa>(place, first_row) & (Entries - 1);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Words signs(const auto& tile, int group, int octet, int first_row) {
    return tile.signs[group].template load<Isa>(octet, first_row);
  }

  template <class Isa>
  KT_INLINE static typename Isa::Words factor(const auto& tile, int span, int first_row) {
    if constexpr (requires { tile.factors; }) {
      return tile.factors.template load<Isa>(span, first_row);
    } else {
      return tile.signs[span].template spare<Isa>(first_row);
    }
  }
};

template <class Self, int Entries, int SpanColumns>
struct TwoBitCodebook : CodebookFormat<Self, Entries, 8, 43, SpanColumns> {
  static constexpr Levels kLevels{{8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43}, 43};
  static constexpr float kUnit = 1 / 8.0f;
};

struct IQ2_XXS : TwoBitCodebook<IQ2_XXS, 256, 32> {
  static constexpr const char* kName = "IQ2_XXS";

  struct Block {
    Half scale;
    struct {
      uint8_t indices[4];
      uint8_t signs_and_factor[4];
    } groups[8];
  };

  struct Tile {
    Numbers<8, 32> indices;
    EvenSigns signs[8];  // the spare bits are the factor
    Half scale[kPanelRows];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.scale[row] = block.scale;
    tile.indices.store(row, [&](int i) { return block.groups[i / 4].indices[i % 4]; });
    for (int group = 0; group < 8; ++group) tile.signs[group].store(row, block.groups[group].signs_and_factor);
  }
};

struct IQ2_XS : TwoBitCodebook<IQ2_XS, 512, 16> {
  static constexpr const char* kName = "IQ2_XS";

  struct Block {
    Half scale;
    uint16_t octets[8][4];  // an index of nine bits, then seven signs
    uint8_t factors[8];
  };

  struct Tile {
    Numbers<8, 32> indices;
    EvenSigns signs[8];  // the spare bits are the indices' ninth
    Numbers<4, 16> factors;
    Half scale[kPanelRows];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.scale[row] = block.scale;
    tile.indices.store(row, [&](int i) { return block.octets[i / 4][i % 4] & 255; });
    tile.factors.store(row, [&](int span) { return block.factors[span / 2] >> span % 2 * 4 & 15; });
    for (int group = 0; group < 8; ++group) {
      const uint16_t* octets = block.octets[group];
      uint32_t ninth_bits = 0;
      for (int octet = 0; octet < 4; ++octet) ninth_bits |= (octets[octet] >> 8 & 1) << octet;
      tile.signs[group].store(row, [&](int octet) { return octets[octet] >> 9; }, ninth_bits);
    }
  }

  template <class Isa>
  KT_INLINE static typename Isa::Words index(const Tile& tile, int octet, int first_row) {
    const auto ninth_bit = tile.signs[octet / 4].spare<Isa>(first_row) << (8 - octet % 4) & 256;
    return tile.indices.load<Isa>(octet, first_row) | ninth_bit;
  }
};

struct IQ2_S : TwoBitCodebook<IQ2_S, 1024, 16> {
  static constexpr const char* kName = "IQ2_S";

  struct Block {
    Half scale;
    uint8_t low_indices[32];
    uint8_t signs[8][4];
    uint8_t top_indices[8];
    uint8_t factors[8];
  };

  struct Tile {
    Numbers<10, 32> indices;
    Signs signs[8];
    Numbers<4, 16> factors;
    Half scale[kPanelRows];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.scale[row] = block.scale;
    tile.indices.store(row,
                       [&](int i) { return block.low_indices[i] | (block.top_indices[i / 4] >> i % 4 * 2 & 3) << 8; });
    tile.factors.store(row, [&](int span) { return block.factors[span / 2] >> span % 2 * 4 & 15; });
    for (int group = 0; group < 8; ++group) tile.signs[group].store(row, block.signs[group]);
  }
};

struct IQ3_XXS : CodebookFormat<IQ3_XXS, 256, 4, 62, 32> {
  static constexpr const char* kName = "IQ3_XXS";
  static constexpr Levels kLevels{{4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}, 62};
  static constexpr float kUnit = 1 / 4.0f;

  struct Block {
    Half scale;
    uint8_t indices[64];
    uint8_t signs_and_factors[8][4];
  };

  struct Tile {
    Numbers<8, 64> indices;
    EvenSigns signs[8];  // the spare bits are the factor
    Half scale[kPanelRows];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.scale[row] = block.scale;
    tile.indices.store(row, [&](int i) { return block.indices[i]; });
    for (int group = 0; group < 8; ++group) tile.signs[group].store(row, block.signs_and_factors[group]);
  }
};

struct IQ3_S : CodebookFormat<IQ3_S, 512, 4, 15, 32> {
  static constexpr const char* kName = "IQ3_S";
  static constexpr Levels kLevels{{1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}, 15};
  static constexpr float kUnit = 1;

  struct Block {
    Half scale;
    uint8_t low_indices[64];
    uint8_t ninth_bits[8];
    uint8_t signs[8][4];
    uint8_t factors[4];
  };

  struct Tile {
    Numbers<9, 64> indices;
    Signs signs[8];
    Numbers<4, 8> factors;
    Half scale[kPanelRows];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.scale[row] = block.scale;
    tile.indices.store(row, [&](int i) { return block.low_indices[i] | (block.ninth_bits[i / 8] >> i % 8 & 1) << 8; });
    tile.factors.store(row, [&](int span) { return block.factors[span / 2] >> span % 2 * 4 & 15; });
    for (int group = 0; group < 8; ++group) tile.signs[group].store(row, block.signs[group]);
  }
};

// The weights are -1, 0 or 1, shifted by an eighth. The sign bit is the direction of the shift.
template <class Self, int SpanColumns>
struct TernaryCodebook : CodebookFormat<Self, 2048, 8, 9, SpanColumns> {
  static constexpr Levels kLevels{{-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7}, 9};
  static constexpr float kUnit = 1 / 8.0f;
};

struct IQ1_S : TernaryCodebook<IQ1_S, 32> {
  static constexpr const char* kName = "IQ1_S";

  struct Block {
    Half scale;
    uint8_t low_indices[32];
    uint16_t groups[8];  // the top three bits of four indices, a factor of three bits, and the direction
  };

  struct Tile {
    Numbers<11, 32> indices;
    Numbers<4, 8> factors;  // with the direction above each
    Half scale[kPanelRows];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    tile.scale[row] = block.scale;
    tile.indices.store(row, [&](int i) { return block.low_indices[i] | (block.groups[i / 4] >> i % 4 * 3 & 7) << 8; });
    tile.factors.store(row, [&](int group) { return block.groups[group] >> 12; });
  }

  template <class Isa>
  KT_INLINE static typename Isa::Words signs(const Tile& tile, int group, int /*octet*/, int first_row) {
    return -(tile.factors.load<Isa>(group, first_row) >> 3) & kSignBits;
  }

  template <class Isa>
  KT_INLINE static typename Isa::Words factor(const Tile& tile, int span, int first_row) {
    return tile.factors.load<Isa>(span, first_row) & 7;
  }
};

struct IQ1_M : TernaryCodebook<IQ1_M, 16> {
  static constexpr const char* kName = "IQ1_M";

  struct Block {
    uint8_t low_indices[32];
    uint8_t top_indices[16];  // three bits, and the direction
    uint16_t factors[4];      // four factors of three bits, and a nibble of the scale
  };

  struct Tile {
    Numbers<12, 32> indices;  // with the direction above each
    Numbers<3, 16> factors;
    Half scale[kPanelRows];
  };

  static void pack(const Block& block, Tile& tile, int row) {
    uint16_t scale = 0;
    for (int i = 0; i < 4; ++i) scale |= block.factors[i] >> 12 << 4 * i;
    tile.scale[row] = Half{scale};
    tile.indices.store(row,
                       [&](int i) { return block.low_indices[i] | (block.top_indices[i / 2] >> i % 2 * 4 & 15) << 8; });
    tile.factors.store(row, [&](int span) { return block.factors[span / 4] >> span % 4 * 3 & 7; });
  }

  template <class Isa>
  KT_INLINE static typename Isa::Words signs(const Tile& tile, int group, int octet, int first_row) {
    return -(tile.indices.load<Isa>(4 * group + octet, first_row) >> 11) & kSignBits;
  }
};

}  // namespace kt
