// Products of plain row-major matrices in fp32, for attention and routers. The right one may be stored as fp16.
#pragma once

#include "kernels/target.h"
#include "simd/vectors.h"

namespace kt {

// `Ahead`: each read of the right matrix also prefetches what lies `ahead` elements further on.
template <class Isa, class Element, bool Ahead>
struct Dense {
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes;

  const float* left;
  int64_t left_stride;
  const Element* right;
  int64_t right_stride;
  float* out;
  int64_t out_stride;
  int64_t ahead = 0;

  // out[rows][columns] = (or +=) left[rows][depth] * right[depth][columns], for a multiple of 16 columns.
  template <int Vectors = Isa::kAccumulators / 6>
  void multiply(int rows, int depth, int columns, bool add, int column = 0) const {
    for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes) {
      multiply_rows<6, Vectors>(0, rows, column, depth, add);
    }
    if constexpr (Vectors * kLanes > 16) multiply<Vectors / 2>(rows, depth, columns, add, column);
  }

  // out[rows][count] = left[rows][width] * the transpose of right[count][width], for a width that is a multiple of 16.
  // A result does not depend on `rows` or `count`.
  template <int Rows = kLanes / 4>
  void multiply_transposed(int rows, int count, int width, int row = 0) const {
    constexpr int kCount = kLanes / Rows < 8 ? kLanes / Rows : 8;
    for (; row + Rows <= rows; row += Rows) {
      for (int first = 0; first < count; first += kCount) dots<Rows, kCount>(row, first, count - first, width);
    }
    if constexpr (Rows > 1) multiply_transposed<Rows / 2>(rows, count, width, row);
  }

 private:
  KT_INLINE Floats read(const Element* source) const {
    if constexpr (Ahead) {
      __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(source) + ahead * sizeof(Element)), 0, 2);
    }
    return Isa::load_floats(source);
  }

  template <int Rows, int Vectors>
  [[gnu::noinline]] void multiply_rows(int row, int rows, int column, int depth, bool add) const {
    const Dense self = *this;  // a copy cannot alias `out`
    for (; row + Rows <= rows; row += Rows) {
      float* target = self.out + row * self.out_stride + column;
      Floats sums[Rows][Vectors];
      KT_UNROLL
      for (int i = 0; i < Rows; ++i) {
        KT_UNROLL
        for (int j = 0; j < Vectors; ++j) {
          sums[i][j] = add ? Isa::load_floats(target + i * self.out_stride + j * kLanes) : Floats{};
        }
      }
      for (int k = 0; k < depth; ++k) {
        Floats values[Vectors];
        KT_UNROLL
        for (int j = 0; j < Vectors; ++j)
          values[j] = self.read(self.right + k * self.right_stride + column + j * kLanes);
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
    for (int k = 0; k < width; k += kLanes) {
      Floats factors[Rows];
      KT_UNROLL
      for (int i = 0; i < Rows; ++i) factors[i] = Isa::load_floats(left + (row + i) * left_stride + k);
      KT_UNROLL
      for (int j = 0; j < Count; ++j) {
        const Floats values = read(sources[j] + k);
        KT_UNROLL
        for (int i = 0; i < Rows; ++i) sums[i * Count + j] = Isa::multiply_add(factors[i], values, sums[i * Count + j]);
      }
    }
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
  if (is_transposed && rows == 1) {  // memory sets the pace
    Dense<Isa, float, true>{left, left_stride, right, depth, out, out_stride, 8 * depth}.multiply_transposed(
        rows, columns, depth);
  } else if (is_transposed) {
    Dense<Isa, float, false>{left, left_stride, right, depth, out, out_stride}.multiply_transposed(rows, columns,
                                                                                                   depth);
  } else {
    Dense<Isa, float, false>{left, left_stride, right, columns, out, out_stride}.multiply(rows, depth, columns, false);
  }
}

}  // namespace kt
