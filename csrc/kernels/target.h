// The kernels of one instruction set, as a table of functions. This is all that the runtime knows of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "formats/tile.h"

namespace kt {

constexpr int kMaxProductTokens = 96;
constexpr int kFewTokens = 16;  // up to about here, memory sets the pace of a product
constexpr int kMaxStreams = 8;

constexpr int kPrefetchBytes = 4096;  // ahead of reads that memory sets the pace of

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// out[token][row] = the row of a run of panels, times the token's encoded input.
struct Product {
  const std::byte* panels;
  const std::byte* next;  // the weights that this thread will probably read next; they are only prefetched
  int panel_count;
  int64_t tiles;  // in a panel
  const std::byte* const* inputs;
  int tokens;  // 1 to kMaxProductTokens
  float* out;  // with room for the tokens, rounded up to a multiple of 16
  int out_stride;
  int streams;  // 1 to kMaxStreams: for a few tokens, so many runs of panels are read side by side
};

// One group of a panel, in fp32.
struct alignas(64) WideGroup {
  float values[kGroupColumns][kPanelRows];
};

// Formats with the same `encode` read the same inputs.
struct FormatKernels {
  int input_group_bytes;                                                  // the size of 32 encoded inputs
  void (*encode)(const float* values, int64_t count, std::byte* groups);  // pads the last group with zeros
  void (*multiply)(const Product& product);
  void (*widen)(const std::byte* panel, int64_t group, WideGroup& out);
};

// An expert's gated activation, which covers SiLU, tanh-GELU, ReLU and their clamped variants:
//   g = clamp(gate, gate_floor, gate_limit)
//   min(g * sigmoid(alpha * g + cubic * g^3), activated_limit) * (clamp(up, -up_limit, up_limit) + up_offset)
struct Gating {
  float alpha = 1;
  float cubic = 0;
  float gate_limit = std::numeric_limits<float>::infinity();
  float activated_limit = std::numeric_limits<float>::infinity();
  float up_limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;
  float gate_floor = -std::numeric_limits<float>::infinity();
};

constexpr float kLog2E = 1.44269504f;

// out = values / rms(values) * (weights + offset)
struct Norm {
  const float* weights;
  float epsilon, offset;
};

// out[rows][columns] = left[rows][depth] * right, which is [depth][columns], or [columns][depth] if it is transposed.
// The rows of `right` are a multiple of 16 long.
struct DenseProduct {
  const float* left;
  int64_t left_stride;
  const float* right;
  float* out;
  int64_t out_stride;
  int rows, depth, columns;
  bool is_transposed;
};

constexpr int kTileKeys = 64;

// Consecutive tokens' keys and values, in fp16 or fp32. They lie between two neighbouring multiples of kTileKeys.
struct KeyTile {
  const void *keys, *values;
  int64_t stride;  // in elements
  bool is_half;
  int64_t first;
  int count;
  const void* next = nullptr;  // the rows that this thread reads next, which are only prefetched; or null
  int next_count = 0;
};

// Queries in order of position.
struct QueryBlock {
  int key_width;         // a multiple of 16
  const float* queries;  // [rows][key_width], scaled so that a key's weight is 2^score
  const Range* visible;  // the tokens that each row sees
  float* scratch;        // [key_width][kTileKeys]
};

constexpr float kNoPeak = -std::numeric_limits<float>::max();  // of a row that has seen no key

// What a block of queries has gathered from some keys.
struct AttentionState {
  int rows, value_width;  // a multiple of 16
  float* sums;            // [rows][value_width], of the weighted values
  float* totals;          // [rows][16], whose sum is that of the weights
  float* peaks;           // [rows]; the other two are relative to 2^peak
};

// Up to kTileKeys rows of a cache, in fp16 or fp32, wherever they lie.
struct KeyRows {
  const void* const* rows;  // from kTileKeys on, those that this thread reads next, which are only prefetched
  int count, next_count;
  bool is_half;
};

constexpr int kBlockHeads = 64;

// Up to kBlockHeads heads of one token.
struct HeadBlock {
  int key_width, value_column;  // multiples of 16
  const float* queries;         // [key_width][the heads, rounded up to 16], scaled as a QueryBlock's
};

// A query's score for a key is the sum over its heads of weight * ReLU(head . key). Without weights it has one head,
// and the score is the plain product.
struct IndexerQueries {
  int count, heads, width;    // a multiple of 16
  const float* values;        // [count][heads][width]
  const float* head_weights;  // [count][heads], or null
  float* scratch;             // [width][kTileKeys]
  float* scores;              // [count][kTileKeys], all of which the kernel overwrites
  int64_t scores_stride;
};

// Some floats of each of a run of tokens.
struct TokenRows {
  float* data;
  int64_t stride;

  KT_INLINE float* at(int64_t token) const { return data + token * stride; }
};

constexpr int kBandChannels = 256, kMaxKernelSize = 8;

// Up to kBandChannels channels of a causal depthwise convolution, which overwrites the values.
struct ConvBand {
  TokenRows values;
  const float *weights, *bias;  // [channels][kernel_size], and [channels] or null
  float* state;                 // [channels][kernel_size]: the last inputs, the oldest first
  int64_t tokens;
  int channels, kernel_size;
  bool has_silu;
};

constexpr int kDeltaTokens = 32, kDeltaColumns = 32;

// Some columns of one head of the delta rule.
struct DeltaHead {
  TokenRows queries, keys, values, dt, beta, out;
  float* state;  // [key_width][columns]
  int64_t state_stride;
  const float* next_state;  // as much memory, which this thread reads next and which is only prefetched; or null
  const float* dt_bias;     // as many as a token's dt
  float* scratch;           // [key_width][the columns rounded up to kDeltaColumns, + 4 * kDeltaTokens]
  int64_t tokens;
  int key_width, columns;
  float rate;         // exp(A_log)
  float lower_bound;  // of the decay's logarithm, which is then lower_bound * sigmoid(rate * dt); 0 for none
  bool has_dt_for_each_row;
};

// Some rows of one head of Mamba-2's scan.
struct ScanHead {
  TokenRows x, b, c, dt, out;
  float* state;  // [rows][state_size]
  int64_t tokens;
  int rows, state_size;
  float dt_bias, least_dt, most_dt, rate, skip;
};

struct Target {
  const char* name;
  int token_multiple;            // products of so many tokens have no remainder. It divides kMaxProductTokens.
  const FormatKernels* formats;  // in the order of AllFormats
  // Overwrites `gate`, which may be `up`. Works in whole panels, so both arrays must reach a multiple of 16.
  void (*apply_gating)(const Gating& gating, float* gate, const float* up, int count);
  void (*multiply_by_gate)(float* values, const float* logits, int count, bool is_sigmoid);  // or else SiLU
  void (*add_scaled_rows)(const WideGroup& weights, const float* factors, WideGroup& sums);
  void (*add_scaled)(const float* values, float factor, int64_t count, float* sums);
  void (*normalize)(const float* values, const Norm& norm, int count, float* out);
  void (*rotate)(float* first, float* second, const float* cos, const float* sin, int count);
  void (*to_halves)(const float* values, int count, Half* out);  // both in multiples of 16
  void (*from_halves)(const Half* values, int count, float* out);
  void (*multiply_dense)(const DenseProduct& product);
  void (*attend)(const QueryBlock& block, const KeyTile& tile, const AttentionState& state);
  void (*attend_by_heads)(const HeadBlock& block, const KeyRows& keys, const AttentionState& state);
  void (*transpose)(const float* values, int rows, int columns, float* out);
  void (*merge_states)(const AttentionState& state, const AttentionState& other);  // into the first
  void (*score_entries)(const IndexerQueries& queries, const KeyRows& keys);
  void (*convolve)(const ConvBand& band);
  void (*apply_delta_rule)(const DeltaHead& head);
  void (*selective_scan)(const ScanHead& head);
  uint32_t (*sum_words)(const uint32_t* words, int64_t count, int streams);
};

}  // namespace kt
