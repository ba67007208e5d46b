#include "runtime/disk_table.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <system_error>

#include "runtime/check.h"
#include "runtime/memory.h"

namespace kt {
namespace {

constexpr int64_t kRowsInFlight = 256;  // for each thread

const auto kE4M3 = [] {
  std::array<float, 256> values;
  for (int code = 0; code < 128; ++code) {
    const int exponent = code >> 3, fraction = code & 7;
    values[code] = code == 127 ? NAN : std::ldexp(exponent ? 8.0f + fraction : 2.0f * fraction, exponent - 10);
    values[code + 128] = -values[code];
  }
  return values;
}();

std::pair<int64_t, int64_t> modified(const struct stat& status) {
#ifdef __APPLE__
  return {status.st_mtimespec.tv_sec, status.st_mtimespec.tv_nsec};
#else
  return {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
#endif
}

DiskError unreadable(const std::string& path, int error) {
  return DiskError("cannot read the embedding table in " + path + ": " + std::generic_category().message(error) +
                   ". The table stays on disk, so the file must be readable for as long as the model runs.");
}

}  // namespace

TableFile::TableFile(std::string path, int descriptor) : path_(std::move(path)) {
  if (fstat(descriptor, &status_) != 0) throw unreadable(path_, errno);
  descriptor_ = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (descriptor_ < 0) throw unreadable(path_, errno);
#ifdef POSIX_FADV_RANDOM
  posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
#endif
}

TableFile::~TableFile() { close(descriptor_); }

void TableFile::prefetch([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t size) const {
#ifdef POSIX_FADV_WILLNEED
  posix_fadvise(descriptor_, offset, size, POSIX_FADV_WILLNEED);
#endif
}

void TableFile::read(int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_, out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      const int error = count < 0 ? errno : ENODATA;
      check_unchanged();  // which explains it better
      throw unreadable(path_, error);
    }
    offset += count;
    out = out.subspan(count);
  }
}

// Not by its ctime, which also changes when the file is renamed, linked or deleted.
void TableFile::check_unchanged() const {
  struct stat now;
  if (fstat(descriptor_, &now) != 0) throw unreadable(path_, errno);
  if (now.st_size != status_.st_size || modified(now) != modified(status_)) {
    throw DiskError(path_ + " has been " + (now.st_size < status_.st_size ? "truncated" : "overwritten") +
                    " since the model was loaded, and the model reads its embedding table from it. Load the model "
                    "again when nothing is writing to the file.");
  }
}

DiskTable::DiskTable(std::string_view type, int64_t columns, std::vector<TableShard> shards, float scale)
    : format_(type == "F8_E4M3" ? nullptr : &find_format(type)),
      columns_(columns),
      scale_(scale),
      shards_(std::move(shards)) {
  check(columns > 0 && columns <= INT32_MAX, "a table's width must be between 1 and 2^31 - 1");
  check(!format_ || columns % format_->block_columns == 0, "a table's width must be a whole number of blocks");
  header_bytes_ = format_ ? format_->header_bytes / kPanelRows : 0;
  row_bytes_ = format_ ? format_->source_bytes(columns) - header_bytes_ : columns;
  for (const auto& [file, offset, count] : shards_) {
    check(file && offset >= 0 && offset <= file->size() && count >= 0 && count <= (file->size() - offset) / row_bytes_,
          "a shard lies outside its file");
    check(count <= INT64_MAX - rows(), "the table has too many rows");
    first_rows_.push_back(rows() + count);
  }
}

DiskTable::DiskTable(std::shared_ptr<const Matrix> matrix) : matrix_(std::move(matrix)) {
  check(matrix_ && matrix_->count() == 1, "a table is a single matrix");
  columns_ = matrix_->columns();
  first_rows_.push_back(matrix_->rows());
}

DiskTable::Place DiskTable::find(int64_t row) const {
  check_below("row", row, rows());
  const size_t shard = std::ranges::upper_bound(first_rows_, row) - first_rows_.begin() - 1;
  return {shard, shards_[shard].offset + (row - first_rows_[shard]) * row_bytes_};
}

void DiskTable::decode(const Cpu& cpu, const SourceRows& rows, float* out) const {
  if (!format_) {
    for (int64_t i = 0; i < rows.count * columns_; ++i) out[i] = kE4M3[static_cast<uint8_t>(rows.data[i])];
    return;
  }
  const Scratch<std::byte> panel(format_->panel_bytes(columns_));
  std::memset(panel.data(), 0, format_->panel_bytes(columns_));
  format_->pack_panel(rows, panel.data());
  for_each_piece({0, columns_}, kGroupColumns, [&](Range columns) {
    WideGroup group;
    cpu.kernels(*format_).widen(panel.data(), columns.begin / kGroupColumns, group);
    for (int64_t row = 0; row < rows.count; ++row) {
      for (int64_t i = 0; i < columns.size(); ++i) out[row * columns_ + columns.begin + i] = group.values[i][row];
    }
  });
}

void DiskTable::read(const Cpu& cpu, std::span<const int64_t> rows, float* out) const {
  if (matrix_) return matrix_->dequantize(cpu, 0, rows, out);
  std::vector<Place> places;
  std::vector<bool> is_read(shards_.size());
  for (const int64_t row : rows) is_read[places.emplace_back(find(row)).shard] = true;

  const int64_t stride = header_bytes_ + row_bytes_;
  const auto read_panel = [&](Range panel) {
    std::vector<std::byte> stored(panel.size() * stride);
    for (int64_t i = 0; i < panel.size(); ++i) {
      const auto [shard, offset] = places[panel.begin + i];
      const std::span<std::byte> row = std::span(stored).subspan(i * stride, stride);
      constexpr float kOne = 1;
      if (header_bytes_) std::memcpy(row.data(), &kOne, sizeof kOne);
      shards_[shard].file->read(offset, row.subspan(header_bytes_));
    }
    decode(cpu, {stored.data(), panel.size(), stride, stride}, out + panel.begin * columns_);
    for (float& value : std::span(out + panel.begin * columns_, panel.size() * columns_)) value *= scale_;
  };
  cpu.for_each_range(rows.size(), kPanelRows, [&](Range task) {
    for_each_piece(task, kRowsInFlight, [&](Range batch) {
      // The disk works on all of these at once, so a cold file costs one wait and not one for each row.
      for (const auto [shard, offset] : std::span(places).subspan(batch.begin, batch.size())) {
        shards_[shard].file->prefetch(offset, row_bytes_);
      }
      for_each_piece(batch, kPanelRows, read_panel);
    });
  });

  // Afterwards, so that no row of a changed file is ever used.
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    if (is_read[shard]) shards_[shard].file->check_unchanged();
  }
}

}  // namespace kt
