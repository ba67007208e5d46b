// The kernels of one instruction set, as a table of functions. This is all that the runtime knows of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "formats/tile.h"

namespace kt {

constexpr int kMaxProductTokens = 64;

// out[token][row] = the row of a run of panels, times the token's encoded input.
struct Product {
  const std::byte* panels;
  int panel_count;
  int64_t tiles;  // in a panel
  const std::byte* const* inputs;
  int tokens;  // 1 to kMaxProductTokens
  float* out;
  int out_stride;
};

// One group of a panel, in fp32.
struct alignas(64) WideGroup {
  float values[kGroupColumns][kPanelRows];
};

struct FormatKernels {
  int input_group_bytes;                                                  // the size of 32 encoded inputs
  void (*encode)(const float* values, int64_t count, std::byte* groups);  // pads the last group with zeros
  void (*multiply)(const Product& product);
  void (*widen)(const std::byte* panel, int64_t group, WideGroup& out);
};

// An expert's gated activation, which covers SiLU, tanh-GELU and their clamped variants:
//   g = min(gate, gate_limit)
//   min(g * sigmoid(alpha * g + cubic * g^3), activated_limit) * (clamp(up, -up_limit, up_limit) + up_offset)
struct Gating {
  float alpha = 1;
  float cubic = 0;
  float gate_limit = std::numeric_limits<float>::infinity();
  float activated_limit = std::numeric_limits<float>::infinity();
  float up_limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;
};

struct Target {
  const char* name;
  const FormatKernels* formats;  // in the order of AllFormats
  // Overwrites `gate` with the result. Works in whole panels, so both arrays must reach a multiple of 16.
  void (*apply_gating)(const Gating& gating, float* gate, const float* up, int count);
  void (*add_scaled_rows)(const WideGroup& weights, const float* factors, WideGroup& sums);
};

}  // namespace kt
