#include "runtime/matrix.h"

#include "runtime/check.h"

namespace kt {

Inputs::Inputs(const FormatKernels& kernels, int64_t rows, int64_t columns)
    : kernels_(kernels),
      rows_(rows),
      columns_(columns),
      // An odd number of cache lines, so that the same columns of several rows do not compete for one set.
      row_bytes_((ceil_div(ceil_div(columns, kGroupColumns) * kernels.input_group_bytes, 64) | 1) * 64),
      data_(rows * row_bytes_) {}

void Inputs::encode(int64_t row, Range columns, const float* values) {
  const int64_t start = row * row_bytes_ + columns.begin / kGroupColumns * kernels_.input_group_bytes;
  kernels_.encode(values, columns.size(), data_.data() + start);
}

void Inputs::encode(int64_t row, ColumnOrder order, const float* values) {
  if (order.empty()) return encode(row, Range{0, columns_}, values);
  for_each_piece({0, columns_}, kGroupColumns, [&](Range columns) {
    float group[kGroupColumns];
    for (int64_t i = 0; i < columns.size(); ++i) group[i] = values[order[columns.begin + i]];
    encode(row, columns, group);
  });
}

void Inputs::encode_all(const Cpu& cpu, const float* values) {
  cpu.for_each_row(rows_, columns_, [&](int64_t row) { encode(row, Range{0, columns_}, values + row * columns_); });
}

Matrix::Matrix(const Format& format, int64_t count, int64_t rows, int64_t columns, std::vector<int32_t> orders,
               std::vector<int64_t> node_bounds)
    : format_(format),
      count_(count),
      rows_(rows),
      columns_(columns),
      memory_(packed_bytes(format, count, rows, columns)),
      orders_(std::move(orders)),
      node_bounds_(std::move(node_bounds)) {
  check(node_bounds_.empty() || (node_bounds_.size() > 1 && node_bounds_.front() == 0 && node_bounds_.back() == count &&
                                 std::ranges::is_sorted(node_bounds_)),
        "the node bounds must rise from 0 to the number of matrices");
  if (!is_reordered()) return;
  check_equal("the size of the column orders", orders_.size(), count * columns);
  for (int64_t index = 0; index < count; ++index) {
    std::vector<bool> seen(columns);
    for (const int32_t column : order(index)) {
      check(column >= 0 && column < columns && !seen[column], "a column order must name each column once");
      seen[column] = true;
    }
  }
}

ColumnOrder Matrix::order(int64_t index) const {
  return is_reordered() ? ColumnOrder(orders_).subspan(index * columns_, columns_) : ColumnOrder();
}

int64_t Matrix::packed_bytes(const Format& format, int64_t count, int64_t rows, int64_t columns) {
  for (const int64_t size : {count, rows, columns}) {
    check(size >= 0 && size <= INT32_MAX, "a matrix's sizes must be between 0 and 2^31 - 1");
  }
  check(columns % format.block_columns == 0, "a matrix's width must be a whole number of blocks");
  int64_t bytes;
  const int64_t panels = count * ceil_div(rows, kPanelRows);
  check(!__builtin_mul_overflow(panels, format.panel_bytes(columns), &bytes), "the matrix is too large");
  return bytes;
}

void Matrix::check_index(int64_t index) const { check_below("matrix", index, count_); }

void Matrix::check_nodes(const Cpu& cpu) const {
  if (node_bounds_.empty()) return;
  check_equal("the number of NUMA nodes", cpu.team().nodes.size(), std::ssize(node_bounds_) - 1);
}

// By cores and not by threads, as the experts are divided.
int64_t Matrix::first_unit(std::span<const Node> nodes, size_t node) const {
  int64_t before = 0, cores = 0;
  for (size_t each = 0; each < nodes.size(); ++each) {
    cores += nodes[each].cores;
    if (each < node) before = cores;
  }
  return (units() * before + cores / 2) / cores;
}

size_t Matrix::first_byte(std::span<const Node> nodes, size_t node) const {
  if (!node_bounds_.empty()) return panel(node_bounds_[node], 0) - memory_.data();
  const int64_t unit = first_unit(nodes, node);
  if (unit == units()) return memory_.size();
  return (count_ == 1 ? panel(0, unit * kTaskRows) : panel(unit, 0)) - memory_.data();
}

bool Matrix::is_split_on(const Cpu& cpu) const {
  const std::span<const Node> nodes = cpu.team().nodes;
  if (nodes.size() < 2 || !node_bounds_.empty()) return false;
  for (size_t node = 0; node < nodes.size(); ++node) {
    // To move a thread to a node that has none would take longer than to read a layer's share from afar.
    if (nodes[node].threads == 0 || first_unit(nodes, node) == first_unit(nodes, node + 1)) return false;
  }
  return true;
}

Range Matrix::rows_in(const Share& share, int64_t index) const {
  if (share.nodes.empty()) return {0, rows_};
  const int64_t first = first_unit(share.nodes, share.node), end = first_unit(share.nodes, share.node + 1);
  if (count_ == 1) return {std::min(first * kTaskRows, rows_), std::min(end * kTaskRows, rows_)};
  return {0, first <= index && index < end ? rows_ : 0};
}

void Matrix::populate(const Cpu& cpu) const {
  check_nodes(cpu);
  const Team team = cpu.team();
  if (team.nodes.empty()) return memory_.populate(team);
  std::vector<size_t> bounds;
  for (size_t node = 0; node <= team.nodes.size(); ++node) bounds.push_back(first_byte(team.nodes, node));
  memory_.populate_on_nodes(team, bounds);
}

void Matrix::gather(const Cpu& cpu, int64_t node) const {
  check_nodes(cpu);
  const std::span<const Node> nodes = cpu.team().nodes;
  check_below("node", node, nodes.size());
  memory_.gather(nodes[node], first_byte(nodes, node), first_byte(nodes, node + 1));
}

std::byte* Matrix::panel(int64_t index, int64_t row) const {
  const int64_t panels_before = index * ceil_div(rows_, kPanelRows) + row / kPanelRows;
  return memory_.data() + panels_before * format_.panel_bytes(columns_);
}

void Matrix::pack(const Cpu& cpu, int64_t index, int64_t first_row, const SourceRows& source) {
  check_index(index);
  check_equal("the size of a row in bytes", source.row_bytes, format_.source_bytes(columns_));
  check(first_row >= 0 && first_row <= rows_ - source.count, "the rows lie outside the matrix");
  check(first_row % kPanelRows == 0 && (source.count % kPanelRows == 0 || first_row + source.count == rows_),
        "rows must be packed in whole panels of 16");
  if (index == 0 && first_row == 0) populate(cpu);
  cpu.for_each_range(source.count, kPanelRows, [&](Range range) {
    for_each_piece(range, kPanelRows, [&](Range rows) {
      const SourceRows piece{source.data + rows.begin * source.stride, rows.size(), source.row_bytes, source.stride};
      format_.pack_panel(piece, panel(index, first_row + rows.begin));
    });
  });
}

void Matrix::dequantize(const Cpu& cpu, int64_t index, std::span<const int64_t> rows, float* out) const {
  check_index(index);
  memory_.check_present();
  for (const int64_t row : rows) check_below("row", row, rows_);
  cpu.for_each_range(rows.size(), kPanelRows, [&](Range range) {
    for (int64_t i = range.begin; i < range.end;) {
      const int lane = rows[i] % kPanelRows;
      int run = 1;  // neighbours in one panel are decoded together
      while (i + run < range.end && lane + run < kPanelRows && rows[i + run] == rows[i] + run) ++run;
      for_each_piece({0, columns_}, kGroupColumns, [&](Range columns) {
        WideGroup weights;
        widen(cpu, index, rows[i], columns.begin, weights);
        for (int row = 0; row < run; ++row) {
          for (int64_t column = 0; column < columns.size(); ++column) {
            out[(i + row) * columns_ + real_column(index, columns.begin + column)] = weights.values[column][lane + row];
          }
        }
      });
      i += run;
    }
  });
}

void Matrix::multiply(const Cpu& cpu, int64_t index, Range rows, std::span<const std::byte* const> inputs,
                      ProductBlock& block, const std::byte* next) const {
  cpu.kernels(format_).multiply({
      .panels = panel(index, rows.begin),
      .next = next,
      .panel_count = static_cast<int>(ceil_div(rows.size(), kPanelRows)),
      .tiles = format_.tiles(columns_),
      .inputs = inputs.data(),
      .tokens = static_cast<int>(inputs.size()),
      .out = block.of(0),
      .out_stride = block.rows(),
      .streams = cpu.streams,
  });
}

void Matrix::widen(const Cpu& cpu, int64_t index, int64_t row, int64_t column, WideGroup& out) const {
  cpu.kernels(format_).widen(panel(index, row), column / kGroupColumns, out);
}

}  // namespace kt
