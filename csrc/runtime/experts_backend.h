// Whatever computes one MoE layer's routed experts, wherever their weights are.
#pragma once

#include "runtime/cpu.h"

namespace kt {

// Tokens, and the experts that the router chose for them. The id `count()` means "no expert".
struct RoutedTokens {
  const float* hidden;        // [tokens][hidden size]
  const int64_t* topk_ids;    // [tokens][top_k]
  const float* topk_weights;  // [tokens][top_k]
  int64_t tokens, top_k;
};

// Several threads may use one at once, so the state of a call belongs in its `Pending`.
class ExpertsBackend {
 public:
  // If the caller fails before `wait`, the destructor must end whatever still reads the input.
  struct Pending {
    virtual ~Pending() = default;
  };

  virtual ~ExpertsBackend() = default;

  virtual int64_t count() const = 0;
  virtual int64_t hidden_size() const = 0;

  // Starts the work that needs none of the caller's threads. Returns null if there is nothing to remember.
  // The input must stay unchanged until `wait` returns.
  virtual std::unique_ptr<Pending> submit(const Cpu& cpu, const RoutedTokens& input) const = 0;

  // Does the rest: out[token] = the weighted sum of the token's experts.
  virtual void wait(const Cpu& cpu, const RoutedTokens& input, std::unique_ptr<Pending> pending, float* out) const = 0;

  void forward(const Cpu& cpu, const RoutedTokens& input, float* out) const {
    wait(cpu, input, submit(cpu, input), out);
  }
};

}  // namespace kt
