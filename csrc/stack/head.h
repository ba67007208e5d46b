// The head: what a model does after its final norm.
#pragma once

#include "runtime/matrix.h"

namespace kt {

struct Head {
  std::shared_ptr<const Matrix> matrix;
  const float* bias;
  float divisor;
  float soft_cap;  // then, logits = soft_cap * tanh(logits / soft_cap); 0 for none

  // From [rows][hidden size] to the first logits, [rows][vocabulary]. Throws std::overflow_error for NaN and +inf.
  void run(const Cpu& cpu, const float* hidden, int64_t rows, int64_t vocabulary, float* logits) const;
};

}  // namespace kt
