// Parallel regions, in OpenMP's sense: how threads divide the work of one call. thread_pool.cpp finds the threads.
#pragma once

#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "runtime/thread_pool.h"

namespace kt {

// Thread 0 is the caller, and sees all of it done, since any other thread may come late, twice or never.
class Region {
 public:
  explicit Region(int threads) : threads_(threads) {}

  int threads() const { return threads_; }
  bool has_failed() const { return has_failed_.load(std::memory_order_relaxed); }

  virtual void work(int thread) = 0;

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 protected:
  ~Region() = default;

  template <class Step>
  void attempt(const Step& step) {
    try {
      step();
    } catch (...) {
      if (!has_failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

 private:
  const int threads_;
  std::atomic<bool> has_failed_{false};
  std::exception_ptr failure_;
};

// Where helpers find the current work.
template <class Work>
class WorkSlot {
 public:
  void post(Work& work) { work_ = &work; }

  void join(int thread) {
    ++joined_;
    if (Work* work = work_) work->work(thread);
    --joined_;
  }

  // A helper that comes late finds nothing, so only those that have joined are waited for.
  void close() {
    work_ = nullptr;
    while (joined_ > 0) std::this_thread::yield();
  }

 private:
  alignas(64) std::atomic<Work*> work_{nullptr};
  alignas(64) std::atomic<int> joined_{0};
};

// Thread i owns tasks i, i + threads and so on. So no counter is shared until a thread runs out and helps others.
class TaskRegion final : public Region {
 public:
  // It stops when `outer` fails, if there is one.
  TaskRegion(TaskFunction function, const void* context, int64_t tasks, int threads, const Region* outer)
      : Region(threads), function_(function), context_(context), tasks_(tasks), outer_(outer), queues_(threads) {}

  static bool is_in_task();

  void work(int thread) override;

 private:
  struct alignas(64) Queue {
    std::atomic<int64_t> taken{0};
  };

  int64_t take(int owner);

  const TaskFunction function_;
  const void* const context_;
  const int64_t tasks_;
  const Region* const outer_;
  std::vector<Queue> queues_;
};

// One node's threads during a NodeRegion. The first to arrive leads: it runs the node's part, and the others help with
// the regions that it starts. They share no cache line with another node's.
class NodeWorkers {
 public:
  static NodeWorkers* led_by_this_thread();

  const Region& outer() const { return *outer_; }
  void run(TaskRegion& region);

 private:
  friend class NodeRegion;

  void help(int rank);

  const Region* outer_ = nullptr;
  std::atomic<int> arrivals_{0};
  alignas(64) std::atomic<uint32_t> calls_{0};
  std::atomic<bool> is_done_{false};
  WorkSlot<TaskRegion> slot_;
};

// Calls the function once for each node, on that node.
class NodeRegion final : public Region {
 public:
  NodeRegion(TaskFunction function, const void* context, const Team& team)
      : Region(team.threads), function_(function), context_(context), team_(team), workers_(team.nodes.size()) {}

  void work(int thread) override;

 private:
  void lead(size_t node);

  const TaskFunction function_;
  const void* const context_;
  const Team team_;
  std::vector<NodeWorkers> workers_;
};

}  // namespace kt
