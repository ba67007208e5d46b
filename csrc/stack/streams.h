// Hyper-connections: a residual of several streams, which each block reads as one and writes to in its own proportions.
#pragma once

#include "stack/batch.h"

namespace kt {

constexpr int64_t kMaxResidualStreams = 8;

// As in runtime/program.py.
struct HyperConnection {
  std::span<const float> fn, base, scale;
  float norm_epsilon, epsilon;
  int64_t sinkhorn_iterations;

  // `mixes` is [rows][n + n * n], or null if `fn` has only the input's weights.
  void run(const Cpu& cpu, Heads streams, int64_t rows, float* mixes, Heads out) const;

 private:
  void balance(float* mix, int64_t count) const;
};

// Both take the first row of `streams`. The mix may be null.
void sum_streams(const Target& target, Heads streams, const float* weights, float* out);
void add_to_streams(const Target& target, Heads streams, const float* update, const float* weights, const float* mix);

}  // namespace kt
