#include "stack/program.h"

#include <cmath>

#include "runtime/check.h"
#include "runtime/linear.h"

namespace kt {
namespace {

const float* data_or_null(std::span<const float> values, int64_t size) {
  if (!values.empty()) check_equal("the size of a bias or of scales", values.size(), size);
  return values.empty() ? nullptr : values.data();
}

const float* data_of(const char* what, std::span<const float> values, int64_t size) {
  check_equal(what, values.size(), size);
  return values.data();
}

// Whether it has a column for each of so many heads' columns, with no such head lying in two of its own.
bool holds_heads(Slice slice, int64_t count, int64_t width) {
  return slice.size() == count * width && slice.width % width == 0;
}

void rotate_neighbours(float* values, const float* cos, const float* sin, int64_t pairs, bool to_halves) {
  thread_local std::vector<float> kept;  // so that a head allocates nothing
  kept.assign(values, values + 2 * pairs);
  const float* before = kept.data();
  for (int64_t i = 0; i < pairs; ++i) {
    const float x = before[2 * i], y = before[2 * i + 1];
    values[to_halves ? i : 2 * i] = x * cos[i] - y * sin[i];
    values[to_halves ? i + pairs : 2 * i + 1] = y * cos[i] + x * sin[i];
  }
}

}  // namespace

// One chunk of a batch, on its way through the steps.
struct Program::Pass {
  const Cpu& cpu;
  const ForwardBatch& batch;
  std::span<const Heads> registers;
  std::span<const Sequence> sequences;
  int64_t first_row, rows;
  int64_t* topk_ids;
  float* topk_weights;
  const int64_t* zeros;  // with `ones`, the routing that sends every token to a single expert
  const float* ones;
  const float *cos = nullptr, *sin = nullptr;  // from `first_row` on
  int64_t rope_stride = 0;
  RoutedTokens routed{};
  std::unique_ptr<ExpertsBackend::Pending> pending{};

  Heads operator[](Slice slice) const {
    const Heads& whole = registers[slice.index];
    return {whole.data + slice.first, whole.row_stride, slice.count, slice.stride, slice.width};
  }

  // Calls body(row, head).
  template <class Body>
  void for_each_head(Slice slice, const Body& body) const {
    cpu.for_each_row(rows, slice.size(), [&](int64_t row) {
      for (int64_t head = 0; head < slice.count; ++head) body(row, head);
    });
  }
};

Slice Program::add_register(int64_t width) {
  check(width > 0 && width <= INT32_MAX, "a register's width must be between 1 and 2^31 - 1");
  widths_.push_back(width);
  return whole(widths_.size() - 1);
}

void Program::check_slices(std::initializer_list<Slice> slices) const {
  for (const auto& [index, first, width, count, stride] : slices) {
    check_below("register", index, widths_.size());
    for (const int64_t size : {first, width - 1, count - 1, stride - 1})
      check_below("a slice's size", size, widths_[index]);
    check(width <= stride && first + (count - 1) * stride + width <= widths_[index],
          "a slice lies outside its register");
  }
}

void Program::check_whole(Slice slice, int64_t width) const {
  check_slices({slice});
  check(slice.count == 1 && slice.width == widths_[slice.index], "this step takes a whole register");
  check_equal("a register's width", slice.width, width);
}

size_t Program::add_cache(CacheShape shape) {
  check(!has_dropped_, "attention needs every token");
  cache_shapes_.push_back(shape);
  return cache_shapes_.size() - 1;
}

size_t Program::add_state(int64_t size) {
  check(!has_dropped_, "a recurrent step needs every token");
  state_sizes_.push_back(size);
  return state_sizes_.size() - 1;
}

void Program::embed(std::shared_ptr<const Matrix> table, float scale, Slice out) {
  check(table && table->count() == 1, "an embedding is a single matrix");
  check(steps_.empty(), "the embedding is a program's first step");
  check_whole(out, table->columns());
  vocabulary_ = table->rows();
  embeds_hidden_ = out.index == 0;
  steps_.push_back([=](Pass& pass) {
    table->dequantize(pass.cpu, 0, pass.batch.ids.subspan(pass.first_row, pass.rows), pass[out].data);
    if (scale == 1) return;
    pass.for_each_head(out, [&, scale](int64_t row, int64_t) {
      for (float& value : std::span(pass[out].at(row), out.width)) value *= scale;
    });
  });
}

void Program::norm(Slice in, std::span<const float> weights, float epsilon, float offset, Slice out) {
  check_slices({in, out});
  check(in.count == out.count && in.width == out.width, "a norm keeps its input's shape");
  check_equal("the size of a norm's weights", weights.size(), in.width);
  steps_.push_back([=, norm = Norm{weights.data(), epsilon, offset}](Pass& pass) {
    pass.for_each_head(in, [&](int64_t row, int64_t head) {
      pass.cpu.target.normalize(pass[in].at(row, head), norm, in.width, pass[out].at(row, head));
    });
  });
}

void Program::gated_norm(Slice values, Slice gate, std::span<const float> weights, float epsilon, bool is_sigmoid,
                         bool norm_before_gate) {
  check_slices({values, gate});
  check(holds_heads(gate, values.count, values.width), "the gate does not fit");
  const int64_t weights_stride = std::ssize(weights) == values.width ? 0 : values.width;
  if (weights_stride) check_equal("the size of a norm's weights", weights.size(), values.size());
  steps_.push_back([=](Pass& pass) {
    const Target& target = pass.cpu.target;
    pass.for_each_head(values, [&](int64_t row, int64_t head) {
      float *own = pass[values].at(row, head), *logits = pass[gate].column(row, head * values.width);
      if (!norm_before_gate) target.multiply_by_gate(own, logits, values.width, is_sigmoid);
      target.normalize(own, {&weights[head * weights_stride], epsilon, 0}, values.width, own);
      if (norm_before_gate) target.multiply_by_gate(own, logits, values.width, is_sigmoid);
    });
  });
}

void Program::linear(Slice in, std::vector<Linear> linears) {
  check_slices({in});
  for (const auto& [matrix, bias, out] : linears) {
    check(matrix && matrix->count() == 1, "a linear step takes single matrices");
    check_equal("a linear step's input width", in.width, matrix->columns());
    check_whole(out, matrix->rows());
    data_or_null(bias, out.width);
  }
  steps_.push_back([=](Pass& pass) {
    std::vector<Projection> projections;
    for (const auto& [matrix, bias, out] : linears) {
      projections.push_back({matrix.get(), 0, pass[in].data, pass[in].row_stride, pass[out].data, out.width,
                             data_or_null(bias, out.width)});
    }
    project(pass.cpu, projections, pass.rows);
  });
}

void Program::dense(Slice in, std::span<const float> weights, std::span<const float> bias, Slice out) {
  check_slices({in});
  check_whole(out, weights.size() / in.width);
  check(in.width % kPanelRows == 0, "dense weights must be a multiple of 16 wide");
  steps_.push_back([=, bias = data_or_null(bias, out.width)](Pass& pass) {
    constexpr int64_t kTokens = 16, kColumns = 16;  // both stay in L1 and L2
    const int64_t bands = ceil_div(out.width, kColumns);
    parallel_for(pass.cpu.team(), ceil_div(pass.rows, kTokens) * bands, [&](int64_t task) {
      const int64_t row = task / bands * kTokens, column = task % bands * kColumns;
      const int rows = std::min(kTokens, pass.rows - row), columns = std::min(kColumns, out.width - column);
      float* results = pass[out].at(row) + column;
      pass.cpu.target.multiply_dense({pass[in].at(row), pass[in].row_stride, &weights[column * in.width], results,
                                      out.width, rows, static_cast<int>(in.width), columns, true});
      for (int i = 0; bias && i < rows; ++i)
        pass.cpu.target.add_scaled(bias + column, 1, columns, results + i * out.width);
    });
  });
}

void Program::clamp(Slice values, float limit) {
  check_slices({values});
  check(limit >= 0, "a limit cannot be negative");
  steps_.push_back([=](Pass& pass) {
    pass.for_each_head(values, [&](int64_t row, int64_t head) {
      for (float& value : std::span(pass[values].at(row, head), values.width)) value = std::clamp(value, -limit, limit);
    });
  });
}

void Program::scale(Slice values, std::span<const float> factor) {
  check_slices({values});
  steps_.push_back([=, stored = data_of("the size of a factor", factor, 1)](Pass& pass) {
    pass.for_each_head(values, [&, factor = *stored](int64_t row, int64_t head) {
      for (float& value : std::span(pass[values].at(row, head), values.width)) value *= factor;
    });
  });
}

void Program::multiply(Slice left, Slice right, Slice out) {
  check_slices({left, right, out});
  for (const Slice& factors : {left, right})
    check(factors.count == out.count && factors.width == out.width, "the factors do not fit");
  steps_.push_back([=](Pass& pass) {
    pass.for_each_head(out, [&](int64_t row, int64_t head) {
      const float* first = pass[left].at(row, head);
      std::transform(first, first + out.width, pass[right].at(row, head), pass[out].at(row, head), std::multiplies{});
    });
  });
}

void Program::rotate(Slice values, Pairing pairing, int64_t first_column) {
  check_slices({values});
  check(values.width % 2 == 0 && !has_dropped_, "a rotation takes pairs of columns, and every token");
  check_below("a column of the RoPE tables", first_column, INT32_MAX);
  const int64_t pairs = values.width / 2;
  rope_columns_ = std::max(rope_columns_, first_column + pairs);
  steps_.push_back([=](Pass& pass) {
    pass.for_each_head(values, [&](int64_t row, int64_t head) {
      const int64_t start = row * pass.rope_stride + first_column;
      const float *cos = pass.cos + start, *sin = pass.sin + start;
      float* first = pass[values].at(row, head);
      if (pairing == Pairing::kHalves) return pass.cpu.target.rotate(first, first + pairs, cos, sin, pairs);
      rotate_neighbours(first, cos, sin, pairs, pairing == Pairing::kNeighboursToHalves);
    });
  });
}

void Program::grouped_attention(Slice queries, Slice keys, Slice values, float scale, int64_t window,
                                std::span<const float> sinks, Slice out) {
  check_slices({queries, keys, values, out});
  check(queries.width == keys.width && queries.count % keys.count == 0 && keys.count == values.count &&
            out.count == queries.count && out.width == values.width && window >= 0,
        "the heads of queries, keys, values and results do not fit");
  const GroupedAttention attention{scale, window, data_or_null(sinks, queries.count)};
  const size_t cache = add_cache({keys.count, padded(keys.width) + padded(values.width), window});
  steps_.push_back([=](Pass& pass) {
    attention.run(pass.cpu, pass.sequences, pass.batch.caches[cache], pass[queries], pass[keys], pass[values],
                  pass[out]);
  });
}

void Program::latent_attention(Slice queries, Slice latents, LatentAttention attention, Slice out) {
  check_slices({queries, latents, out});
  const auto &keys = attention.keys, &values = attention.values;
  check(keys && values && keys->count() == queries.count && values->count() == queries.count &&
            out.count == queries.count,
        "latent attention takes two matrices a head");
  const int64_t rank = attention.rank(), rotated_width = latents.width - rank;
  check((attention.keys_are_transposed ? keys->rows() : keys->columns()) == rank && rank > 0 && rotated_width >= 0 &&
            attention.plain_width() > 0 && queries.width == attention.plain_width() + rotated_width &&
            out.width == values->rows(),
        "the widths of queries, latents and results do not fit the matrices");
  const size_t cache = add_cache({1, padded(latents.width), 0});
  steps_.push_back([=](Pass& pass) {
    attention.run(pass.cpu, pass.sequences, pass.batch.caches[cache], pass[queries], pass[latents], pass[out]);
  });
}

void Program::cache_rows(Slice keys, std::optional<Slice> values, int64_t window) {
  check_slices({keys, values.value_or(keys)});
  check(keys.count == values.value_or(keys).count && window >= 0, "the heads of keys and values do not fit");
  const size_t cache = add_cache({keys.count, padded(keys.width) + (values ? padded(values->width) : 0), window});
  steps_.push_back([=](Pass& pass) {
    if (!values) return store_rows(pass.cpu, pass.sequences, pass.batch.caches[cache], {pass[keys]});
    store_rows(pass.cpu, pass.sequences, pass.batch.caches[cache], {pass[keys], pass[*values]});
  });
}

void Program::causal_conv(std::vector<Slice> parts, std::span<const float> weights, std::span<const float> bias,
                          bool has_silu) {
  int64_t channels = 0;
  for (const Slice& part : parts) {
    check_slices({part});
    channels += part.size();
  }
  check(channels > 0 && weights.size() % channels == 0, "a convolution's weights do not fit its channels");
  const int64_t kernel_size = weights.size() / channels;
  check(kernel_size >= 1 && kernel_size <= kMaxKernelSize, "a convolution's kernel size must be between 1 and 8");
  const CausalConv conv{weights.data(), data_or_null(bias, channels), kernel_size, has_silu};
  steps_.push_back([=, state = add_state(weights.size())](Pass& pass) {
    std::vector<Heads> heads;
    for (const Slice& part : parts) heads.push_back(pass[part]);
    conv.run(pass.cpu, pass.sequences, pass.batch.states[state], heads);
  });
}

void Program::delta_rule(Slice queries, Slice keys, Slice values, Slice dt, Slice beta, std::span<const float> a_log,
                         std::span<const float> dt_bias, Slice out) {
  check_slices({queries, keys, values, dt, beta, out});
  const int64_t heads = out.count;
  check(queries.count == keys.count && queries.width == keys.width && heads % keys.count == 0 &&
            holds_heads(values, heads, out.width) && holds_heads(beta, heads, 1) &&
            (holds_heads(dt, heads, 1) || holds_heads(dt, heads, keys.width)),
        "the heads of the delta rule's inputs and results do not fit");
  const DeltaRule rule{
      {data_of("the size of A_log", a_log, heads), data_of("the size of dt_bias", dt_bias, dt.size())}};
  steps_.push_back([=, state = add_state(out.size() * keys.width)](Pass& pass) {
    rule.run(pass.cpu, pass.sequences, pass.batch.states[state],
             {pass[queries], pass[keys], pass[values], pass[dt], pass[beta]}, pass[out]);
  });
}

void Program::selective_scan(Slice x, Slice b, Slice c, Slice dt, std::span<const float> a_log,
                             std::span<const float> dt_bias, std::span<const float> skip,
                             std::pair<float, float> dt_limit, Slice out) {
  check_slices({x, b, c, dt, out});
  const int64_t heads = out.count;
  check(b.count == c.count && b.width == c.width && heads % b.count == 0 && holds_heads(x, heads, out.width) &&
            holds_heads(dt, heads, 1),
        "the heads of the scan's inputs and results do not fit");
  check(dt_limit.first <= dt_limit.second && dt_limit.second >= 0, "the limits of dt leave no positive value");
  const Decay decay{data_of("the size of A_log", a_log, heads), data_of("the size of dt_bias", dt_bias, heads)};
  const SelectiveScan scan{decay, data_of("the size of D", skip, heads), dt_limit.first, dt_limit.second};
  steps_.push_back([=, state = add_state(out.size() * b.width)](Pass& pass) {
    scan.run(pass.cpu, pass.sequences, pass.batch.states[state], {pass[x], pass[b], pass[c], pass[dt]}, pass[out]);
  });
}

void Program::route(Slice logits, Router router, std::span<const float> bias, std::span<const float> expert_scales) {
  const int64_t count = logits.width, top_k = router.top_k;
  check_whole(logits, count);
  check(!submitted_, "submitted experts still need the last routing");
  check(router.top_groups >= 1 && router.top_groups <= router.groups && count % router.groups == 0,
        "the router's groups do not fit its experts");
  const int64_t group_size = count / router.groups;
  check(top_k >= 1 && top_k <= router.top_groups * group_size && router.group_votes >= 1 &&
            router.group_votes <= group_size,
        "the router's groups are too small");
  router.bias = data_or_null(bias, count);
  router.expert_scales = data_or_null(expert_scales, count);
  routed_experts_ = count;
  max_top_k_ = std::max(max_top_k_, top_k);
  steps_.push_back([=](Pass& pass) {
    constexpr int64_t kCostOfAScore = 16;  // in floats copied
    pass.cpu.for_each_row(pass.rows, kCostOfAScore * count, [&](int64_t row) {
      router.route(pass[logits].at(row), count, nullptr, pass.topk_ids + row * top_k, pass.topk_weights + row * top_k);
    });
    pass.routed = {nullptr, pass.topk_ids, pass.topk_weights, pass.rows, top_k};
  });
}

void Program::submit_experts(Slice in, std::shared_ptr<const ExpertsBackend> backend) {
  check(backend != nullptr, "the experts are missing");
  check(routed_experts_ > 0 && !submitted_, "experts are submitted after routing, one backend at a time");
  check_equal("the router's number of experts", routed_experts_, backend->count());
  check_whole(in, backend->hidden_size());
  submitted_ = backend;
  steps_.push_back([=](Pass& pass) {
    pass.routed.hidden = pass[in].data;
    pass.pending = backend->submit(pass.cpu, pass.routed);
  });
}

void Program::wait_experts(Slice out) {
  check(submitted_ != nullptr, "no experts have been submitted");
  check_whole(out, submitted_->hidden_size());
  steps_.push_back([=, backend = std::move(submitted_)](Pass& pass) {
    backend->wait(pass.cpu, pass.routed, std::move(pass.pending), pass[out].data);
  });
}

void Program::mlp(Slice in, std::shared_ptr<const ExpertsBackend> only_expert, Slice out) {
  check(only_expert != nullptr, "the expert is missing");
  check_whole(in, only_expert->hidden_size());
  check_whole(out, only_expert->hidden_size());
  steps_.push_back([=](Pass& pass) {
    only_expert->forward(pass.cpu, {pass[in].data, pass.zeros, pass.ones, pass.rows, 1}, pass[out].data);
  });
}

void Program::activate(Slice gate, Slice up, Gating gating) {
  check_whole(gate, up.width);
  check_whole(up, gate.width);
  check(gate.width % kPanelRows == 0, "the activation takes a multiple of 16 columns");
  steps_.push_back([=](Pass& pass) {
    pass.for_each_head(gate, [&](int64_t row, int64_t) {
      pass.cpu.target.apply_gating(gating, pass[gate].at(row), pass[up].at(row), gate.width);
    });
  });
}

void Program::gate(Slice values, Slice logits) {
  check_slices({values, logits});
  check(logits.count == values.count && (logits.width == values.width || logits.width == 1), "the gate does not fit");
  steps_.push_back([=](Pass& pass) {
    pass.for_each_head(values, [&](int64_t row, int64_t head) {
      float *gated = pass[values].at(row, head), *own = pass[logits].at(row, head);
      if (logits.width > 1) return pass.cpu.target.multiply_by_gate(gated, own, values.width, true);
      const float factor = 1 / (1 + std::exp(-*own));
      for (float& value : std::span(gated, values.width)) value *= factor;
    });
  });
}

void Program::add(Slice values, float factor, Slice sums) {
  check_whole(sums, sums.width);
  check_whole(values, sums.width);
  steps_.push_back([=](Pass& pass) {
    pass.for_each_head(values, [&](int64_t row, int64_t) {
      pass.cpu.target.add_scaled(pass[values].at(row), factor, values.width, pass[sums].at(row));
    });
  });
}

void Program::keep_output_rows(std::vector<Slice> registers) {
  registers.push_back(hidden());
  for (const Slice& whole : registers) {
    check_whole(whole, whole.width);
    check(!has_dropped_ && std::ranges::count(registers, whole.index, &Slice::index) == 1,
          "tokens are dropped once from each register");
  }
  check(!submitted_, "submitted experts need every token");
  routed_experts_ = 0;
  has_dropped_ = true;
  steps_.push_back([=](Pass& pass) {
    const auto outputs = pass.batch.output_rows;
    const auto first = std::ranges::lower_bound(outputs, pass.first_row);
    const std::span kept(first, std::ranges::lower_bound(outputs, pass.first_row + pass.rows));
    pass.rows = kept.size();
    for (const Slice& whole : registers) {
      const Heads values = pass[whole];
      for (int64_t row = 0; row < pass.rows; ++row) {
        const int64_t source = kept[row] - pass.first_row;
        if (source != row) std::copy_n(values.at(source), values.width, values.at(row));
      }
    }
  });
}

void Program::check_inputs(const ForwardBatch& batch, int64_t tokens) const {
  check(batch.hidden || embeds_hidden_, "the hidden states are missing");
  check_equal("the number of token ids", batch.ids.size(), vocabulary_ ? tokens : 0);
  for (const int64_t id : batch.ids) check_below("token id", id, vocabulary_);
  if (!batch.positions.empty()) check_equal("the number of positions", batch.positions.size(), tokens);
  if (batch.cos) return;
  int64_t columns = 0;
  for (const Rope& rope : ropes_) columns += rope.inverse_frequencies.size();
  check_equal("the number of RoPE frequencies", columns, rope_columns_);
}

void Program::check_caches(const ForwardBatch& batch) const {
  check_equal("the number of caches", batch.caches.size(), cache_shapes_.size());
  for (size_t i = 0; i < cache_shapes_.size(); ++i) {
    const KVCache& cache = batch.caches[i];
    const auto [heads, width, window] = cache_shapes_[i];
    check_equal("a cache's number of heads", cache.heads, heads);
    check_equal("a cache's width", cache.width, width);
    check(cache.block_size > 0, "a cache's blocks are empty");
    for (const Sequence& sequence : batch.sequences) {
      const int64_t oldest = window ? std::max<int64_t>(0, sequence.cached - window + 1) : 0;
      check(cache.origin >= 0 && cache.origin <= oldest, "a cache lacks tokens that would be attended to");
      check_below("a cache's group", cache.group, sequence.block_tables.size());
      const std::vector<int32_t>& table = sequence.block_tables[cache.group];
      const int64_t end = ceil_div(sequence.end() - cache.origin, cache.block_size);
      check(end <= std::ssize(table), "a sequence has too few blocks");
      for (int64_t entry = (oldest - cache.origin) / cache.block_size; entry < end; ++entry)
        check_below("block", table[entry], cache.blocks);
    }
  }
}

void Program::check_states(const ForwardBatch& batch) const {
  check_equal("the number of states", batch.states.size(), state_sizes_.size());
  if (state_sizes_.empty()) return;
  std::vector<int64_t> slots;
  for (const Sequence& sequence : batch.sequences) {
    slots.push_back(sequence.state_slot);
    for (const auto& [token, slot] : *sequence.past_slots) {
      check(token >= sequence.cached && token < sequence.end(), "a past slot is not for one of the new tokens");
      slots.push_back(slot);
    }
  }
  std::ranges::sort(slots);
  check(std::ranges::adjacent_find(slots) == slots.end(), "a state slot is used twice");
  for (size_t i = 0; i < state_sizes_.size(); ++i) {
    check_equal("a state's size", batch.states[i].size, state_sizes_[i]);
    for (const int64_t slot : slots) check_below("state slot", slot, batch.states[i].slots);
  }
}

void Program::make_rope_tables(const Pass& pass, float* cos, float* sin) const {
  constexpr int64_t kCostOfAnAngle = 32;  // in floats copied
  const std::span positions = pass.batch.positions;
  for (const Sequence& sequence : pass.sequences) {
    pass.cpu.for_each_row(sequence.rows.size(), kCostOfAnAngle * rope_columns_, [&](int64_t number) {
      const int64_t row = sequence.rows.begin + number;
      const float position = positions.empty() ? sequence.token(row) : positions[pass.first_row + row];
      for (int64_t start = row * rope_columns_; const Rope& rope : ropes_) {
        rope.tables(position, cos + start, sin + start);
        start += rope.inverse_frequencies.size();
      }
    });
  }
}

void Program::run(const Cpu& cpu, const ForwardBatch& batch, int64_t chunk) const {
  check(has_dropped_, "the program does not say from which step on only the output rows are needed");
  check(!submitted_, "the program does not wait for the experts that it submits");
  check(chunk > 0, "a chunk must hold a token");
  check_caches(batch);
  check_states(batch);
  if (batch.sequences.empty()) return;

  const int64_t tokens = batch.sequences.back().rows.end, rows = ceil_div(tokens, ceil_div(tokens, chunk));
  check_inputs(batch, tokens);
  int64_t floats = 0;
  for (const int64_t width : widths_) floats += padded(rows * width);
  const Scratch<float> memory(floats);
  std::vector<Heads> registers;
  for (float* next = memory.data(); const int64_t width : widths_) {
    registers.push_back({next, width, 1, width, width});
    next += padded(rows * width);
  }

  const Scratch<int64_t> topk_ids(rows * max_top_k_);
  const Scratch<float> topk_weights(rows * max_top_k_);
  const Scratch<float> cos(batch.cos ? 0 : rows * rope_columns_), sin(batch.cos ? 0 : rows * rope_columns_);
  const std::vector<int64_t> zeros(rows, 0);
  const std::vector<float> ones(rows, 1);

  float* out = batch.out;
  for_each_chunk(batch.sequences, rows, [&](int64_t first_row, std::span<const Sequence> pieces) {
    Pass pass{cpu,
              batch,
              registers,
              pieces,
              first_row,
              pieces.back().rows.end,
              topk_ids.data(),
              topk_weights.data(),
              zeros.data(),
              ones.data()};
    if (!batch.cos) make_rope_tables(pass, cos.data(), sin.data());
    pass.rope_stride = batch.cos ? batch.rope_stride : rope_columns_;
    pass.cos = batch.cos ? batch.cos + first_row * batch.rope_stride : cos.data();
    pass.sin = batch.cos ? batch.sin + first_row * batch.rope_stride : sin.data();
    if (batch.hidden) std::copy_n(batch.hidden + first_row * widths_[0], pass.rows * widths_[0], registers[0].data);
    for (const auto& step : steps_) step(pass);
    out = std::copy_n(registers[0].data, pass.rows * widths_[0], out);
  });
}

}  // namespace kt
