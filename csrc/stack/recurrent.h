// The steps that keep a state of fixed size for each sequence. runtime/program.py has their formulas.
#pragma once

#include "stack/batch.h"

namespace kt {

struct CausalConv {
  const float* weights;  // [channels][kernel_size]
  const float* bias;     // may be null
  int64_t kernel_size;
  bool has_silu;

  // The channels are the columns of the parts, which it overwrites.
  void run(const Cpu& cpu, std::span<const Sequence> sequences, const States& states,
           std::span<const Heads> parts) const;
};

// Likewise with SiLU, and with its taps `dilation` tokens apart.
struct DilatedConv {
  const float* weights;  // [channels][kernel_size]
  int64_t kernel_size, dilation;

  int64_t span() const { return (kernel_size - 1) * dilation; }  // the inputs that the state keeps of each channel
  void run(const Cpu& cpu, std::span<const Sequence> sequences, const States& states, Heads values) const;
};

struct Decay {
  const float *a_log, *dt_bias;
};

struct DeltaRule {
  struct Inputs {
    Heads queries, keys, values, dt, beta;
  };

  Decay decay;
  float lower_bound;  // 0 for none

  void run(const Cpu& cpu, std::span<const Sequence> sequences, const States& states, const Inputs& in,
           Heads out) const;
};

struct SelectiveScan {
  struct Inputs {
    Heads x, b, c, dt;
  };

  Decay decay;
  const float* skip;
  float least_dt, most_dt;

  void run(const Cpu& cpu, std::span<const Sequence> sequences, const States& states, const Inputs& in,
           Heads out) const;
};

}  // namespace kt
