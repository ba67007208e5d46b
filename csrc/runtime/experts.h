// One MoE layer's routed experts, in RAM.
#pragma once

#include <vector>

#include "runtime/experts_backend.h"
#include "runtime/matrix.h"

namespace kt {

// A range of every expert's intermediate dimension: those rows of gate and up, and those columns of down.
// Slices share nothing but the input and the output, so an expert's slice runs on the NUMA node that holds it, as
// the node bounds of down say. A slice may be empty. Ungated experts have no gate in any slice.
struct ExpertSlice {
  std::shared_ptr<const Matrix> gate, up, down;
};

// Each is empty, or [experts][the projection's rows over all slices].
struct ExpertBiases {
  std::vector<float> gate, up, down;
};

class Experts final : public ExpertsBackend {
 public:
  Experts(std::vector<ExpertSlice> slices, ExpertBiases biases, Gating gating);

  int64_t count() const override { return count_; }
  int64_t hidden_size() const override { return hidden_size_; }

  // An expert is down(gating(gate(x), up(x))), or without a gate down(gating(up(x), up(x))).
  // That takes the caller's threads, so `submit` only checks the ids.
  std::unique_ptr<Pending> submit(const Cpu& cpu, const RoutedTokens& input) const override;
  void wait(const Cpu& cpu, const RoutedTokens& input, std::unique_ptr<Pending> pending, float* out) const override;

 private:
  class Pass;

  // Some experts of one slice.
  struct Part {
    size_t slice;
    Range experts;
  };

  void assign_parts_to_nodes();
  void run_on_nodes(const Cpu& cpu, const RoutedTokens& input, float* out) const;

  std::vector<ExpertSlice> slices_;  // the empty ones are left out
  std::vector<int64_t> slice_starts_;
  std::vector<std::vector<Part>> parts_by_node_;  // one for each node, or one for all threads
  ExpertBiases biases_;
  Gating gating_;
  int64_t count_, hidden_size_, intermediate_size_ = 0;
};

}  // namespace kt
