// A run of decoder layers, or a whole model, as a list of steps over registers, composed in Python and run in one call.
#pragma once

#include <functional>
#include <optional>

#include "runtime/experts_backend.h"
#include "stack/attention.h"
#include "stack/compressor.h"
#include "stack/head.h"
#include "stack/indexer.h"
#include "stack/ngrams.h"
#include "stack/recurrent.h"
#include "stack/router.h"
#include "stack/streams.h"

namespace kt {

// A register holds one row of floats for each token. A slice is `count` runs in each row, `stride` apart.
struct Slice {
  int64_t index;  // of the register
  int64_t first, width, count, stride;

  int64_t size() const { return width * count; }
};

// A `Selection` in a register.
struct Selected {
  Slice entries;
  int64_t tokens_per_entry;
  bool keeps_tail;
};

// As in runtime/forward_batch.py, for the layers of one program.
struct ForwardBatch {
  std::span<const Sequence> sequences;
  std::span<const KVCache> caches;       // one for each use of a cache by a step
  std::span<const States> states;        // one for each recurrent step
  std::span<const int64_t> output_rows;  // ascending
  float* out;                            // [output rows][the output's width]
  const float* hidden = nullptr;         // [tokens][hidden size], unless the program embeds into that register
  std::span<const int64_t> ids{};        // if any step takes them
  // [tokens][rope_stride]. Without them, the program makes its own for `positions`, or else for the tokens' numbers.
  const float *cos = nullptr, *sin = nullptr;
  int64_t rope_stride = 0;
  std::span<const int64_t> positions{};
  float* head_input = nullptr;  // if it is wanted, gets that register's output rows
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

  // The first register is the program's input, and by default its output and a head's input.
  Slice hidden() const { return whole(0); }
  Slice output() const { return whole(output_); }
  Slice head_input() const { return whole(head_input_); }
  void set_output(Slice out, Slice head_input);
  Slice add_register(int64_t width);

  void embed(std::shared_ptr<const Matrix> table, float scale, Slice out);  // the batch's ids, to each head
  void norm(Slice in, std::span<const float> weights, float epsilon, float offset, Slice out);
  void layer_norm(Slice values, std::span<const float> weights, std::span<const float> bias, float epsilon);
  void gated_norm(Slice values, Slice gate, std::span<const float> weights, float epsilon, bool is_sigmoid,
                  bool norm_before_gate);
  void linear(Slice in, std::vector<Linear> linears);
  void dense(Slice in, std::span<const float> weights, std::span<const float> bias, Slice out);
  void grouped_linear(Slice groups, std::shared_ptr<const Matrix> matrices, Slice out);  // one for each head
  void grouped_dense(Slice groups, std::span<const float> weights, Slice out);
  void clamp(Slice values, float limit);
  void scale(Slice values, std::span<const float> factor);  // one number
  void multiply(Slice left, Slice right, Slice out);
  void sigmoid(Slice values, float input_scale, float factor);
  void silu(Slice values, float input_scale);
  void copy(Slice in, Slice out);

  void hyper_connection(Slice streams, HyperConnection connection, std::optional<Slice> mixes, Slice out);
  void mean_of_streams(Slice streams, Slice out);
  void update_streams(Slice streams, Slice update, Slice weights, std::optional<Slice> mix);
  void ngram_embedding(NGrams ngrams, Slice out);
  void ngram_gate(Slice keys, Slice queries, Slice value);

  void rotate(Slice values, Pairing pairing, int64_t first_column, bool is_inverse);  // of the RoPE tables
  void grouped_attention(Slice queries, Slice keys, Slice values, float scale, int64_t window,
                         std::span<const float> sinks, Slice out, std::optional<Selected> selected);
  void latent_attention(Slice queries, Slice latents, LatentAttention attention, Slice out,
                        std::optional<Selected> selected);
  // It has a compressed cache unless `tokens_per_entry` is 0.
  void compressed_attention(Slice queries, Slice keys, float scale, int64_t window, std::span<const float> sinks,
                            int64_t tokens_per_entry, std::optional<Slice> entries, Slice out);
  void compress(Slice values, std::optional<Slice> gates, Compressor compressor);
  void select(Slice queries, std::optional<Slice> head_weights, int64_t tokens_per_entry, Slice out);
  void select_blocks(Slice queries, int64_t block_size, int64_t local_blocks, Slice out);
  void cache_rows(Slice keys, std::optional<Slice> values, int64_t window);  // as attention would, without attending
  void causal_conv(std::vector<Slice> parts, std::span<const float> weights, std::span<const float> bias,
                   bool has_silu);
  void dilated_conv(Slice values, std::span<const float> weights, int64_t dilation);
  void delta_rule(Slice queries, Slice keys, Slice values, Slice dt, Slice beta, std::span<const float> a_log,
                  std::span<const float> dt_bias, Slice out, float lower_bound);
  void selective_scan(Slice x, Slice b, Slice c, Slice dt, std::span<const float> a_log, std::span<const float> dt_bias,
                      std::span<const float> skip, std::pair<float, float> dt_limit, Slice out);

  // These three come in this order. Other steps may run between the last two, if they leave `in` unchanged.
  void route(Slice logits, Router router, std::span<const float> bias, std::span<const float> expert_scales,
             std::span<const int64_t> experts_by_token);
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

  bool takes_ids() const { return vocabulary_ > 0; }
  int64_t rope_columns() const { return rope_columns_; }

  // Throws before anything is written if the batch does not fit. `chunk` bounds the tokens that are in flight.
  void run(const Cpu& cpu, const ForwardBatch& batch, int64_t chunk) const;

 private:
  struct Pass;

  struct CacheShape {
    int64_t heads, width, window, tokens_per_row = 1;
  };

  Slice whole(int64_t index) const { return {index, 0, widths_[index], 1, widths_[index]}; }
  void check_slices(std::initializer_list<Slice> slices) const;
  void check_whole(Slice slice, int64_t width) const;
  void check_heads_of_whole(Slice slice) const;
  void check_streams(Slice streams, Slice one) const;  // and a register as wide as one of them
  void check_selection(const std::optional<Selected>& selected, int64_t key_heads) const;
  void take_ids(int64_t vocabulary);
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
  int64_t vocabulary_ = 0;               // 0 if no step takes ids
  int64_t output_ = 0, head_input_ = 0;  // their registers
  bool embeds_hidden_ = false;
  bool has_dropped_ = false;
  int64_t max_top_k_ = 0;
  int64_t routed_experts_ = 0;                       // how many the last `route` chose from; 0 if there is no routing
  std::shared_ptr<const ExpertsBackend> submitted_;  // until `wait_experts`
};

}  // namespace kt
