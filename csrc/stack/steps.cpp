// The steps of a program that take each token by itself.
#include <cmath>
#include <cstring>
#include <numeric>

#include "stack/pass.h"
#include "stack/products.h"

namespace kt {
namespace {

constexpr int64_t kGateColumns = 256;  // at a time

// A norm's weights are for one head's columns, or for those of all heads.
int64_t stride_of_weights(std::span<const float> weights, Slice values) {
  if (std::ssize(weights) == values.width) return 0;
  check_equal("the size of a norm's weights", weights.size(), values.size());
  return values.width;
}

// values = factor * the sigmoid, or SiLU, of (input_scale * values)
void apply_activation(const Target& target, std::span<float> values, float input_scale, float factor, bool is_sigmoid) {
  for_each_piece({0, std::ssize(values)}, kGateColumns, [&](Range columns) {
    const std::span piece = values.subspan(columns.begin, columns.size());
    float logits[kGateColumns];
    std::ranges::transform(piece, logits, [=](float value) { return value * input_scale; });
    std::ranges::fill(piece, factor);
    target.multiply_by_gate(piece.data(), logits, piece.size(), is_sigmoid);
  });
}

}  // namespace

void Program::embed(std::shared_ptr<const Matrix> table, float scale, Slice out) {
  check(table && table->count() == 1, "an embedding is a single matrix");
  check(steps_.empty(), "the embedding is a program's first step");
  check_heads_of_whole(out);
  check_equal("an embedding's width", out.width, table->columns());
  take_ids(table->rows());
  embeds_hidden_ = out.index == 0;
  steps_.push_back([=](Pass& pass) {
    const Scratch<float> once(out.count > 1 ? pass.rows * out.width : 0);
    float* rows = out.count > 1 ? once.data() : pass[out].data;
    table->dequantize(pass.cpu, 0, pass.ids, rows);
    if (scale == 1 && out.count == 1) return;
    pass.for_each_head(out, [&](int64_t row, int64_t head) {
      const float* first = rows + row * out.width;
      std::transform(first, first + out.width, pass[out].at(row, head), [scale](float value) { return value * scale; });
    });
  });
}

void Program::norm(Slice in, std::span<const float> weights, float epsilon, float offset, Slice out) {
  check_slices({in, out});
  check(in.count == out.count && in.width == out.width, "a norm keeps its input's shape");
  steps_.push_back([=, stride = stride_of_weights(weights, in)](Pass& pass) {
    pass.for_each_head(in, [&](int64_t row, int64_t head) {
      const Norm norm{&weights[head * stride], epsilon, offset};
      pass.cpu.target.normalize(pass[in].at(row, head), norm, in.width, pass[out].at(row, head));
    });
  });
}

void Program::layer_norm(Slice values, std::span<const float> weights, std::span<const float> bias, float epsilon) {
  check_slices({values});
  const Norm norm{data_of("the size of a norm's weights", weights, values.width), epsilon, 0};
  steps_.push_back([=, bias = data_of("the size of a bias", bias, values.width)](Pass& pass) {
    pass.for_each_head(values, [&](int64_t row, int64_t head) {
      const std::span own(pass[values].at(row, head), values.width);
      const float mean = std::reduce(own.begin(), own.end()) / own.size();
      for (float& value : own) value -= mean;
      pass.cpu.target.normalize(own.data(), norm, own.size(), own.data());
      pass.cpu.target.add_scaled(bias, 1, own.size(), own.data());
    });
  });
}

void Program::gated_norm(Slice values, Slice gate, std::span<const float> weights, float epsilon, bool is_sigmoid,
                         bool norm_before_gate) {
  check_slices({values, gate});
  check(holds_heads(gate, values.count, values.width), "the gate does not fit");
  const int64_t weights_stride = stride_of_weights(weights, values);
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
    project_dense(pass.cpu, pass[in], pass.rows, weights.data(), bias, pass[out]);
  });
}

void Program::grouped_linear(Slice groups, std::shared_ptr<const Matrix> matrices, Slice out) {
  check_slices({groups});
  check(matrices && matrices->count() == groups.count && matrices->columns() == groups.width,
        "a grouped linear step takes a matrix for each group");
  check_whole(out, groups.count * matrices->rows());
  const Slice results{out.index, 0, matrices->rows(), groups.count, matrices->rows()};
  steps_.push_back([=](Pass& pass) { project(pass.cpu, by_head(*matrices, pass[groups], pass[results]), pass.rows); });
}

void Program::grouped_dense(Slice groups, std::span<const float> weights, Slice out) {
  check_slices({groups});
  check_whole(out, weights.size() / groups.width);
  check(groups.width % kPanelRows == 0 && out.width % groups.count == 0, "the dense weights do not fit their groups");
  const int64_t rank = out.width / groups.count;
  steps_.push_back([=](Pass& pass) {
    for (int64_t group = 0; group < groups.count; ++group) {
      project_dense(pass.cpu, pass[groups].head(group), pass.rows, &weights[group * rank * groups.width], nullptr,
                    pass[Slice{out.index, group * rank, rank, 1, rank}]);
    }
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

void Program::sigmoid(Slice values, float input_scale, float factor) {
  check_slices({values});
  steps_.push_back([=](Pass& pass) {
    pass.for_each_head(values, [&](int64_t row, int64_t head) {
      apply_activation(pass.cpu.target, std::span(pass[values].at(row, head), values.width), input_scale, factor, true);
    });
  });
}

void Program::silu(Slice values, float input_scale) {
  check_slices({values});
  steps_.push_back([=](Pass& pass) {
    pass.for_each_head(values, [&](int64_t row, int64_t head) {
      apply_activation(pass.cpu.target, std::span(pass[values].at(row, head), values.width), input_scale, 1, false);
    });
  });
}

void Program::copy(Slice in, Slice out) {
  check_slices({in, out});
  check(in.width == out.width && (in.count == 1 || in.count == out.count), "a copy keeps its input's shape");
  steps_.push_back([=](Pass& pass) {
    pass.for_each_head(out, [&](int64_t row, int64_t head) {
      std::memmove(pass[out].at(row, head), pass[in].at(row, head % in.count), in.width * sizeof(float));
    });
  });
}

void Program::hyper_connection(Slice streams, HyperConnection connection, std::optional<Slice> mixes, Slice out) {
  check_streams(streams, out);
  const int64_t count = streams.count, num_mixes = mixes ? count + count * count : 0;
  if (mixes) check_whole(*mixes, num_mixes);
  check_equal("the size of a hyper-connection's fn", connection.fn.size(), (count + num_mixes) * streams.size());
  check_equal("the size of a hyper-connection's base", connection.base.size(), count + num_mixes);
  check_equal("the size of a hyper-connection's scale", connection.scale.size(), mixes ? 3 : 1);
  steps_.push_back([=](Pass& pass) {
    connection.run(pass.cpu, pass[streams], pass.rows, mixes ? pass[*mixes].data : nullptr, pass[out]);
  });
}

void Program::mean_of_streams(Slice streams, Slice out) {
  check_streams(streams, out);
  steps_.push_back([=, weights = std::vector<float>(streams.count, 1.0f / streams.count)](Pass& pass) {
    pass.cpu.for_each_row(pass.rows, streams.size(), [&](int64_t row) {
      sum_streams(pass.cpu.target, pass[streams].from_row(row), weights.data(), pass[out].at(row));
    });
  });
}

void Program::update_streams(Slice streams, Slice update, Slice weights, std::optional<Slice> mix) {
  check_streams(streams, update);
  check_slices({weights, mix.value_or(weights)});
  check(weights.count == 1 && weights.width == streams.count &&
            (!mix || (mix->count == 1 && mix->width == streams.count * streams.count)),
        "the weights do not fit the streams");
  steps_.push_back([=](Pass& pass) {
    pass.cpu.for_each_row(pass.rows, streams.size(), [&](int64_t row) {
      add_to_streams(pass.cpu.target, pass[streams].from_row(row), pass[update].at(row), pass[weights].at(row),
                     mix ? pass[*mix].at(row) : nullptr);
    });
  });
}

void Program::ngram_gate(Slice keys, Slice queries, Slice value) {
  check_slices({keys, queries, value});
  check(keys.count == queries.count && keys.width == queries.width && value.count == 1 && value.width == keys.width,
        "the keys, the queries and the value do not fit");
  steps_.push_back([=](Pass& pass) {
    pass.for_each_head(keys, [&](int64_t row, int64_t head) {
      float* key = pass[keys].at(row, head);
      const float score = dot(key, pass[queries].at(row, head), keys.width) / std::sqrt(static_cast<float>(keys.width));
      const float root = score == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(score), 1e-6f)), score);
      std::fill_n(key, keys.width, 0.0f);
      pass.cpu.target.add_scaled(pass[value].at(row), 1 / (1 + std::exp(-root)), keys.width, key);
    });
  });
}

void Program::route(Slice logits, Router router, std::span<const float> bias, std::span<const float> expert_scales,
                    std::span<const int64_t> experts_by_token) {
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
  if (!experts_by_token.empty()) {
    check(experts_by_token.size() % top_k == 0, "the table of experts does not have top_k for each token");
    take_ids(experts_by_token.size() / top_k);
  }
  routed_experts_ = count;
  max_top_k_ = std::max(max_top_k_, top_k);
  steps_.push_back([=](Pass& pass) {
    constexpr int64_t kCostOfAScore = 16;  // in floats copied
    pass.cpu.for_each_row(pass.rows, kCostOfAScore * count, [&](int64_t row) {
      const auto given =
          experts_by_token.empty() ? experts_by_token : experts_by_token.subspan(pass.ids[row] * top_k, top_k);
      for (const int64_t id : given) check_below("a token's expert", id, count);
      router.route(pass[logits].at(row), count, given.empty() ? nullptr : given.data(), pass.topk_ids + row * top_k,
                   pass.topk_weights + row * top_k);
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
    for (int64_t row = 0; row < pass.rows && !pass.ids.empty(); ++row)
      pass.ids[row] = pass.ids[kept[row] - pass.first_row];
    for (const Slice& whole : registers) {
      const Heads values = pass[whole];
      for (int64_t row = 0; row < pass.rows; ++row) {
        const int64_t source = kept[row] - pass.first_row;
        if (source != row) std::copy_n(values.at(source), values.width, values.at(row));
      }
    }
  });
}

}  // namespace kt
