#include "runtime/experts.h"

#include <numeric>
#include <optional>

#include "formats/tile.h"
#include "runtime/check.h"

namespace kt {
namespace {

constexpr int64_t kPassTokens = 4096;  // bounds the scratch memory of a long prompt

void check_shape(const std::shared_ptr<const Matrix>& matrix, int64_t count, int64_t rows, int64_t columns) {
  check_equal("a projection's number of experts", matrix->count(), count);
  check_equal("a projection's number of rows", matrix->rows(), rows);
  check_equal("a projection's number of columns", matrix->columns(), columns);
}

const Matrix& first_read(const ExpertSlice& slice) { return slice.gate ? *slice.gate : *slice.up; }

void add_bias(float* values, const std::vector<float>& bias, int64_t start, int64_t count) {
  if (bias.empty()) return;
  for (int64_t i = 0; i < count; ++i) values[i] += bias[start + i];
}

}  // namespace

// One NUMA node's work on some consecutive tokens. A slot is one (token, expert) pair; slots are sorted by expert.
class Experts::Pass {
 public:
  Pass(const Experts& layer, std::span<const Part> parts, const Cpu& cpu, const RoutedTokens& input)
      : layer_(layer), parts_(parts), cpu_(cpu), input_(input) {
    group_by_expert();
  }

  void run(float* out) {
    encode_inputs();
    for (size_t part = 0; part < parts_.size(); ++part) {
      const Matrix& down = *slice_of(part).down;
      activations_.emplace_back(cpu_.kernels(down.format()), slots_.size(), down.columns());
    }
    // A dense MLP or a shared expert has no slices. The nodes hold rows of each matrix, and meet between the phases.
    const ExpertSlice& first = layer_.slices_.front();
    for_each_share(cpu_, layer_.count_ == 1 && first.up->is_split_on(cpu_),
                   [&](const Cpu& local, const Share& share) { run_gate_up(local, share); });
    for_each_share(cpu_, layer_.count_ == 1 && first.down->is_split_on(cpu_),
                   [&](const Cpu& local, const Share& share) { run_down(local, first.down->rows_in(share, 0), out); });
  }

 private:
  struct Slot {
    int64_t token;
    float weight;
  };

  // Slots of one expert, few enough for one product.
  struct ExpertBatch {
    int64_t expert;
    Range slots;
  };

  // Some rows of gate and up, for one batch.
  struct Task {
    const ExpertBatch* batch;
    size_t part;
    Range rows;
  };

  struct BatchInputs {
    const std::byte* rows[kMaxProductTokens];
    std::optional<Inputs> own;
  };

  void group_by_expert() {
    const int64_t choices = input_.tokens * input_.top_k;
    std::vector<int64_t> starts(layer_.count_ + 2);
    for (int64_t i = 0; i < choices; ++i) ++starts[input_.topk_ids[i] + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());

    for (int64_t expert = 0; expert < layer_.count_; ++expert) {
      const Range all{starts[expert], starts[expert + 1]};
      if (all.size() == 0) continue;
      const int64_t step =
          Partition(all.size(), ceil_div(all.size(), kMaxProductTokens), cpu_.target.token_multiple).step();
      for_each_piece(all, step, [&](Range slots) { batches_.push_back({expert, slots}); });
    }
    slots_.resize(choices);
    for (int64_t i = 0; i < choices; ++i) {
      slots_[starts[input_.topk_ids[i]]++] = {i / input_.top_k, input_.topk_weights[i]};
    }
  }

  const ExpertSlice& slice_of(size_t part) const { return layer_.slices_[parts_[part].slice]; }

  std::span<const ExpertBatch> batches_of(size_t part) const {
    const auto first_from = [&](int64_t expert) {
      return std::ranges::lower_bound(batches_, expert, {}, &ExpertBatch::expert);
    };
    return {first_from(parts_[part].experts.begin), first_from(parts_[part].experts.end)};
  }

  void encode_inputs() {
    const ExpertSlice& first = layer_.slices_.front();
    const auto encode = [&](std::optional<Inputs>& inputs, const Matrix& matrix) {
      inputs.emplace(cpu_.kernels(matrix.format()), input_.tokens, layer_.hidden_size_).encode_all(cpu_, input_.hidden);
    };
    encode(up_inputs_, *first.up);
    if (first.gate && cpu_.kernels(first.gate->format()).encode != cpu_.kernels(first.up->format()).encode) {
      encode(gate_inputs_, *first.gate);
    }
  }

  void run_gate_up(const Cpu& local, const Share& share) {
    std::vector<Task> tasks;
    int64_t products = 0;
    for (size_t part = 0; part < parts_.size(); ++part) products += batches_of(part).size();
    const int64_t pieces = ceil_div(local.wanted_tasks(input_.tokens), std::max<int64_t>(1, products));
    for (size_t part = 0; part < parts_.size(); ++part) {
      const Range own_rows = slice_of(part).up->rows_in(share, 0);
      const int64_t step = Partition(own_rows.size(), pieces, kGroupColumns).step();
      for (const ExpertBatch& batch : batches_of(part)) {
        for_each_piece(own_rows, step, [&](Range rows) { tasks.push_back({&batch, part, rows}); });
      }
    }
    // The largest first, so that the threads finish together.
    std::ranges::stable_sort(tasks, std::greater{}, [](const Task& task) { return task.batch->slots.size(); });
    parallel_for(local.team(), tasks.size(),
                 [&](int64_t i) { gate_up(tasks[i], tasks[std::min<size_t>(i + local.threads, tasks.size() - 1)]); });
  }

  // An expert with a column order of its own cannot read the inputs that the others share.
  BatchInputs inputs_of(const ExpertBatch& batch, const Matrix& matrix, const Inputs& shared) const {
    BatchInputs inputs;
    if (matrix.is_reordered()) inputs.own.emplace(cpu_.kernels(matrix.format()), batch.slots.size(), matrix.columns());
    for (int64_t i = 0; i < batch.slots.size(); ++i) {
      const int64_t token = slots_[batch.slots.begin + i].token;
      if (inputs.own) inputs.own->encode(i, matrix.order(batch.expert), input_.hidden + token * layer_.hidden_size_);
      inputs.rows[i] = inputs.own ? inputs.own->row(i) : shared.row(token);
    }
    return inputs;
  }

  // Gate, up and the activation, encoded as the input of down.
  void gate_up(const Task& task, const Task& next) {
    const ExpertBatch& batch = *task.batch;
    const size_t count = batch.slots.size();
    const ExpertSlice& matrices = slice_of(task.part);
    const BatchInputs up_inputs = inputs_of(batch, *matrices.up, *up_inputs_);
    const BatchInputs gate_inputs =
        matrices.gate ? inputs_of(batch, *matrices.gate, gate_inputs_ ? *gate_inputs_ : *up_inputs_) : BatchInputs{};

    ProductBlock gate(count), up(count);
    ProductBlock& activated = matrices.gate ? gate : up;
    const int64_t first_bias = batch.expert * layer_.intermediate_size_ + layer_.slice_starts_[parts_[task.part].slice];
    const std::byte* next_task = first_read(slice_of(next.part)).panel(next.batch->expert, next.rows.begin);
    for_each_piece(task.rows, up.rows(), [&](Range rows) {
      if (matrices.gate) {
        matrices.gate->multiply(cpu_, batch.expert, rows, {gate_inputs.rows, count}, gate,
                                matrices.up->panel(batch.expert, rows.begin));
      }
      matrices.up->multiply(cpu_, batch.expert, rows, {up_inputs.rows, count}, up,
                            rows.end < task.rows.end ? first_read(matrices).panel(batch.expert, rows.end) : next_task);
      for (size_t i = 0; i < count; ++i) {
        add_bias(gate.of(i), layer_.biases_.gate, first_bias + rows.begin, rows.size());
        add_bias(up.of(i), layer_.biases_.up, first_bias + rows.begin, rows.size());
        cpu_.target.apply_gating(layer_.gating_, activated.of(i), up.of(i), static_cast<int>(rows.size()));
        activations_[task.part].encode(batch.slots.begin + i, rows, activated.of(i));
      }
    });
  }

  // Each task owns its columns of the output and adds the experts in order of id, so a token's sum is the same
  // whatever its batch and the number of threads.
  void run_down(const Cpu& local, Range own_rows, float* out) const {
    const Partition pieces(own_rows.size(), local.wanted_tasks(input_.tokens), kTaskRows);
    parallel_for(local.team(), pieces.count(), [&](int64_t task) {
      const Range rows{own_rows.begin + pieces[task].begin, own_rows.begin + pieces[task].end};
      run_down(rows, std::min(rows.begin + local.threads * rows.size(), own_rows.end - 1), out);
    });
  }

  // Down and the weighted sum, for some rows of down in every expert. This thread's next task starts at `next_task`.
  void run_down(Range rows, int64_t next_task, float* out) const {
    for (int64_t token = 0; token < input_.tokens; ++token) {
      std::fill_n(out + token * layer_.hidden_size_ + rows.begin, rows.size(), 0.0f);
    }
    for (size_t part = 0; part < parts_.size(); ++part) {
      const std::span<const ExpertBatch> batches = batches_of(part);
      for (size_t i = 0; i < batches.size(); ++i) {
        const bool is_last = i + 1 == batches.size();
        const int64_t next_row = is_last ? next_task : rows.begin;
        run_down(batches[i], part, rows, slice_of(part).down->panel(batches[is_last ? 0 : i + 1].expert, next_row),
                 out);
      }
    }
  }

  void run_down(const ExpertBatch& batch, size_t part, Range all_rows, const std::byte* next, float* out) const {
    const size_t count = batch.slots.size();
    const std::byte* inputs[kMaxProductTokens];
    for (size_t i = 0; i < count; ++i) inputs[i] = activations_[part].row(batch.slots.begin + i);

    ProductBlock down(count);
    for_each_piece(all_rows, down.rows(), [&](Range rows) {
      const Matrix& matrix = *slice_of(part).down;
      matrix.multiply(cpu_, batch.expert, rows, {inputs, count}, down,
                      rows.end < all_rows.end ? matrix.panel(batch.expert, rows.end) : next);
      for (size_t i = 0; i < count; ++i) {
        if (parts_[part].slice == 0) {
          add_bias(down.of(i), layer_.biases_.down, batch.expert * layer_.hidden_size_ + rows.begin, rows.size());
        }
        const Slot slot = slots_[batch.slots.begin + i];
        float* sums = out + slot.token * layer_.hidden_size_ + rows.begin;
        cpu_.target.add_scaled(down.of(i), slot.weight, rows.size(), sums);
      }
    });
  }

  const Experts& layer_;
  const std::span<const Part> parts_;
  const Cpu& cpu_;
  const RoutedTokens input_;
  std::vector<Slot> slots_;
  std::vector<ExpertBatch> batches_;
  std::optional<Inputs> gate_inputs_, up_inputs_;  // a row a token
  std::vector<Inputs> activations_;                // for each part, a row a slot
};

Experts::Experts(std::vector<ExpertSlice> slices, ExpertBiases biases, Gating gating)
    : biases_(std::move(biases)), gating_(gating) {
  check(!slices.empty(), "experts need at least one slice");
  const ExpertSlice& first = slices.front();
  for (const ExpertSlice& slice : slices) {
    check(slice.up && slice.down && !slice.gate == !first.gate, "a projection is missing");
  }
  check(first.gate || biases_.gate.empty(), "experts without a gate cannot have a gate bias");
  count_ = first.up->count();
  hidden_size_ = first.up->columns();

  for (const ExpertSlice& slice : slices) {
    const int64_t width = slice.up->rows();
    if (slice.gate) check_shape(slice.gate, count_, width, hidden_size_);
    check_shape(slice.up, count_, width, hidden_size_);
    check_shape(slice.down, count_, hidden_size_, width);
    check(&first_read(slice).format() == &first_read(first).format() && &slice.up->format() == &first.up->format(),
          "a projection must have one format in all slices");
    check(!slice.down->is_reordered(), "down's column order must be folded into the rows of gate and up");
    check_equal("a slice's number of node bounds", slice.down->node_bounds().size(), first.down->node_bounds().size());
    if (width == 0) continue;
    slices_.push_back(slice);
    slice_starts_.push_back(intermediate_size_);
    intermediate_size_ += width;
  }
  check(count_ > 0 && hidden_size_ > 0 && intermediate_size_ > 0, "experts cannot be empty");

  const auto check_bias = [&](const std::vector<float>& bias, int64_t rows) {
    if (!bias.empty()) check_equal("the size of a bias", bias.size(), count_ * rows);
  };
  check_bias(biases_.gate, intermediate_size_);
  check_bias(biases_.up, intermediate_size_);
  check_bias(biases_.down, hidden_size_);
  assign_parts_to_nodes();
}

void Experts::assign_parts_to_nodes() {
  for (size_t slice = 0; slice < slices_.size(); ++slice) {
    std::vector<int64_t> node_bounds = slices_[slice].down->node_bounds();
    if (node_bounds.empty()) node_bounds = {0, count_};
    parts_by_node_.resize(node_bounds.size() - 1);
    for (size_t node = 0; node < parts_by_node_.size(); ++node) {
      if (node_bounds[node] < node_bounds[node + 1])
        parts_by_node_[node].push_back({slice, {node_bounds[node], node_bounds[node + 1]}});
    }
  }
}

std::unique_ptr<ExpertsBackend::Pending> Experts::submit(const Cpu&, const RoutedTokens& input) const {
  slices_.front().down->memory().check_present();  // a layer's matrices are pinned together
  for (int64_t i = 0; i < input.tokens * input.top_k; ++i) {
    if (input.topk_ids[i] != count_) check_below("expert", input.topk_ids[i], count_);
  }
  return nullptr;
}

void Experts::wait(const Cpu& cpu, const RoutedTokens& input, std::unique_ptr<Pending>, float* out) const {
  for_each_piece({0, input.tokens}, kPassTokens, [&](Range tokens) {
    const int64_t first_choice = tokens.begin * input.top_k, first_value = tokens.begin * hidden_size_;
    const RoutedTokens piece{input.hidden + first_value, input.topk_ids + first_choice,
                             input.topk_weights + first_choice, tokens.size(), input.top_k};
    if (parts_by_node_.size() > 1) return run_on_nodes(cpu, piece, out + first_value);
    Pass(*this, parts_by_node_.front(), cpu, piece).run(out + first_value);
  });
}

// Each node encodes the inputs for itself and keeps its own sums, so the nodes meet only to add those, in order.
void Experts::run_on_nodes(const Cpu& cpu, const RoutedTokens& input, float* out) const {
  check_equal("the number of NUMA nodes", cpu.team().nodes.size(), parts_by_node_.size());
  std::vector<std::optional<Scratch<float>>> sums(parts_by_node_.size());
  for_each_node(cpu.team(), [&](size_t node, const Team& local) {
    const Cpu local_cpu = cpu.on(local);
    Pass(*this, parts_by_node_[node], local_cpu, input).run(sums[node].emplace(input.tokens * hidden_size_).data());
  });
  cpu.for_each_row(input.tokens, hidden_size_, [&](int64_t token) {
    const int64_t start = token * hidden_size_;
    std::copy_n(sums[0]->data() + start, hidden_size_, out + start);
    for (size_t node = 1; node < sums.size(); ++node) {
      cpu.target.add_scaled(sums[node]->data() + start, 1, hidden_size_, out + start);
    }
  });
}

}  // namespace kt
