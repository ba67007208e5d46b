// An embedding table that stays in its files, and is read by row.
#pragma once

#include <sys/stat.h>

#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/matrix.h"

namespace kt {

struct DiskError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Held open, so that it can still be read after it has been renamed or deleted. A mapping would count as resident
// memory, and would end the process if the file were truncated.
class TableFile {
 public:
  TableFile(std::string path, int descriptor);  // which it duplicates
  ~TableFile();
  TableFile(const TableFile&) = delete;
  TableFile& operator=(const TableFile&) = delete;

  int64_t size() const { return status_.st_size; }

  // Starts to read into the system's cache, and does not wait.
  void prefetch(int64_t offset, int64_t size) const;
  void read(int64_t offset, std::span<std::byte> out) const;  // throws DiskError
  // Throws DiskError if the file has been written to since it was opened.
  void check_unchanged() const;

 private:
  std::string path_;
  int descriptor_;
  struct stat status_;
};

// Consecutive rows of a table.
struct TableShard {
  std::shared_ptr<TableFile> file;
  int64_t offset;  // in bytes
  int64_t rows;
};

class DiskTable {
 public:
  // `type` is a format's name, or F8_E4M3. All values are multiplied by `scale`.
  DiskTable(std::string_view type, int64_t columns, std::vector<TableShard> shards, float scale);
  // For a model that came from memory, and so has no files.
  explicit DiskTable(std::shared_ptr<const Matrix> matrix);

  int64_t rows() const { return first_rows_.back(); }
  int64_t columns() const { return columns_; }

  // out[i] = row rows[i]. Throws DiskError. Several threads may call it at once.
  void read(const Cpu& cpu, std::span<const int64_t> rows, float* out) const;

 private:
  struct Place {
    size_t shard;
    int64_t offset;
  };

  Place find(int64_t row) const;
  // Of at most one panel's rows.
  void decode(const Cpu& cpu, const SourceRows& rows, float* out) const;

  std::shared_ptr<const Matrix> matrix_;  // in place of shards
  const Format* format_ = nullptr;        // none for F8_E4M3, whose formats have scales among their codes
  int64_t columns_;
  int64_t header_bytes_ = 0;  // that the format wants before a row: a scale, which the files hold only once
  int64_t row_bytes_ = 0;     // in a file
  float scale_ = 1;
  std::vector<TableShard> shards_;
  std::vector<int64_t> first_rows_ = {0};  // of each shard, and then the end
};

}  // namespace kt
