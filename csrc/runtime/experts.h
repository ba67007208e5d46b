// One MoE layer's routed experts.
#pragma once

#include <vector>

#include "runtime/matrix.h"

namespace kt {

// A range of every expert's intermediate dimension: those rows of gate and up, and those columns of down.
// Slices share nothing but the input and the output, so an expert's slice runs on the NUMA node that holds it, as
// the homes of down say. A slice may be empty.
struct ExpertSlice {
  std::shared_ptr<const Matrix> gate, up, down;
};

// Each is empty, or [experts][the projection's rows over all slices].
struct ExpertBiases {
  std::vector<float> gate, up, down;
};

// Where the router sent each token. The id `expert count` means "no expert".
struct Routing {
  const int64_t* experts;  // [tokens][top_k]
  const float* weights;    // [tokens][top_k]
  int64_t tokens, top_k;
};

class Experts {
 public:
  Experts(std::vector<ExpertSlice> slices, ExpertBiases biases, Gating gating);

  int64_t count() const { return count_; }
  int64_t hidden_size() const { return hidden_size_; }

  // out[token] = the weighted sum of the token's experts, each down(gating(gate(x), up(x))).
  void forward(const Cpu& cpu, const float* hidden, const Routing& routing, float* out) const;

 private:
  class Pass;

  // Some experts of one slice.
  struct Part {
    size_t slice;
    Range experts;
  };

  void share_out();
  void run_on_nodes(const Cpu& cpu, const float* hidden, const Routing& routing, float* out) const;

  std::vector<ExpertSlice> slices_;  // the empty ones are left out
  std::vector<int64_t> slice_starts_;
  std::vector<std::vector<Part>> shares_;  // one for each node, or one for all threads
  ExpertBiases biases_;
  Gating gating_;
  int64_t count_, hidden_size_, intermediate_size_ = 0;
};

}  // namespace kt
