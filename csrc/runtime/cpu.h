// Where native work runs: an instruction set, a number of threads and their NUMA nodes.
#pragma once

#include <algorithm>
#include <memory>

#include "formats/format.h"
#include "kernels/target.h"
#include "runtime/thread_pool.h"

namespace kt {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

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
  Partition() = default;
  Partition(int64_t size, int64_t wanted, int64_t alignment)
      : size_(size), step_(std::max<int64_t>(1, ceil_div(size, wanted * alignment)) * alignment) {}

  int64_t step() const { return step_; }
  int64_t count() const { return ceil_div(size_, step_); }
  Range operator[](int64_t index) const { return {index * step_, std::min((index + 1) * step_, size_)}; }

 private:
  int64_t size_ = 0, step_ = 1;
};

struct Cpu {
  const Target& target;
  int threads;
  std::shared_ptr<const std::vector<Node>> nodes = nullptr;  // whose threads add up to `threads`
  int streams = kMaxStreams / 2;                             // as in Product. It changes no result.

  Cpu on(const Team& node) const { return {target, node.threads, nullptr, streams}; }
  Team team() const { return nodes ? Team{threads, *nodes} : Team{threads}; }
  const FormatKernels& kernels(const Format& format) const { return target.formats[format.index()]; }

  // Several tasks a thread even out threads that start late or run slowly, and let a long call be interrupted.
  // Those of a few tokens are so short that more of them would cost more than they gain.
  int64_t wanted_tasks(int64_t tokens = INT64_MAX) const { return (tokens <= kFewTokens ? 2 : 8) * threads; }

  // Calls body(piece) in parallel for pieces of [0, size) that start on multiples of `alignment`.
  template <class Body>
  void for_each_range(int64_t size, int64_t alignment, const Body& body) const {
    const Partition pieces(size, wanted_tasks(), alignment);
    parallel_for(team(), pieces.count(), [&](int64_t task) { body(pieces[task]); });
  }

  // Calls body(row) for light work on rows of `width` floats: in parallel only where that pays for waking the threads.
  template <class Body>
  void for_each_row(int64_t rows, int64_t width, const Body& body) const {
    constexpr int64_t kFloatsWorthATask = 8192;
    for_each_range(rows, ceil_div(kFloatsWorthATask, std::max<int64_t>(1, width)), [&](Range range) {
      for (int64_t row = range.begin; row < range.end; ++row) body(row);
    });
  }
};

}  // namespace kt
