// ktransformers.kernels._native. Arrays are checked here and never converted; results are fresh arrays.
#include <atomic>

#include "bindings/arrays.h"
#include "formats/quantize.h"
#include "kernels/dispatch.h"
#include "runtime/disk_table.h"
#include "runtime/experts.h"
#include "runtime/linear.h"
#include "runtime/system.h"

using namespace pybind11::literals;

namespace kt {
namespace {

Node make_node(int id, int threads, std::vector<int> cpus, int cores) {
  check_below("node", id, os::kMaxNodes);
  check_below("a node's number of threads", threads, kMaxThreads + 1);
  check(!cpus.empty() && cores > 0, "a node needs a CPU");
  for (const int cpu : cpus) check_below("CPU", cpu, os::kMaxCpus);
  std::ranges::sort(cpus);
  return {id, threads, std::move(cpus), cores};
}

Cpu make_cpu(std::string_view isa, int threads, bool bf16_products, std::vector<Node> nodes) {
  check(threads >= 1 && threads <= kMaxThreads, "the number of threads must be between 1 and 1024");
  int64_t on_nodes = 0;
  for (const Node& node : nodes) on_nodes += node.threads;
  if (!nodes.empty()) check_equal("the number of threads on the nodes", on_nodes, threads);
  return {find_target(isa, bf16_products), threads, std::make_shared<const std::vector<Node>>(std::move(nodes))};
}

void set_streams(Cpu& cpu, int streams) {
  check(streams >= 1 && streams <= kMaxStreams, "the number of streams must be between 1 and 8");
  cpu.streams = streams;
}

void gather(const Cpu& cpu, const Matrix& matrix, int64_t node) {
  without_gil([&] { matrix.gather(cpu, node); });
}

void pack(const Cpu& cpu, Matrix& matrix, int64_t index, int64_t first_row, const py::array_t<uint8_t, 0>& rows) {
  check_equal("the number of dimensions of the rows", rows.ndim(), 2);
  check(rows.size() == 0 || rows.strides(1) == 1, "each row must be contiguous");
  const SourceRows source{reinterpret_cast<const std::byte*>(rows.data()), rows.shape(0), rows.shape(1),
                          rows.strides(0)};
  without_gil([&] { matrix.pack(cpu, index, first_row, source); });
}

Array<float> dequantize(const Cpu& cpu, const Matrix& matrix, int64_t index, const Array<int64_t>& rows) {
  std::vector<py::ssize_t> shape(rows.shape(), rows.shape() + rows.ndim());
  shape.push_back(matrix.columns());
  const std::vector<int64_t> indices = copy_of(rows);
  Array<float> out(shape);
  float* results = out.mutable_data();
  without_gil([&] { matrix.dequantize(cpu, index, indices, results); });
  return out;
}

Array<float> read_rows(const Cpu& cpu, const DiskTable& table, const Array<int64_t>& rows) {
  std::vector<py::ssize_t> shape(rows.shape(), rows.shape() + rows.ndim());
  shape.push_back(table.columns());
  const std::vector<int64_t> indices = copy_of(rows);
  Array<float> out(shape);
  float* results = out.mutable_data();
  without_gil([&] { table.read(cpu, indices, results); });
  return out;
}

Array<uint8_t> quantize(const Cpu& cpu, std::string_view type, const Array<float>& weights) {
  const Format& format = find_format(type);
  const Quantizer quantizer = find_quantizer(format);
  check_equal("the number of dimensions of the weights", weights.ndim(), 2);
  const int64_t rows = weights.shape(0), columns = weights.shape(1), row_bytes = format.source_bytes(columns);
  check(columns % format.block_columns == 0, "the weights' width must be a whole number of blocks");
  const float* values = aligned_data(weights);
  Array<uint8_t> out({rows, row_bytes});
  auto* blocks = reinterpret_cast<std::byte*>(out.mutable_data());
  without_gil([&] {
    cpu.for_each_range(rows, 1, [&](Range range) {
      quantizer(values + range.begin * columns, range.size() * columns, blocks + range.begin * row_bytes);
    });
  });
  return out;
}

Array<float> linear(const Cpu& cpu, const Matrix& matrix, int64_t index, const Array<float>& input) {
  check(input.ndim() >= 1, "the input must have at least one dimension");
  check(matrix.columns() > 0, "the matrix has no columns");
  check_below("matrix", index, matrix.count());
  matrix.memory().check_present();
  std::vector<py::ssize_t> shape(input.shape(), input.shape() + input.ndim());
  check_equal("the input's width", shape.back(), matrix.columns());
  shape.back() = matrix.rows();
  const float* values = aligned_data(input);
  const int64_t tokens = input.size() / matrix.columns();
  Array<float> out(shape);
  float* results = out.mutable_data();
  without_gil([&] {
    const Projection projection{&matrix, index, values, matrix.columns(), results, matrix.rows()};
    project(cpu, {&projection, 1}, tokens);
  });
  return out;
}

Array<float> linear_each(const Cpu& cpu, const Matrix& matrix, const Array<float>& input, bool transposed) {
  check_equal("the number of dimensions of the input", input.ndim(), 3);
  check_equal("the number of inputs", input.shape(0), matrix.count());
  check_equal("the input's width", input.shape(2), transposed ? matrix.rows() : matrix.columns());
  const float* values = aligned_data(input);
  const int64_t tokens = input.shape(1);
  Array<float> out({matrix.count(), tokens, transposed ? matrix.columns() : matrix.rows()});
  float* results = out.mutable_data();
  const int64_t width = input.shape(2), out_width = out.shape(2);
  std::vector<Projection> projections;
  for (int64_t i = 0; i < matrix.count(); ++i) {
    projections.push_back(
        {&matrix, i, values + i * tokens * width, width, results + i * tokens * out_width, out_width});
  }
  without_gil([&] { (transposed ? project_transposed : project)(cpu, projections, tokens); });
  return out;
}

// For measuring the bandwidth of memory. Returns the sum of the bytes as 32-bit words.
uint32_t read_through(const Cpu& cpu, const Array<uint8_t>& bytes) {
  const auto* words = reinterpret_cast<const uint32_t*>(bytes.data());
  check(reinterpret_cast<uintptr_t>(words) % alignof(uint32_t) == 0, "an array is not aligned");
  const int64_t count = bytes.size() / sizeof(uint32_t);
  std::atomic<uint32_t> total = 0;
  without_gil([&] {
    cpu.for_each_range(count, 1024, [&](Range range) {
      total += cpu.target.sum_words(words + range.begin, range.size(), cpu.streams);
    });
  });
  return total;
}

using SliceArgument = std::tuple<std::shared_ptr<Matrix>, std::shared_ptr<Matrix>, std::shared_ptr<Matrix>>;
using BiasArgument = std::optional<Array<float>>;

Experts make_experts(const std::vector<SliceArgument>& arguments, const Gating& gating, const BiasArgument& gate_bias,
                     const BiasArgument& up_bias, const BiasArgument& down_bias) {
  std::vector<ExpertSlice> slices;
  for (const auto& [gate, up, down] : arguments) slices.push_back({gate, up, down});
  return Experts(std::move(slices), {copy_of(gate_bias), copy_of(up_bias), copy_of(down_bias)}, gating);
}

Array<float> run_experts(const Cpu& cpu, const ExpertsBackend& experts, const Array<float>& hidden,
                         const Array<int64_t>& ids, const Array<float>& weights) {
  check(hidden.ndim() == 2 && ids.ndim() == 2 && weights.ndim() == 2,
        "hidden states, expert ids and weights must each have two dimensions");
  const int64_t tokens = hidden.shape(0), top_k = ids.shape(1);
  check_equal("the hidden states' width", hidden.shape(1), experts.hidden_size());
  check_equal("the number of rows of expert ids", ids.shape(0), tokens);
  check_equal("the number of rows of weights", weights.shape(0), tokens);
  check_equal("the number of weights for a token", weights.shape(1), top_k);
  const std::vector<int64_t> chosen = copy_of(ids);
  const RoutedTokens input{aligned_data(hidden), chosen.data(), aligned_data(weights), tokens, top_k};
  Array<float> out({tokens, experts.hidden_size()});
  float* results = out.mutable_data();
  without_gil([&] { experts.forward(cpu, input, results); });
  return out;
}

void bind_weights(py::module_& module) {
  module.def("tile_columns", [] {
    py::dict columns;
    for (const Format& format : formats()) columns[format.name] = format.tile_columns;
    return columns;
  });
  module.def("codebook_types", [] {
    std::vector<std::string> names;
    for (const Format& format : formats()) {
      if (!format.codebook.empty()) names.emplace_back(format.name);
    }
    return names;
  });
  module.def("install_codebook", [](std::string_view type, const Array<uint8_t>& ranks) {
    find_format(type).install_codebook(copy_of(ranks));
  });
  module.def("packed_bytes", [](std::string_view type, int64_t count, int64_t rows, int64_t columns) {
    return Matrix::packed_bytes(find_format(type), count, rows, columns);
  });

  py::class_<Matrix, std::shared_ptr<Matrix>>(module, "Matrix", py::buffer_protocol())
      .def(py::init([](std::string_view type, int64_t count, int64_t rows, int64_t columns,
                       const std::optional<Array<int32_t>>& orders, std::vector<int64_t> node_bounds) {
             return std::make_shared<Matrix>(find_format(type), count, rows, columns, copy_of(orders),
                                             std::move(node_bounds));
           }),
           "type"_a, "count"_a, "rows"_a, "columns"_a, "column_orders"_a.noconvert() = py::none(),
           "node_bounds"_a = py::tuple())
      .def("withhold_from_forks", [](Matrix& matrix) { matrix.memory().withhold_from_forks(); })
      .def_buffer([](const Matrix& matrix) {
        const WeightMemory& memory = matrix.memory();
        return py::buffer_info(reinterpret_cast<const uint8_t*>(memory.data()),
                               static_cast<py::ssize_t>(memory.size()));
      });

  constexpr Gating kSilu;
  py::class_<Gating>(module, "Gating")
      .def(py::init<float, float, float, float, float, float, float>(), "alpha"_a = kSilu.alpha,
           "cubic"_a = kSilu.cubic, "gate_limit"_a = kSilu.gate_limit, "activated_limit"_a = kSilu.activated_limit,
           "up_limit"_a = kSilu.up_limit, "up_offset"_a = kSilu.up_offset, "gate_floor"_a = kSilu.gate_floor);

  py::class_<ExpertsBackend, std::shared_ptr<ExpertsBackend>>(module, "ExpertsBackend")
      .def_property_readonly("count", &ExpertsBackend::count);

  py::class_<Experts, ExpertsBackend, std::shared_ptr<Experts>>(module, "Experts")
      .def(py::init(&make_experts), "slices"_a, "gating"_a, "gate_bias"_a.noconvert() = py::none(),
           "up_bias"_a.noconvert() = py::none(), "down_bias"_a.noconvert() = py::none());
}

void bind_disk_table(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const DiskError& error) {
      const py::object type = py::module_::import("ktransformers.errors").attr("KTransformersError");
      py::set_error(type, py::reinterpret_steal<py::object>(PyUnicode_DecodeFSDefault(error.what())));
    }
  });

  py::class_<TableFile, std::shared_ptr<TableFile>>(module, "TableFile")
      .def(py::init<std::string, int>(), "path"_a, "descriptor"_a);

  py::class_<TableShard>(module, "TableShard")
      .def(py::init<std::shared_ptr<TableFile>, int64_t, int64_t>(), "file"_a, "offset"_a, "rows"_a);

  py::class_<DiskTable, std::shared_ptr<DiskTable>>(module, "DiskTable")
      .def(py::init<std::string_view, int64_t, std::vector<TableShard>, float>(), "type"_a, "columns"_a, "shards"_a,
           "scale"_a)
      .def(py::init<std::shared_ptr<Matrix>>(), "matrix"_a)
      .def_property_readonly("rows", &DiskTable::rows)
      .def_property_readonly("columns", &DiskTable::columns);
}

void bind_cpu(py::module_& module) {
  module.attr("MAX_THREADS") = kMaxThreads;
  module.def("dismiss_host_team", dismiss_host_team);
  module.def("built_isas", built_targets);
  module.def("supported_isas", supported_targets);
  module.def("has_bf16_products", has_bf16_products);

  py::class_<Node>(module, "Node")
      .def(py::init(&make_node), "id"_a, "threads"_a, "cpus"_a, "cores"_a)
      .def_readonly("id", &Node::id)
      .def_readonly("threads", &Node::threads)
      .def_readonly("cpus", &Node::cpus)
      .def_readonly("cores", &Node::cores);

  py::class_<Cpu>(module, "Cpu")
      .def(py::init(&make_cpu), "isa"_a, "threads"_a, py::kw_only(), "bf16_products"_a = false, "nodes"_a = py::tuple())
      .def("__deepcopy__", [](const Cpu& cpu, const py::dict&) { return cpu; })
      .def_property_readonly("isa", [](const Cpu& cpu) { return cpu.target.name; })
      .def_readonly("threads", &Cpu::threads)
      .def_property(
          "streams", [](const Cpu& cpu) { return cpu.streams; }, set_streams)
      .def_property_readonly("nodes", [](const Cpu& cpu) { return *cpu.nodes; })
      .def("gather", gather, "matrix"_a, "node"_a)
      .def("pack", pack, "matrix"_a, "index"_a, "first_row"_a, "rows"_a.noconvert())
      .def("dequantize", dequantize, "matrix"_a, "index"_a, "rows"_a.noconvert())
      .def("read_rows", read_rows, "table"_a, "rows"_a.noconvert())
      .def("quantize", quantize, "type"_a, "weights"_a.noconvert())
      .def("linear", linear, "matrix"_a, "index"_a, "input"_a.noconvert())
      .def("linear_each", linear_each, "matrix"_a, "input"_a.noconvert(), "transposed"_a = false)
      .def("read_through", read_through, "bytes"_a.noconvert())
      .def("experts", run_experts, "experts"_a, "hidden"_a.noconvert(), "ids"_a.noconvert(), "weights"_a.noconvert());
}

}  // namespace
}  // namespace kt

PYBIND11_MODULE(_native, module) {
  module.attr("SOURCE") = PYBIND11_TOSTRING(KT_SOURCE);  // the fingerprint that setup.py took
  kt::bind_weights(module);
  kt::bind_disk_table(module);
  kt::bind_cpu(module);
  kt::bind_program(module);
  kt::bind_handoff(module);
}
