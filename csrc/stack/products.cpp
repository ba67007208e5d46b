#include "stack/products.h"

#include <numeric>

namespace kt {

std::vector<Projection> by_head(const Matrix& matrix, Heads input, Heads out) {
  std::vector<Projection> projections;
  for (int64_t head = 0; head < input.count; ++head) {
    projections.push_back({&matrix, head, input.at(0, head), input.row_stride, out.at(0, head), out.row_stride});
  }
  return projections;
}

void project_dense(const Cpu& cpu, Heads input, int64_t rows, const float* weights, const float* bias, Heads out) {
  constexpr int64_t kTokens = 16, kLongRow = 8192;
  const int64_t band = input.width > kLongRow ? 4 : 16;  // of the weights' rows, which stay in L2 beside the tokens
  const int64_t bands = ceil_div(out.width, band);
  parallel_for(cpu.team(), ceil_div(rows, kTokens) * bands, [&](int64_t task) {
    const int64_t row = task / bands * kTokens, column = task % bands * band;
    const int tokens = std::min(kTokens, rows - row), columns = std::min(band, out.width - column);
    float* results = out.at(row) + column;
    cpu.target.multiply_dense({input.at(row), input.row_stride, weights + column * input.width, results, out.row_stride,
                               tokens, static_cast<int>(input.width), columns, true});
    for (int i = 0; bias && i < tokens; ++i)
      cpu.target.add_scaled(bias + column, 1, columns, results + i * out.row_stride);
  });
}

float dot(const float* left, const float* right, int64_t count) {
  constexpr int64_t kLanes = 32;  // of sums that do not wait for each other, so that the loop is vectorized
  float sums[kLanes] = {};
  const int64_t whole = count / kLanes * kLanes;
  for (int64_t first = 0; first < whole; first += kLanes) {
    for (int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += left[first + lane] * right[first + lane];
  }
  return std::inner_product(left + whole, left + count, right + whole, std::reduce(sums, sums + kLanes));
}

}  // namespace kt
