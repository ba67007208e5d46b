#include "runtime/thread_pool.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

#include "runtime/regions.h"

namespace kt {
namespace {

constexpr std::chrono::milliseconds kCheckInterval{100};

thread_local const InterruptCheck* current_check = nullptr;
thread_local bool may_use_host_team = true;

// A region, and where each of its threads belongs.
struct Call {
  const Team& team;
  Region& region;

  // Only now is the caller moved: a thread that it had to start would have inherited its CPUs.
  void work(int thread) const {
    const ScopedAffinity affinity(thread == 0 ? team.node_of(0) : nullptr);
    if (thread > 0 && thread < team.threads) pin_to_node(team.node_of(thread));
    region.work(thread);
  }
};

// The OpenMP threads of the host program, that is, torch's. They spin for milliseconds after each torch operation and
// would take the cores from our workers, so when they are as many as a region wants, they run it. They are pinned as
// ours would be.
class HostTeam {
 public:
  bool has_size(int threads) const { return start_ && size_ && number_ && pause_ && size_() == threads; }

  void run(const Call& call) const {
    using Shared = std::pair<const Call*, int (*)()>;
    Shared shared{&call, number_};
    start_([](void* data) { static_cast<Shared*>(data)->first->work(static_cast<Shared*>(data)->second()); }, &shared,
           0, 0);
  }

  void dismiss() const {
    constexpr int kSoftPause = 1;
    if (pause_) pause_(kSoftPause);
  }

 private:
  template <class Function>
  static Function* find(const char* name) {
    return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
  }

  using Start = void(void (*body)(void*), void* shared, unsigned threads, unsigned flags);
  Start* start_ = find<Start>("GOMP_parallel");
  int (*size_)() = find<int()>("omp_get_max_threads");
  int (*number_)() = find<int()>("omp_get_thread_num");
  int (*pause_)(int) = find<int(int)>("omp_pause_resource_all");
};

class ThreadPool {
 public:
  void run(const Call& call) {
    if (call.team.threads == 1) return call.work(0);
    const std::lock_guard lock(turn_);
    if (may_use_host_team && host_team_.has_size(call.team.threads)) return host_team_.run(call);

    const size_t helpers = call.region.threads() - 1;
    grow_to(helpers);
    slot_.post(call);
    for (size_t i = 0; i < helpers && i < workers_.size(); ++i) {
      ++workers_[i].calls;
      workers_[i].calls.notify_one();
    }
    call.work(0);
    slot_.close();
  }

 private:
  struct alignas(64) Worker {
    std::atomic<uint32_t> calls{0};
  };

  // Long enough to bridge the Python between two layers' calls, and short enough to count as idle.
  static constexpr std::chrono::microseconds kSpinTime{1000};

  void grow_to(size_t count) {
    while (workers_.size() < count) {
      const int number = workers_.size() + 1;
      try {
        std::thread(&ThreadPool::serve, this, &workers_.emplace_back(), number).detach();
      } catch (const std::system_error&) {  // at the limit on threads, the region runs on those that exist
        return workers_.pop_back();
      }
    }
  }

  void serve(Worker* worker, int number) {
    for (uint32_t answered = 0;;) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (worker->calls == answered && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      worker->calls.wait(answered);
      answered = worker->calls;
      slot_.join(number);
    }
  }

  const HostTeam host_team_{};
  std::mutex turn_;
  std::deque<Worker> workers_;
  WorkSlot<const Call> slot_;
};

// Never destroyed, so that workers may outlive main(). A forked child has none of the threads and perhaps a held
// lock, so it abandons the pool for a new one.
ThreadPool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new ThreadPool; });
  return new ThreadPool;
}();

}  // namespace

InterruptCheck::InterruptCheck(bool (*should_stop)())
    : should_stop_(should_stop), outer_(current_check), next_check_(std::chrono::steady_clock::now() + kCheckInterval) {
  current_check = this;
}

InterruptCheck::~InterruptCheck() { current_check = outer_; }

bool InterruptCheck::wants_to_stop() const {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_check_) return false;
  next_check_ = now + kCheckInterval;
  return should_stop_();
}

void run_tasks(const Team& team, int64_t tasks, TaskFunction function, const void* context) {
  if (TaskRegion::is_in_task() || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) function(context, task);
    return;
  }
  NodeWorkers* workers = NodeWorkers::led_by_this_thread();
  TaskRegion region(function, context, tasks, std::min<int64_t>(tasks, team.threads),
                    workers ? &workers->outer() : nullptr);
  workers ? workers->run(region) : pool->run({team, region});
  region.rethrow();
}

void run_on_nodes(const Team& team, TaskFunction function, const void* context) {
  if (TaskRegion::is_in_task()) return run_tasks(team, team.nodes.size(), function, context);
  NodeRegion region(function, context, team);
  pool->run({team, region});
  region.rethrow();
}

void stop_if_interrupted() {
  if (current_check && current_check->wants_to_stop()) throw Interrupted{};
}

void avoid_host_team() { may_use_host_team = false; }

void dismiss_host_team() { HostTeam().dismiss(); }

}  // namespace kt
