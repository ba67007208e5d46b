// Memory for weights.
#pragma once

#include <cstddef>

namespace kt {

// Zeroed pages that hold nothing else, so they can be bound to a NUMA node or pinned for a GPU as a whole.
class Pages {
 public:
  explicit Pages(size_t size);  // throws std::bad_alloc
  ~Pages();
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  std::byte* data_ = nullptr;
  size_t size_;
};

}  // namespace kt
