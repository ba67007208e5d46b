// Rows of activations times packed matrices.
#pragma once

#include "runtime/matrix.h"

namespace kt {

// out[token] = matrix `index` times input[token], plus the bias.
struct Projection {
  const Matrix* matrix;
  int64_t index;
  const float* input;
  int64_t input_stride;
  float* out;
  int64_t out_stride;
  const float* bias = nullptr;
  int64_t most_rows = INT64_MAX;  // only so many of the first are multiplied
};

// All in one parallel phase. Neighbours with the same input encode it once. Each NUMA node encodes the
// inputs for itself and multiplies the rows that it holds, so the nodes meet only at the end.
void project(const Cpu& cpu, std::span<const Projection> projections, int64_t tokens);

// The same with each matrix's transpose, in fp32 and without biases. Made for a few tokens.
void project_transposed(const Cpu& cpu, std::span<const Projection> projections, int64_t tokens);

}  // namespace kt
