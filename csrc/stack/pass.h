// What the steps of a program share.
#pragma once

#include "runtime/check.h"
#include "stack/program.h"

namespace kt {

inline const float* data_or_null(std::span<const float> values, int64_t size) {
  if (!values.empty()) check_equal("the size of a bias or of scales", values.size(), size);
  return values.empty() ? nullptr : values.data();
}

inline const float* data_of(const char* what, std::span<const float> values, int64_t size) {
  check_equal(what, values.size(), size);
  return values.data();
}

// Whether it has a column for each of so many heads' columns, with no such head lying in two of its own.
inline bool holds_heads(Slice slice, int64_t count, int64_t width) {
  return slice.size() == count * width && slice.width % width == 0;
}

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
  std::vector<int64_t> ids{};  // of its rows, if the program takes them
  RoutedTokens routed{};
  std::unique_ptr<ExpertsBackend::Pending> pending{};

  Heads operator[](Slice slice) const {
    const Heads& whole = registers[slice.index];
    return {whole.data + slice.first, whole.row_stride, slice.count, slice.stride, slice.width};
  }

  std::optional<Selection> operator[](const std::optional<Selected>& selected) const {
    if (!selected) return {};
    return Selection{(*this)[selected->entries], selected->tokens_per_entry, selected->keeps_tail};
  }

  // Calls body(row, head).
  template <class Body>
  void for_each_head(Slice slice, const Body& body) const {
    cpu.for_each_row(rows, slice.size(), [&](int64_t row) {
      for (int64_t head = 0; head < slice.count; ++head) body(row, head);
    });
  }
};

}  // namespace kt
