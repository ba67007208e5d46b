// The programs of native layers. They read norms, biases and dense weights in place, and keep those arrays alive.
#include "stack/program.h"

#include <numeric>

#include "bindings/arrays.h"

using namespace pybind11::literals;

namespace kt {
namespace {

using Floats = std::optional<Array<float>>;

struct BoundProgram : Program {
  using Program::Program;

  std::span<const float> hold(const Floats& array) {
    if (!array) return {};
    held.push_back(*array);
    return {aligned_data(*array), static_cast<size_t>(array->size())};
  }

  std::vector<Array<float>> held;
};

KVCache cache_of(py::array& array, int64_t group, int64_t origin) {
  const char type = array.dtype().char_();
  check(type == 'e' || type == 'f', "a cache must hold fp16 or fp32");
  check(array.ndim() == 4 && array.flags() & py::array::c_style, "a cache must be contiguous, with four dimensions");
  auto* data = static_cast<std::byte*>(array.mutable_data());
  check(reinterpret_cast<uintptr_t>(data) % alignof(float) == 0, "a cache is not aligned");
  return {data, type == 'e', array.shape(0), array.shape(1), array.shape(2), array.shape(3), group, origin};
}

States states_of(Array<float>& array) {
  check(array.ndim() >= 2 && array.shape(0) > 0, "states must have slots");
  aligned_data(array);
  return {array.mutable_data(), array.shape(0), array.size() / array.shape(0)};
}

// Its new tokens, its cached ones, its padding, its block tables, its state slot and its past slots.
using SequenceArgument =
    std::tuple<int32_t, int32_t, int32_t, std::vector<std::vector<int32_t>>, int32_t, std::map<int64_t, int64_t>>;
// Its array, its group and its origin.
using CacheArgument = std::tuple<py::array, int64_t, int64_t>;

Array<float> run(const BoundProgram& program, const Cpu& cpu, const Array<float>& hidden, const Array<float>& cos,
                 const Array<float>& sin, const std::vector<SequenceArgument>& sequence_arguments,
                 std::vector<CacheArgument> cache_arguments, std::vector<Array<float>> state_arguments,
                 std::optional<std::vector<int64_t>> output_rows, int64_t chunk) {
  std::vector<Sequence> sequences;
  int64_t tokens = 0;
  for (const auto& [count, cached, padding, block_tables, state_slot, past_slots] : sequence_arguments) {
    check(count > 0 && cached >= 0 && padding >= 0, "a sequence's counts do not fit");
    sequences.push_back({{tokens, tokens + count}, cached, padding, block_tables, state_slot, &past_slots});
    tokens += count;
  }
  std::vector<KVCache> caches;
  for (auto& [array, group, origin] : cache_arguments) caches.push_back(cache_of(array, group, origin));
  std::vector<States> states;
  for (Array<float>& array : state_arguments) states.push_back(states_of(array));

  const int64_t width = program.hidden().width;
  for (const Array<float>* array : {&hidden, &cos, &sin}) {
    check_equal("the number of dimensions of an input", array->ndim(), 2);
    check_equal("the number of rows of an input", array->shape(0), tokens);
  }
  check_equal("the hidden states' width", hidden.shape(1), width);
  check(cos.shape(1) == sin.shape(1) && cos.shape(1) >= program.rope_columns(), "the RoPE tables are too narrow");
  if (!output_rows) {
    output_rows.emplace(tokens);
    std::iota(output_rows->begin(), output_rows->end(), 0);
  }
  for (const int64_t row : *output_rows) check_below("output row", row, tokens);
  check(std::ranges::adjacent_find(*output_rows, std::greater_equal{}) == output_rows->end(),
        "the output rows must ascend");

  Array<float> out({static_cast<int64_t>(output_rows->size()), width});
  const ForwardBatch batch{sequences, aligned_data(hidden), aligned_data(cos), aligned_data(sin), cos.shape(1), caches,
                           states,    *output_rows,         out.mutable_data()};
  without_gil([&] { program.run(cpu, batch, chunk); });
  return out;
}

}  // namespace

void bind_program(py::module_& module) {
  module.attr("MAX_KERNEL_SIZE") = kMaxKernelSize;

  py::class_<Slice>(module, "Slice")
      .def(py::init([](int32_t index, int32_t width) { return Slice{index, 0, width, 1, width}; }), "register"_a,
           "width"_a)
      .def_readonly("register", &Slice::index)
      .def_readonly("first", &Slice::first)
      .def_readonly("stride", &Slice::stride)
      .def_readonly("width", &Slice::width)
      .def_readonly("count", &Slice::count)
      .def(
          "heads",
          [](Slice slice, int32_t width) {
            check(slice.count == 1 && width > 0 && slice.width % width == 0, "the slice has no such heads");
            return Slice{slice.index, slice.first, width, slice.width / width, width};
          },
          "width"_a)
      .def(
          "columns",
          [](Slice slice, int32_t first, int32_t width) {
            check(first >= 0 && width > 0 && first <= slice.width - width, "the slice has no such columns");
            return Slice{slice.index, slice.first + first, width, slice.count, slice.stride};
          },
          "first"_a, "width"_a);

  py::enum_<Pairing>(module, "Pairing")
      .value("HALVES", Pairing::kHalves)
      .value("NEIGHBOURS", Pairing::kNeighbours)
      .value("NEIGHBOURS_TO_HALVES", Pairing::kNeighboursToHalves);

  py::class_<Router>(module, "Router")
      .def(py::init([](int32_t top_k, bool is_sigmoid, bool normalizes, float scale, int32_t groups, int32_t top_groups,
                       int32_t group_votes) {
             return Router{top_k, is_sigmoid, normalizes, scale, groups, top_groups, group_votes, nullptr, nullptr};
           }),
           "top_k"_a, "is_sigmoid"_a, "normalizes"_a, "scale"_a, "groups"_a, "top_groups"_a, "group_votes"_a);

  using Self = BoundProgram;
  py::class_<Self>(module, "Program")
      .def(py::init<int64_t>(), "hidden_size"_a)
      .def_property_readonly("hidden", &Self::hidden)
      .def("add_register", &Self::add_register, "width"_a)
      .def(
          "norm",
          [](Self& self, Slice in, const Floats& weights, float epsilon, float offset, Slice out) {
            self.norm(in, self.hold(weights), epsilon, offset, out);
          },
          "source"_a, "weights"_a.noconvert(), "epsilon"_a, "offset"_a, "out"_a)
      .def(
          "gated_norm",
          [](Self& self, Slice values, Slice gate, const Floats& weights, float epsilon, bool is_sigmoid,
             bool norm_before_gate) {
            self.gated_norm(values, gate, self.hold(weights), epsilon, is_sigmoid, norm_before_gate);
          },
          "values"_a, "gate"_a, "weights"_a.noconvert(), "epsilon"_a, "is_sigmoid"_a, "norm_before_gate"_a)
      .def(
          "linear",
          [](Self& self, Slice in, const std::vector<std::tuple<std::shared_ptr<Matrix>, Floats, Slice>>& arguments) {
            std::vector<Program::Linear> linears;
            for (const auto& [matrix, bias, out] : arguments) linears.push_back({matrix, self.hold(bias), out});
            self.linear(in, std::move(linears));
          },
          "source"_a, "linears"_a.noconvert())
      .def(
          "dense",
          [](Self& self, Slice in, const Floats& weights, const Floats& bias, Slice out) {
            self.dense(in, self.hold(weights), self.hold(bias), out);
          },
          "source"_a, "weights"_a.noconvert(), "bias"_a.noconvert(), "out"_a)
      .def("clamp", &Self::clamp, "values"_a, "limit"_a)
      .def(
          "scale", [](Self& self, Slice values, const Floats& factor) { self.scale(values, self.hold(factor)); },
          "values"_a, "factor"_a.noconvert())
      .def("multiply", &Self::multiply, "left"_a, "right"_a, "out"_a)
      .def("rotate", &Self::rotate, "values"_a, "pairing"_a, "first_column"_a)
      .def(
          "grouped_attention",
          [](Self& self, Slice queries, Slice keys, Slice values, float scale, int64_t window, const Floats& sinks,
             Slice out) { self.grouped_attention(queries, keys, values, scale, window, self.hold(sinks), out); },
          "queries"_a, "keys"_a, "values"_a, "scale"_a, "window"_a, "sinks"_a.noconvert(), "out"_a)
      .def(
          "latent_attention",
          [](Self& self, Slice queries, Slice latents, std::shared_ptr<Matrix> keys, std::shared_ptr<Matrix> values,
             bool keys_are_transposed, float scale, bool always_absorbs, Slice out) {
            self.latent_attention(queries, latents, {keys, values, keys_are_transposed, scale, always_absorbs}, out);
          },
          "queries"_a, "latents"_a, "keys"_a, "values"_a, "keys_are_transposed"_a, "scale"_a, "always_absorbs"_a,
          "out"_a)
      .def(
          "causal_conv",
          [](Self& self, std::vector<Slice> parts, const Floats& weights, const Floats& bias, bool has_silu) {
            self.causal_conv(std::move(parts), self.hold(weights), self.hold(bias), has_silu);
          },
          "parts"_a, "weights"_a.noconvert(), "bias"_a.noconvert(), "has_silu"_a)
      .def(
          "delta_rule",
          [](Self& self, Slice queries, Slice keys, Slice values, Slice dt, Slice beta, const Floats& a_log,
             const Floats& dt_bias, Slice out) {
            self.delta_rule(queries, keys, values, dt, beta, self.hold(a_log), self.hold(dt_bias), out);
          },
          "queries"_a, "keys"_a, "values"_a, "dt"_a, "beta"_a, "a_log"_a.noconvert(), "dt_bias"_a.noconvert(), "out"_a)
      .def(
          "selective_scan",
          [](Self& self, Slice x, Slice b, Slice c, Slice dt, const Floats& a_log, const Floats& dt_bias,
             const Floats& skip, std::pair<float, float> dt_limit, Slice out) {
            self.selective_scan(x, b, c, dt, self.hold(a_log), self.hold(dt_bias), self.hold(skip), dt_limit, out);
          },
          "x"_a, "b"_a, "c"_a, "dt"_a, "a_log"_a.noconvert(), "dt_bias"_a.noconvert(), "skip"_a.noconvert(),
          "dt_limit"_a, "out"_a)
      .def(
          "route",
          [](Self& self, Slice logits, Router router, const Floats& bias, const Floats& expert_scales) {
            self.route(logits, router, self.hold(bias), self.hold(expert_scales));
          },
          "logits"_a, "router"_a, "bias"_a.noconvert(), "expert_scales"_a.noconvert())
      .def("submit_experts", &Self::submit_experts, "source"_a, "backend"_a)
      .def("wait_experts", &Self::wait_experts, "out"_a)
      .def("mlp", &Self::mlp, "source"_a, "only_expert"_a, "out"_a)
      .def("activate", &Self::activate, "gate"_a, "up"_a, "gating"_a)
      .def("gate", &Self::gate, "values"_a, "logits"_a)
      .def("add", &Self::add, "values"_a, "factor"_a, "sums"_a)
      .def("keep_output_rows", &Self::keep_output_rows, "still_needed"_a)
      .def("run", run, "cpu"_a, "hidden"_a.noconvert(), "cos"_a.noconvert(), "sin"_a.noconvert(), "sequences"_a,
           "caches"_a.noconvert(), "states"_a.noconvert(), "output_rows"_a, "chunk"_a);
}

}  // namespace kt
