// The process's one pool of compute threads.
#pragma once

#include <chrono>
#include <cstdint>

namespace kt {

constexpr int kMaxThreads = 1024;

using TaskFunction = void (*)(const void* context, int64_t task);

void run_tasks(int threads, int64_t tasks, TaskFunction function, const void* context);

struct Interrupted {};

// While it exists, its thread asks `should_stop` between tasks, a few times a second. If the answer is yes, the tasks
// that have not started are dropped, and parallel_for throws Interrupted.
class Watch {
 public:
  explicit Watch(bool (*should_stop)());
  ~Watch();
  Watch(const Watch&) = delete;

  bool wants_to_stop() const;

 private:
  bool (*should_stop_)();
  const Watch* outer_;
  mutable std::chrono::steady_clock::time_point next_question_;
};

// For a thread that waits instead of running tasks: throws Interrupted if its Watch says so.
void stop_if_interrupted();

// The calling thread's jobs will run on our own threads. OpenMP would give it a second team, and with more threads than
// cores libgomp stops spinning, which slows every team.
void avoid_host_team();

// Ends the calling thread's OpenMP team, which a forked child would wait for forever. It restarts when needed.
void dismiss_host_team();

// Calls body(0) ... body(tasks - 1) on up to `threads` threads, the caller among them, and returns when all are done.
// Tasks start roughly in order. Callers on several threads take turns. If one throws, the rest are
// dropped and the caller gets the exception. A parallel_for inside a task runs on that task's thread.
template <class Body>
void parallel_for(int threads, int64_t tasks, const Body& body) {
  const TaskFunction call = [](const void* context, int64_t task) { (*static_cast<const Body*>(context))(task); };
  run_tasks(threads, tasks, call, &body);
}

}  // namespace kt
