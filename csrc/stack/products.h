// Products that several steps need.
#pragma once

#include "runtime/linear.h"
#include "stack/batch.h"

namespace kt {

// One projection a head.
std::vector<Projection> by_head(const Matrix& matrix, Heads input, Heads out);

// With plain weights of [out's width][the input's], which is a multiple of 16. The bias may be null.
void project_dense(const Cpu& cpu, Heads input, int64_t rows, const float* weights, const float* bias, Heads out);

float dot(const float* left, const float* right, int64_t count);

}  // namespace kt
