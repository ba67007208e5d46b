// The process's one pool of compute threads.
#pragma once

#include <cstdint>

namespace kt {

constexpr int kMaxThreads = 1024;

using TaskFunction = void (*)(const void* context, int64_t task) noexcept;

void run_tasks(int threads, int64_t tasks, TaskFunction function, const void* context);

// Ends the calling thread's OpenMP team, which a forked child would wait for forever. It restarts when needed.
void prepare_to_fork();

// Calls body(0) ... body(tasks - 1) on up to `threads` threads, the caller among them, and returns when all are done.
// Tasks start in order. Callers on several threads take turns. `body` must neither throw nor call parallel_for.
template <class Body>
void parallel_for(int threads, int64_t tasks, const Body& body) {
  const TaskFunction call = [](const void* context, int64_t task) noexcept {
    (*static_cast<const Body*>(context))(task);
  };
  run_tasks(threads, tasks, call, &body);
}

}  // namespace kt
