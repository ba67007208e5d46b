#include "runtime/thread_pool.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace kt {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{100};

thread_local const Watch* current_watch = nullptr;
thread_local bool is_in_task = false;
thread_local bool may_use_host_team = true;

// Thread i owns tasks i, i + threads and so on. So no counter is shared until a thread runs out and helps others.
class Job {
 public:
  Job(TaskFunction function, const void* context, int64_t tasks, int threads)
      : function_(function), context_(context), tasks_(tasks), threads_(threads), queues_(threads) {}

  int threads() const { return threads_; }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

  // Thread 0 is the caller. It looks into every queue, since another thread may never arrive.
  void work(int thread) {
    constexpr int kNeighbours = 8;
    if (thread >= threads_) return;
    const Watch* watch = thread == 0 ? current_watch : nullptr;
    is_in_task = true;
    for (int i = 0; i < threads_ && (thread == 0 || i < kNeighbours); ++i) {
      const int owner = (thread + i) % threads_;
      for (int64_t task; (task = take(owner)) < tasks_ && !stopped_.load(std::memory_order_relaxed);) {
        try {
          function_(context_, task);
          if (watch && watch->wants_to_stop()) throw Interrupted{};
        } catch (...) {
          if (!stopped_.exchange(true)) failure_ = std::current_exception();
        }
      }
    }
    is_in_task = false;
  }

 private:
  struct alignas(64) Queue {
    std::atomic<int64_t> taken{0};
  };

  int64_t take(int owner) {
    std::atomic<int64_t>& taken = queues_[owner].taken;
    if (owner + taken.load(std::memory_order_relaxed) * threads_ >= tasks_) return tasks_;
    return owner + taken.fetch_add(1, std::memory_order_relaxed) * threads_;
  }

  const TaskFunction function_;
  const void* const context_;
  const int64_t tasks_;
  const int threads_;
  std::vector<Queue> queues_;
  std::atomic<bool> stopped_{false};
  std::exception_ptr failure_;
};

// The OpenMP threads of the host program, that is, torch's. They spin for milliseconds after each torch operation and
// would take the cores from our workers, so when they are as many as a job wants, they run it.
class HostTeam {
 public:
  bool has_size(int threads) const { return start_ && size_ && number_ && pause_ && size_() == threads; }

  void run(Job& job) const {
    using Shared = std::pair<Job*, int (*)()>;
    Shared shared{&job, number_};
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
  void run(int threads, Job& job) {
    const std::lock_guard lock(turn_);
    if (may_use_host_team && host_team_.has_size(threads)) return host_team_.run(job);

    const size_t helpers = job.threads() - 1;
    grow_to(helpers);
    job_ = &job;
    for (size_t i = 0; i < helpers && i < workers_.size(); ++i) {
      ++workers_[i].calls;
      workers_[i].calls.notify_one();
    }
    job.work(0);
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
      const int number = workers_.size() + 1;
      try {
        std::thread(&ThreadPool::serve, this, &workers_.emplace_back(), number).detach();
      } catch (const std::system_error&) {  // at the limit on threads, the job runs on those that exist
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
      ++joined_;
      if (Job* job = job_) job->work(number);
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

Watch::Watch(bool (*should_stop)())
    : should_stop_(should_stop),
      outer_(current_watch),
      next_question_(std::chrono::steady_clock::now() + kWatchInterval) {
  current_watch = this;
}

Watch::~Watch() { current_watch = outer_; }

bool Watch::wants_to_stop() const {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_question_) return false;
  next_question_ = now + kWatchInterval;
  return should_stop_();
}

void run_tasks(int threads, int64_t tasks, TaskFunction function, const void* context) {
  if (is_in_task || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) function(context, task);
    return;
  }
  Job job(function, context, tasks, tasks < threads ? tasks : threads);
  if (threads == 1) {
    job.work(0);
  } else {
    pool->run(threads, job);
  }
  job.rethrow();
}

void stop_if_interrupted() {
  if (current_watch && current_watch->wants_to_stop()) throw Interrupted{};
}

void avoid_host_team() { may_use_host_team = false; }

void dismiss_host_team() { HostTeam().dismiss(); }

}  // namespace kt
