// Packed weights, and the inputs that they multiply.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/cpu.h"
#include "runtime/memory.h"

namespace kt {

// Column i of a packed matrix is column order[i] of the real one. Empty for the natural order.
using ColumnOrder = std::span<const int32_t>;

// Rows of activations in the form that one weight format's kernel reads.
class Inputs {
 public:
  Inputs(const FormatKernels& kernels, int64_t rows, int64_t columns);

  // `columns` starts on a multiple of 32, and `values` points at its first value.
  void encode(int64_t row, Range columns, const float* values);
  void encode(int64_t row, ColumnOrder order, const float* values);
  void encode_all(const Cpu& cpu, const float* values);
  const std::byte* row(int64_t index) const { return data_.data() + index * row_bytes_; }

 private:
  const FormatKernels& kernels_;
  int64_t rows_, columns_, row_bytes_;
  Scratch<std::byte> data_;
};

constexpr int kTaskRows = 2 * kPanelRows;  // an instruction set may multiply two panels together

// One piece of a product. It lives on a task's stack, and stays in cache while it is consumed.
class ProductBlock {
 public:
  // A few tokens get more rows, which makes the streams longer.
  explicit ProductBlock(int64_t tokens) : rows_(kFloats / (tokens <= kFewTokens ? kFewTokens : kMaxProductTokens)) {}

  int rows() const { return rows_; }
  float* of(int64_t token) { return values_ + token * rows_; }

 private:
  static constexpr int kFloats = kMaxProductTokens * 128;

  alignas(64) float values_[kFloats];
  int rows_;
};

// The part of each matrix that one of several NUMA nodes holds. Without nodes, it is the whole matrix.
struct Share {
  std::span<const Node> nodes = {};
  size_t node = 0;
};

// Calls body(a node's threads, its share) on all nodes at once or, unless `is_split`, body(cpu, the whole).
template <class Body>
void for_each_share(const Cpu& cpu, bool is_split, const Body& body) {
  if (!is_split) return body(cpu, Share{});
  for_each_node(cpu.team(), [&](size_t node, const Team& local) { body(cpu.on(local), Share{*cpu.nodes, node}); });
}

// `count` matrices of one shape and format: one for a linear layer, one an expert for a projection of a MoE layer.
class Matrix {
 public:
  // `orders` is empty, or [count][columns]. GPTQ's act-order needs them, because its groups are scattered columns.
  // NUMA node i holds the matrices from node_bounds[i] to node_bounds[i + 1]. By default the nodes hold shares in
  // proportion to their cores: rows of a single matrix, and whole ones of several.
  Matrix(const Format& format, int64_t count, int64_t rows, int64_t columns, std::vector<int32_t> orders = {},
         std::vector<int64_t> node_bounds = {});

  static int64_t packed_bytes(const Format& format, int64_t count, int64_t rows, int64_t columns);

  const Format& format() const { return format_; }
  int64_t count() const { return count_; }
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  const WeightMemory& memory() const { return memory_; }
  WeightMemory& memory() { return memory_; }
  bool is_reordered() const { return !orders_.empty(); }
  ColumnOrder order(int64_t index) const;
  const std::vector<int64_t>& node_bounds() const { return node_bounds_; }

  // Whether each of the Cpu's nodes should multiply its default share. Not if one of them has no rows or no threads.
  bool is_split_on(const Cpu& cpu) const;
  // The rows of matrix `index` in a default share. They start on a multiple of kTaskRows, and may be none.
  Range rows_in(const Share& share, int64_t index) const;

  // Stores whole panels from `first_row` on; only the matrix's last one may be short.
  void pack(const Cpu& cpu, int64_t index, int64_t first_row, const SourceRows& source);

  // Moves to one of the Cpu's nodes what belongs there, but found it full.
  void gather(const Cpu& cpu, int64_t node) const;

  // out[i] = row rows[i] of matrix `index`.
  void dequantize(const Cpu& cpu, int64_t index, std::span<const int64_t> rows, float* out) const;

  std::byte* panel(int64_t index, int64_t row) const;  // that holds the row

  // Unchecked, for use inside tasks. `next` is as in Product. `rows` starts on a panel, and it and `inputs` fit the
  // block.
  void multiply(const Cpu& cpu, int64_t index, Range rows, std::span<const std::byte* const> inputs,
                ProductBlock& block, const std::byte* next) const;
  // Unchecked too. The panel and the group that hold this row and column.
  void widen(const Cpu& cpu, int64_t index, int64_t row, int64_t column, WideGroup& out) const;

 private:
  void check_index(int64_t index) const;
  void check_nodes(const Cpu& cpu) const;
  void populate(const Cpu& cpu) const;
  int64_t units() const { return count_ == 1 ? ceil_div(rows_, kTaskRows) : count_; }  // that default shares consist of
  int64_t first_unit(std::span<const Node> nodes, size_t node) const;
  size_t first_byte(std::span<const Node> nodes, size_t node) const;
  int64_t real_column(int64_t index, int64_t column) const {
    return is_reordered() ? orders_[index * columns_ + column] : column;
  }

  const Format& format_;
  int64_t count_, rows_, columns_;
  WeightMemory memory_;
  std::vector<int32_t> orders_;
  std::vector<int64_t> node_bounds_;
};

}  // namespace kt
