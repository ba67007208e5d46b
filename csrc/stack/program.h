// A run of decoder layers, or a whole model, as a list of steps over registers, composed in Python and run in one call.
#pragma once

#include <functional>
#include <optional>

#include "runtime/experts_backend.h"
#include "stack/attention.h"
#include "stack/ends.h"
#include "stack/recurrent.h"
#include "stack/router.h"

namespace kt {

// A register holds one row of floats for each token. A slice is `count` runs in each row, `stride` apart.
struct Slice {
  int64_t index;  // of the register
  int64_t first, width, count, stride;

  int64_t size() const { return width * count; }
};

// Which columns turn together, and where they are afterwards.
enum class Pairing { kHalves, kNeighbours, kNeighboursToHalves };

// As in runtime/forward_batch.py, for the layers of one program.
struct ForwardBatch {
  std::span<const Sequence> sequences;
  std::span<const KVCache> caches;       // one for each step of attention
  std::span<const States> states;        // one for each recurrent step
  std::span<const int64_t> output_rows;  // ascending
  float* out;                            // [output rows][hidden size]
  const float* hidden = nullptr;         // [tokens][hidden size], unless the program embeds into that register
  std::span<const int64_t> ids{};        // if it embeds
  // [tokens][rope_stride]. Without them, the program makes its own for `positions`, or else for the tokens' numbers.
  const float *cos = nullptr, *sin = nullptr;
  int64_t rope_stride = 0;
  std::span<const int64_t> positions{};
};

// Each method checks its arguments and adds a step. Spans must outlive the program; an empty one means none.
class Program {
 public:
  struct Linear {
    std::shared_ptr<const Matrix> matrix;
    std::span<const float> bias;
    Slice out;
  };

  explicit Program(int64_t hidden_size) { add_register(hidden_size); }

  // The first register is the program's input and output.
  Slice hidden() const { return whole(0); }
  Slice add_register(int64_t width);

  void embed(std::shared_ptr<const Matrix> table, float scale, Slice out);  // the batch's ids
  void norm(Slice in, std::span<const float> weights, float epsilon, float offset, Slice out);
  void gated_norm(Slice values, Slice gate, std::span<const float> weights, float epsilon, bool is_sigmoid,
                  bool norm_before_gate);
  void linear(Slice in, std::vector<Linear> linears);
  void dense(Slice in, std::span<const float> weights, std::span<const float> bias, Slice out);
  void clamp(Slice values, float limit);
  void scale(Slice values, std::span<const float> factor);  // one number
  void multiply(Slice left, Slice right, Slice out);
  void rotate(Slice values, Pairing pairing, int64_t first_column);  // of the RoPE tables
  void grouped_attention(Slice queries, Slice keys, Slice values, float scale, int64_t window,
                         std::span<const float> sinks, Slice out);
  void latent_attention(Slice queries, Slice latents, LatentAttention attention, Slice out);
  void cache_rows(Slice keys, std::optional<Slice> values, int64_t window);  // as attention would, without attending
  void causal_conv(std::vector<Slice> parts, std::span<const float> weights, std::span<const float> bias,
                   bool has_silu);
  void delta_rule(Slice queries, Slice keys, Slice values, Slice dt, Slice beta, std::span<const float> a_log,
                  std::span<const float> dt_bias, Slice out);
  void selective_scan(Slice x, Slice b, Slice c, Slice dt, std::span<const float> a_log, std::span<const float> dt_bias,
                      std::span<const float> skip, std::pair<float, float> dt_limit, Slice out);

  // These three come in this order. Other steps may run between the last two, if they leave `in` unchanged.
  void route(Slice logits, Router router, std::span<const float> bias, std::span<const float> expert_scales);
  void submit_experts(Slice in, std::shared_ptr<const ExpertsBackend> backend);
  void wait_experts(Slice out);

  void mlp(Slice in, std::shared_ptr<const ExpertsBackend> only_expert, Slice out);
  void activate(Slice gate, Slice up, Gating gating);  // into `gate`
  void gate(Slice values, Slice logits);               // values *= sigmoid(logits), which has one column or as many
  void add(Slice values, float factor, Slice sums);
  // Of those registers and of the hidden states. No step that needs every token may follow.
  void keep_output_rows(std::vector<Slice> registers);

  // For the next columns of the tables that the program makes itself.
  void add_rope(Rope rope) { ropes_.push_back(rope); }

  int64_t rope_columns() const { return rope_columns_; }

  // Throws before anything is written if the batch does not fit. `chunk` bounds the tokens that are in flight.
  void run(const Cpu& cpu, const ForwardBatch& batch, int64_t chunk) const;

 private:
  struct Pass;

  struct CacheShape {
    int64_t heads, width, window;
  };

  Slice whole(int64_t index) const { return {index, 0, widths_[index], 1, widths_[index]}; }
  void check_slices(std::initializer_list<Slice> slices) const;
  void check_whole(Slice slice, int64_t width) const;
  size_t add_cache(CacheShape shape);
  size_t add_state(int64_t size);
  void check_inputs(const ForwardBatch& batch, int64_t tokens) const;
  void check_caches(const ForwardBatch& batch) const;
  void check_states(const ForwardBatch& batch) const;
  void make_rope_tables(const Pass& pass, float* cos, float* sin) const;

  std::vector<int64_t> widths_;
  std::vector<CacheShape> cache_shapes_;
  std::vector<int64_t> state_sizes_;
  std::vector<std::function<void(Pass&)>> steps_;
  std::vector<Rope> ropes_;
  int64_t rope_columns_ = 0;
  int64_t vocabulary_ = 0;  // 0 if it does not embed
  bool embeds_hidden_ = false;
  bool has_dropped_ = false;
  int64_t max_top_k_ = 0;
  int64_t routed_experts_ = 0;                       // how many the last `route` chose from; 0 if there is no routing
  std::shared_ptr<const ExpertsBackend> submitted_;  // until `wait_experts`
};

}  // namespace kt
