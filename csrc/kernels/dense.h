// Products of plain row-major matrices in fp32, for attention and routers. The right one may be stored as fp16.
#pragma once

#include "kernels/target.h"
#include "simd/vectors.h"

namespace kt {

// Prefetches a run of memory at an even pace, since bursts would stall the core and leave memory idle between them.
// It takes the run's quarters in turn, which a core reads faster than one stream.
class Readahead {
 public:
  Readahead() = default;
  KT_INLINE Readahead(uintptr_t first, uintptr_t bytes, int steps)
      : next_(first), end_(first + bytes), bytes_(bytes), step_((bytes + steps - 1) / steps) {}

  KT_INLINE void advance(int steps) {
    KT_UNROLL
    for (int i = 0; i < steps; ++i) __builtin_prefetch(reinterpret_cast<void*>(next_ + i * step_), 0, 2);
    next_ += (bytes_ + steps * step_ + 3) / 4;
    next_ -= next_ >= end_ ? bytes_ : 0;
  }

 private:
  uintptr_t next_, end_, bytes_, step_;
};

// The same for scattered rows: one of so many equal shares of their first `width` elements.
template <class Isa, class Element>
KT_INLINE void prefetch_next(const KeyRows& keys, int share, int shares, int width) {
  for (int key = keys.next_count * share / shares; key < keys.next_count * (share + 1) / shares; ++key) {
    const char* row = static_cast<const char*>(keys.rows[kTileKeys + key]);
    for (size_t i = 0; i < width * sizeof(Element); i += 64) __builtin_prefetch(row + i, 0, 2);
  }
}

// A result's arithmetic depends only on its own row and column. `Ahead` says whether there is a `readahead`.
template <class Isa, class Element, bool Ahead>
struct Dense {
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes, kRows = 6, kDotRows = kLanes / 4;
  static constexpr int kStepElements = 32, kLineElements = 64 / sizeof(Element);  // read for a step of the readahead

  const float* left;
  int64_t left_stride;
  const Element* right;
  int64_t right_stride;
  float* out;
  int64_t out_stride;
  Readahead* readahead = nullptr;

  // About how many steps of the readahead each of the two products takes.
  KT_INLINE static int steps(int rows, int depth, int columns) {
    return (rows + kRows - 1) / kRows * depth * columns / kStepElements;
  }
  KT_INLINE static int transposed_steps(int rows, int count, int width) {
    return (rows / kDotRows + __builtin_popcount(rows % kDotRows)) * count * width / kLineElements;
  }

  // out[rows][columns] = (or +=) left[rows][depth] * right[depth][columns], for a multiple of 16 columns.
  void multiply(int rows, int depth, int columns, bool add) const {
    if (rows <= 2) return multiply_columns<2, 4>(rows, depth, columns, add);  // fewer sums would wait for each other
    multiply_columns<kRows, Isa::kAccumulators / kRows>(rows, depth, columns, add);
  }

  // out[rows][count] = left[rows][width] * the transpose of right[count][width], for a width that is a multiple of 16.
  template <int Rows = kDotRows>
  void multiply_transposed(int rows, int count, int width, int row = 0) const {
    constexpr int kCount = kLanes / Rows < 8 ? kLanes / Rows : 8;
    for (; row + Rows <= rows; row += Rows) {
      for (int first = 0; first < count; first += kCount) dots<Rows, kCount>(row, first, count - first, width);
    }
    if constexpr (Rows > 1) multiply_transposed<Rows / 2>(rows, count, width, row);
  }

 private:
  template <int Rows, int Vectors>
  void multiply_columns(int rows, int depth, int columns, bool add, int column = 0) const {
    for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes) {
      multiply_rows<Rows, Vectors>(0, rows, column, depth, add);
    }
    if constexpr (Vectors * kLanes > 16) multiply_columns<Rows, Vectors / 2>(rows, depth, columns, add, column);
  }

  template <int Rows, int Vectors>
  [[gnu::noinline]] void multiply_rows(int row, int rows, int column, int depth, bool add) const {
    const Dense self = *this;  // a copy cannot alias `out`
    Readahead ahead = Ahead ? *readahead : Readahead{};
    for (; row + Rows <= rows && (Rows <= 4 || rows - row != 8); row += Rows) {  // 4 and 4 are faster than 6 and 2
      float* target = self.out + row * self.out_stride + column;
      Floats sums[Rows][Vectors];
      KT_UNROLL
      for (int i = 0; i < Rows; ++i) {
        KT_UNROLL
        for (int j = 0; j < Vectors; ++j) {
          sums[i][j] = add ? Isa::load_floats(target + i * self.out_stride + j * kLanes) : Floats{};
        }
      }
      KT_UNROLL_BY(2)
      for (int k = 0; k < depth; ++k) {
        if (Ahead && k % 4 == 0) ahead.advance(4 * Vectors * kLanes / kStepElements);
        Floats values[Vectors];
        KT_UNROLL
        for (int j = 0; j < Vectors; ++j)
          values[j] = Isa::load_floats(self.right + k * self.right_stride + column + j * kLanes);
        KT_UNROLL
        for (int i = 0; i < Rows; ++i) {
          const Floats factor = Isa::splat(self.left[(row + i) * self.left_stride + k]);
          KT_UNROLL
          for (int j = 0; j < Vectors; ++j) sums[i][j] = Isa::multiply_add(factor, values[j], sums[i][j]);
        }
      }
      KT_UNROLL
      for (int i = 0; i < Rows; ++i) {
        KT_UNROLL
        for (int j = 0; j < Vectors; ++j) Isa::store_floats(target + i * self.out_stride + j * kLanes, sums[i][j]);
      }
    }
    if constexpr (Ahead) *readahead = ahead;
    if constexpr (Rows > 1) {
      if (row < rows) multiply_rows<Rows - 1, Vectors>(row, rows, column, depth, add);
    }
  }

  template <int Rows, int Count>
  KT_INLINE void dots(int row, int first, int left_over, int width) const {
    const Element* sources[Count];
    KT_UNROLL
    for (int j = 0; j < Count; ++j) sources[j] = right + (first + (j < left_over ? j : 0)) * right_stride;
    Floats sums[kLanes] = {};
    Readahead ahead = Ahead ? *readahead : Readahead{};
    for (int k = 0; k < width; k += kLanes) {
      if (Ahead && k % (2 * kLineElements) == 0) ahead.advance(2 * Count);
      Floats factors[Rows];
      KT_UNROLL
      for (int i = 0; i < Rows; ++i) factors[i] = Isa::load_floats(left + (row + i) * left_stride + k);
      KT_UNROLL
      for (int j = 0; j < Count; ++j) {
        const Floats values = Isa::load_floats(sources[j] + k);
        KT_UNROLL
        for (int i = 0; i < Rows; ++i) sums[i * Count + j] = Isa::multiply_add(factors[i], values, sums[i * Count + j]);
      }
    }
    if constexpr (Ahead) *readahead = ahead;
    float results[kLanes];
    Isa::store_floats(results, Isa::sum_each(sums));
    for (int i = 0; i < Rows; ++i) {
      float* target = out + (row + i) * out_stride + first;
      if (left_over >= Count) {
        std::memcpy(target, results + i * Count, Count * sizeof(float));
      } else {
        for (int j = 0; j < left_over; ++j) target[j] = results[i * Count + j];
      }
    }
  }
};

template <class Isa>
void multiply_dense(const DenseProduct& product) {
  const auto& [left, left_stride, right, out, out_stride, rows, depth, columns, is_transposed] = product;
  if (is_transposed && rows <= 8) {                           // memory sets the pace
    const uintptr_t bytes = columns * depth * sizeof(float);  // the caller goes on with as many more columns
    Readahead ahead(reinterpret_cast<uintptr_t>(right) + bytes, bytes,
                    Dense<Isa, float, true>::transposed_steps(rows, columns, depth));
    Dense<Isa, float, true>{left, left_stride, right, depth, out, out_stride, &ahead}.multiply_transposed(rows, columns,
                                                                                                          depth);
  } else if (is_transposed) {
    Dense<Isa, float, false>{left, left_stride, right, depth, out, out_stride}.multiply_transposed(rows, columns,
                                                                                                   depth);
  } else {
    Dense<Isa, float, false>{left, left_stride, right, columns, out, out_stride}.multiply(rows, depth, columns, false);
  }
}

}  // namespace kt
