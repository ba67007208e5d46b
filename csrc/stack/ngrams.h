// Qwen's n-gram embedding: rows of a table on disk, chosen by hashes of the last tokens.
#pragma once

#include "runtime/disk_table.h"
#include "stack/batch.h"

namespace kt {

// As in runtime/program.py.
struct NGrams {
  std::shared_ptr<const DiskTable> table;
  std::vector<int64_t> multipliers, sizes, offsets;
  int64_t eos;

  // `out` is [rows][heads][the table's columns].
  void run(const Cpu& cpu, std::span<const Sequence> sequences, std::span<const int64_t> ids, const States& history,
           float* out) const;

 private:
  void hash(const int64_t* last_id, int64_t* rows) const;
};

}  // namespace kt
