#include "runtime/thread_pool.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

namespace kt {
namespace {

struct Job {
  TaskFunction function;
  const void* context;
  int64_t tasks;
  alignas(64) std::atomic<int64_t> next_task{0};

  void work() {
    for (int64_t task; (task = next_task.fetch_add(1, std::memory_order_relaxed)) < tasks;) function(context, task);
  }
};

// The OpenMP threads of the host program, that is, torch's. They spin for milliseconds after each torch operation and
// would take the cores from our workers, so when they are as many as a job wants, they run it.
class HostTeam {
 public:
  bool has_size(int threads) const { return start_ && size_ && pause_ && size_() == threads; }

  void run(Job& job) const {
    start_([](void* shared) { static_cast<Job*>(shared)->work(); }, &job, 0, 0);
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
  int (*pause_)(int) = find<int(int)>("omp_pause_resource_all");
};

class ThreadPool {
 public:
  void run(int threads, Job& job) {
    const std::lock_guard lock(turn_);
    if (host_team_.has_size(threads)) return host_team_.run(job);

    const size_t helpers = (job.tasks < threads ? job.tasks : threads) - 1;
    grow_to(helpers);
    job_ = &job;
    for (size_t i = 0; i < helpers && i < workers_.size(); ++i) {
      ++workers_[i].calls;
      workers_[i].calls.notify_one();
    }
    job.work();
    // A worker that wakes late finds no job, so only those that have joined are waited for.
    job_ = nullptr;
    while (joined_ > 0) std::this_thread::yield();
  }

 private:
  struct alignas(64) Worker {
    std::atomic<uint32_t> calls{0};
  };

  // Long enough to bridge the Python between two layers' calls, and short enough to count as idle.
  static constexpr std::chrono::microseconds kSpinTime{1000};

  void grow_to(size_t count) {
    while (workers_.size() < count) {
      try {
        std::thread(&ThreadPool::serve, this, &workers_.emplace_back()).detach();
      } catch (const std::system_error&) {  // at the limit on threads, the job runs on those that exist
        return workers_.pop_back();
      }
    }
  }

  void serve(Worker* worker) {
    for (uint32_t answered = 0;;) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (worker->calls == answered && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      worker->calls.wait(answered);
      answered = worker->calls;
      ++joined_;
      if (Job* job = job_) job->work();
      --joined_;
    }
  }

  const HostTeam host_team_{};
  std::mutex turn_;
  std::deque<Worker> workers_;
  alignas(64) std::atomic<Job*> job_{nullptr};
  alignas(64) std::atomic<int> joined_{0};
};

// Never destroyed, so that workers may outlive main(). A forked child has none of the threads and perhaps a held
// lock, so it abandons the pool for a new one.
ThreadPool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new ThreadPool; });
  return new ThreadPool;
}();

}  // namespace

void run_tasks(int threads, int64_t tasks, TaskFunction function, const void* context) {
  Job job{function, context, tasks};
  if (threads <= 1 || tasks <= 1) return job.work();
  pool->run(threads, job);
}

void prepare_to_fork() { HostTeam().dismiss(); }

}  // namespace kt
