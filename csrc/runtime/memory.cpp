#include "runtime/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>
#include <stdexcept>

#include "runtime/system.h"
#include "runtime/thread_pool.h"

namespace kt {
namespace {

constexpr size_t kPiece = 4 << 20;

void touch(const Team& team, std::span<std::byte> bytes) {
  parallel_for(team, (bytes.size() + kPiece - 1) / kPiece, [&](int64_t task) {
    const size_t start = task * kPiece;
    os::populate(&bytes[start], std::min(kPiece, bytes.size() - start));
  });
}

}  // namespace

WeightMemory::WeightMemory(size_t size) : size_(size) {
  if (size == 0) return;
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<std::byte*>(address);
  os::prefer_huge_pages(address, size);
}

void WeightMemory::populate(const Team& team) const { touch(team, {data_, size_}); }

void WeightMemory::populate_on_nodes(const Team& team, std::span<const size_t> bounds) const {
  const auto pages_of = [&](size_t node) { return whole_pages(bounds[node], bounds[node + 1]); };
  for (size_t node = 0; node < team.nodes.size(); ++node) {
    const std::span<std::byte> bytes = pages_of(node);
    if (bytes.empty() || os::prefer_node(bytes.data(), bytes.size(), team.nodes[node].id)) continue;
    // Without a policy the first touch decides, and a huge page across the bound would take megabytes to one side.
    if (bytes.data() != data_) os::keep_page_small(bytes.data());
  }
  for_each_node(team, [&](size_t node, const Team& local) { touch(local, pages_of(node)); });
}

void WeightMemory::gather(const Node& node, size_t begin, size_t end) const {
  const std::span<std::byte> bytes = whole_pages(begin, end);
  if (!bytes.empty()) os::move_to_node(bytes.data(), bytes.size(), node.id);
}

// A page belongs to the range that has its first byte.
std::span<std::byte> WeightMemory::whole_pages(size_t begin, size_t end) const {
  const size_t page = sysconf(_SC_PAGESIZE);
  const auto next_page = [&](size_t offset) { return data_ + std::min(size_, (offset + page - 1) / page * page); };
  return {next_page(begin), next_page(end)};
}

void WeightMemory::withhold_from_forks() {
  owner_ = getpid();
  os::wipe_on_fork(data_, size_);
}

bool WeightMemory::is_missing() const { return owner_ && owner_ != getpid(); }

void WeightMemory::check_present() const {
  if (!is_missing()) return;
  throw std::runtime_error(
      "a forked process does not have the experts that are pinned for a GPU. Load the model in that process, and "
      "start it with multiprocessing's 'spawn' method if it is to use the GPU.");
}

WeightMemory::~WeightMemory() {
  // A driver may keep pinned pages out of a child altogether, and by now their addresses may be something else's.
  if (data_ && !is_missing()) munmap(data_, size_);
}

}  // namespace kt
