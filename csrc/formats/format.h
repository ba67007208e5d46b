// A weight format as the runtime sees it: sizes, and the way from source blocks to tiles.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace kt {

// Rows of source blocks, as a GGUF or safetensors file holds them.
struct SourceRows {
  const std::byte* data;
  int64_t count;
  int64_t row_bytes;
  int64_t stride;
};

struct Format {
  const char* name;
  int block_columns;  // a matrix's width is a multiple of this
  int tile_columns;
  int tile_bytes;
  int header_bytes;                                              // of a panel, before its tiles
  void (*pack_panel)(const SourceRows& rows, std::byte* panel);  // at most 16 rows, into zeroed memory
  std::span<uint16_t> codebook;                                  // empty for most
  int entry_columns;

  int index() const;  // in AllFormats
  // ranks[entry][column] is the place of that weight among the codebook's distinct values.
  void install_codebook(std::span<const uint8_t> ranks) const;
  int64_t source_bytes(int64_t columns) const;
  int64_t tiles(int64_t columns) const { return (columns + tile_columns - 1) / tile_columns; }
  int64_t panel_bytes(int64_t columns) const { return header_bytes + tiles(columns) * tile_bytes; }
};

std::span<const Format> formats();

// Throws std::invalid_argument for an unknown name.
const Format& find_format(std::string_view name);

}  // namespace kt
