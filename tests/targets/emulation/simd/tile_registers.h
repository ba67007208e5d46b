// Stands in for csrc/simd/tile_registers.h: AMX's registers in software, after Intel's manual (volume 2: LDTILECFG,
// TILELOADD, TILESTORED, TILEZERO, TDPBSSD, TDPBF16PS). Where the CPU would fault, this aborts.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "intrinsics.h"

namespace kt {

class TileRegisters {
  static constexpr int kTiles = 8, kMaxRows = 16, kMaxRowBytes = 64;

  struct Tile {
    int rows, row_bytes;
    uint8_t data[kMaxRows][kMaxRowBytes];
  };

  static inline thread_local Tile tiles[kTiles];

  static void require(bool condition, const char* fault) {
    if (condition) return;
    std::fprintf(stderr, "AMX fault: %s\n", fault);
    std::abort();
  }

  static Tile& configured(int number) {
    require(number >= 0 && number < kTiles && tiles[number].rows > 0, "the tile is not configured");
    require(tiles[number].row_bytes % 4 == 0, "a row is no multiple of four bytes");
    return tiles[number];
  }

  // Replaces word n of each row of the sums by updated(that word, left's row, right, n).
  template <class Sum>
  static void multiply(int sums_number, int left_number, int right_number, const auto& updated) {
    require(sums_number != left_number && sums_number != right_number && left_number != right_number,
            "a product names a tile twice");
    Tile &sums = configured(sums_number), &left = configured(left_number), &right = configured(right_number);
    require(sums.rows == left.rows && sums.row_bytes == right.row_bytes && left.row_bytes / 4 == right.rows,
            "the tiles' shapes do not match");
    for (int m = 0; m < sums.rows; ++m) {
      for (int n = 0; n < sums.row_bytes / 4; ++n) {
        const Sum sum = updated(emulated::at<Sum>(sums.data[m], n), left.data[m], right, n);
        std::memcpy(sums.data[m] + 4 * n, &sum, sizeof sum);
      }
    }
  }

 public:
  static void configure(const void* configuration) {
    const auto& bytes = *static_cast<const uint8_t (*)[64]>(configuration);
    require(bytes[0] == 1, "the palette is not 1");
    for (int i = 1; i < 16; ++i) require(bytes[i] == 0, "the start row or a reserved byte is set");
    release();
    for (int number = 0; number < 16; ++number) {
      const int row_bytes = emulated::at<uint16_t>(bytes, 8 + number), rows = bytes[48 + number];
      require(rows <= kMaxRows && row_bytes <= kMaxRowBytes && (rows == 0) == (row_bytes == 0), "a shape is invalid");
      require(number < kTiles || rows == 0, "there is no such tile");
      if (number < kTiles) tiles[number] = {rows, row_bytes, {}};
    }
  }

  static void release() { std::memset(tiles, 0, sizeof tiles); }

  template <int Number>
  static void zero() {
    std::memset(configured(Number).data, 0, sizeof(Tile::data));
  }

  template <int Number>
  static void load(const void* rows, int64_t stride) {
    zero<Number>();
    Tile& tile = tiles[Number];
    for (int row = 0; row < tile.rows; ++row) {
      std::memcpy(tile.data[row], static_cast<const char*>(rows) + row * stride, tile.row_bytes);
    }
  }

  template <int Number>
  static void store(void* rows, int64_t stride) {
    const Tile& tile = configured(Number);
    for (int row = 0; row < tile.rows; ++row) {
      std::memcpy(static_cast<char*>(rows) + row * stride, tile.data[row], tile.row_bytes);
    }
  }

  template <int Sums, int Left, int Right>
  static void multiply_bytes() {
    multiply<uint32_t>(Sums, Left, Right, [](uint32_t sum, const auto& left, const Tile& right, int n) {
      for (int k = 0; k < right.rows; ++k) {
        for (int i = 0; i < 4; ++i) sum += int8_t(left[4 * k + i]) * int8_t(right.data[k][4 * n + i]);
      }
      return sum;
    });
  }

  // The even and the odd products are summed apart, and only then join the tile.
  template <int Sums, int Left, int Right>
  static void multiply_bfloats() {
    using namespace emulated;
    multiply<float>(Sums, Left, Right, [](float sum, const auto& left, const Tile& right, int n) {
      float halves[2] = {};
      for (int k = 0; k < right.rows; ++k) {
        for (int i = 0; i < 2; ++i) {
          halves[i] = add_product(halves[i], at<uint16_t>(left, 2 * k + i), at<uint16_t>(right.data[k], 2 * n + i));
        }
      }
      return flushed(flushed(sum) + flushed(halves[0] + halves[1]));
    });
  }
};

}  // namespace kt
