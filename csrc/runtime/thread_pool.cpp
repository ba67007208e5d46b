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

#include "runtime/jobs.h"

namespace kt {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{100};

thread_local const Watch* current_watch = nullptr;
thread_local bool may_use_host_team = true;

// A job, and where each of its threads belongs.
struct Call {
  const Team& team;
  Job& job;

  // Only now is the caller moved: a thread that it had to start would have inherited its CPUs.
  void work(int thread) const {
    const Visit visit(thread == 0 ? team.node_of(0) : nullptr);
    if (thread > 0 && thread < team.threads) settle_on(team.node_of(thread));
    job.work(thread);
  }
};

// The OpenMP threads of the host program, that is, torch's. They spin for milliseconds after each torch operation and
// would take the cores from our workers, so when they are as many as a job wants, they run it. They are pinned as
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

    const size_t helpers = call.job.threads() - 1;
    grow_to(helpers);
    board_.post(call);
    for (size_t i = 0; i < helpers && i < workers_.size(); ++i) {
      ++workers_[i].calls;
      workers_[i].calls.notify_one();
    }
    call.work(0);
    board_.close();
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
      board_.join(number);
    }
  }

  const HostTeam host_team_{};
  std::mutex turn_;
  std::deque<Worker> workers_;
  Board<const Call> board_;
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

void run_tasks(const Team& team, int64_t tasks, TaskFunction function, const void* context) {
  if (TaskJob::is_in_task() || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) function(context, task);
    return;
  }
  Crew* crew = Crew::led_by_this_thread();
  TaskJob job(function, context, tasks, std::min<int64_t>(tasks, team.threads), crew ? &crew->outer() : nullptr);
  crew ? crew->run(job) : pool->run({team, job});
  job.rethrow();
}

void run_on_nodes(const Team& team, TaskFunction function, const void* context) {
  if (TaskJob::is_in_task()) return run_tasks(team, team.nodes.size(), function, context);
  NodeJob job(function, context, team);
  pool->run({team, job});
  job.rethrow();
}

void stop_if_interrupted() {
  if (current_watch && current_watch->wants_to_stop()) throw Interrupted{};
}

void avoid_host_team() { may_use_host_team = false; }

void dismiss_host_team() { HostTeam().dismiss(); }

}  // namespace kt
