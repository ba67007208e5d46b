// Memory for weights, and scratch memory.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <memory>
#include <new>
#include <span>

#include "runtime/team.h"

namespace kt {

// Zeroed pages that hold nothing else, so they can be bound to a NUMA node or pinned for a GPU as a whole.
class WeightMemory {
 public:
  explicit WeightMemory(size_t size);  // throws std::bad_alloc
  ~WeightMemory();
  WeightMemory(const WeightMemory&) = delete;
  WeightMemory& operator=(const WeightMemory&) = delete;

  // Gets the pages from the system, on several threads. Two that first write the same huge page would both clear one.
  void populate(const Team& team) const;
  // The same, but the team's node i gets the bytes from bounds[i] to bounds[i + 1].
  void populate_on_nodes(const Team& team, std::span<const size_t> bounds) const;
  // Brings back those of a node's bytes that it turned away because it was full.
  void gather(const Node& node, size_t begin, size_t end) const;

  // Linux copies pinned pages when a process forks, where it would share others. After this a child gets none of them.
  void withhold_from_forks();
  // Throws std::runtime_error in such a child. Whatever reads the pages asks first.
  void check_present() const;

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  std::span<std::byte> whole_pages(size_t begin, size_t end) const;
  bool is_missing() const;

  std::byte* data_ = nullptr;
  size_t size_;
  pid_t owner_ = 0;  // the only process that has the pages, once they are withheld
};

// Uninitialized memory for the length of a call, aligned to a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(size_t count) : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {}

  T* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};

  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<T, Free> data_;
};

}  // namespace kt
