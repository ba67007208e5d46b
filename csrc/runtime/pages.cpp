#include "runtime/pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "runtime/system.h"
#include "runtime/thread_pool.h"

namespace kt {

Pages::Pages(size_t size) : size_(size) {
  if (size == 0) return;
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<std::byte*>(address);
  os::prefer_huge_pages(address, size);
}

void Pages::populate(int threads) const {
  constexpr size_t kPiece = 4 << 20;
  parallel_for(threads, (size_ + kPiece - 1) / kPiece,
               [&](int64_t piece) { os::populate(data_ + piece * kPiece, std::min(kPiece, size_ - piece * kPiece)); });
}

Pages::~Pages() {
  if (data_) munmap(data_, size_);
}

}  // namespace kt
