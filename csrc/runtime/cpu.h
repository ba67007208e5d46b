// Where native work runs: an instruction set and a number of threads.
#pragma once

#include <algorithm>

#include "formats/format.h"
#include "kernels/target.h"
#include "runtime/thread_pool.h"

namespace kt {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// Calls body(piece) for consecutive pieces of `range`, each at most `step` long.
template <class Body>
void for_each_piece(Range range, int64_t step, const Body& body) {
  for (int64_t begin = range.begin; begin < range.end; begin += step) {
    body(Range{begin, std::min(begin + step, range.end)});
  }
}

// [0, size) cut into about `wanted` pieces that start on multiples of `alignment`.
class Partition {
 public:
  Partition(int64_t size, int64_t wanted, int64_t alignment)
      : size_(size), step_(std::max<int64_t>(1, ceil_div(size, wanted * alignment)) * alignment) {}

  int64_t count() const { return ceil_div(size_, step_); }
  Range operator[](int64_t index) const { return {index * step_, std::min((index + 1) * step_, size_)}; }

 private:
  int64_t size_, step_;
};

struct Cpu {
  const Target& target;
  int threads;

  const FormatKernels& kernels(const Format& format) const { return target.formats[format.index()]; }

  // Several tasks a thread even out threads that start late or run slowly.
  int64_t wanted_tasks() const { return threads == 1 ? 1 : 8 * threads; }

  // Calls body(piece) in parallel for pieces of [0, size) that start on multiples of `alignment`.
  template <class Body>
  void for_each_range(int64_t size, int64_t alignment, const Body& body) const {
    const Partition pieces(size, wanted_tasks(), alignment);
    parallel_for(threads, pieces.count(), [&](int64_t task) { body(pieces[task]); });
  }
};

}  // namespace kt
