#include "formats/format.h"

#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>
#include <string>

#include "formats/all.h"

namespace kt {
namespace {

static_assert(std::endian::native == std::endian::little, "the files and the packed layout are little-endian");

template <class F>
void pack_panel(const SourceRows& rows, std::byte* panel) {
  using Block = typename F::Block;
  using Tile = typename F::Tile;
  static_assert(sizeof(Tile) == kPanelRows * sizeof(Block), "packing must not grow the weights");

  constexpr int kScaleBytes = kPanelHeaderBytes<F> / kPanelRows;
  if constexpr (HasRowScales<F>) {
    for (int row = 0; row < rows.count; ++row) {
      std::memcpy(panel + row * kScaleBytes, rows.data + row * rows.stride, kScaleBytes);
    }
  }
  auto* tile = reinterpret_cast<Tile*>(panel + kPanelHeaderBytes<F>);
  for (int64_t start = kScaleBytes; start < rows.row_bytes; start += sizeof(Block), ++tile) {
    const size_t left = rows.row_bytes - start;
    for (int row = 0; row < rows.count; ++row) {
      const std::byte* source = rows.data + row * rows.stride + start;
      Block block;  // a copy, because the source may be unaligned or end inside the block
      if (left >= sizeof block) {
        std::memcpy(&block, source, sizeof block);
      } else {
        block = {};
        std::memcpy(&block, source, left);
      }
      F::pack(block, *tile, row);
    }
  }
}

template <class F>
constexpr Format describe() {
  constexpr int kTileBytes = sizeof(typename F::Tile);
  Format format{F::kName, F::kBlockColumns, F::kTileColumns, kTileBytes, kPanelHeaderBytes<F>, pack_panel<F>, {}, 0};
  if constexpr (requires { F::codebook; }) {
    format.codebook = F::codebook;
    format.entry_columns = F::kEntryColumns;
  }
  return format;
}

template <class... F>
constexpr auto describe(FormatList<F...>) {
  return std::array{describe<F>()...};
}

constexpr auto kFormats = describe(AllFormats{});

}  // namespace

int Format::index() const { return static_cast<int>(this - kFormats.data()); }

void Format::install_codebook(std::span<const uint8_t> ranks) const {
  if (ranks.size() != codebook.size() * entry_columns ||
      std::ranges::any_of(ranks, [](int rank) { return rank > 7; })) {
    throw std::invalid_argument("that is not the codebook of " + std::string(name));
  }
  const uint8_t* rank = ranks.data();
  for (uint16_t& entry : codebook) {
    uint16_t bits = 0;
    for (int column = 0; column < entry_columns; ++column) bits |= *rank++ << entry_bit(column, entry_columns);
    entry = bits;
  }
}

int64_t Format::source_bytes(int64_t columns) const {
  return header_bytes / kPanelRows + columns * (tile_bytes / kPanelRows) / tile_columns;
}

std::span<const Format> formats() { return kFormats; }

const Format& find_format(std::string_view name) {
  for (const Format& format : kFormats) {
    if (name == format.name) return format;
  }
  throw std::invalid_argument("no kernel reads weights of type " + std::string(name));
}

}  // namespace kt
