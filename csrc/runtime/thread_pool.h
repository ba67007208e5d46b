// The process's one pool of compute threads, which divides into one for each NUMA node.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "runtime/team.h"

namespace kt {

constexpr int kMaxThreads = 1024;

using TaskFunction = void (*)(const void* context, int64_t task);

template <class Body>
void call_body(const void* context, int64_t task) {
  (*static_cast<const Body*>(context))(task);
}

void run_tasks(const Team& team, int64_t tasks, TaskFunction function, const void* context);
void run_on_nodes(const Team& team, TaskFunction function, const void* context);

struct Interrupted {};

// While it exists, its thread asks `should_stop` between tasks, a few times a second. If the answer is yes, the tasks
// that have not started are dropped, and parallel_for throws Interrupted.
class InterruptCheck {
 public:
  explicit InterruptCheck(bool (*should_stop)());
  ~InterruptCheck();
  InterruptCheck(const InterruptCheck&) = delete;

  bool wants_to_stop() const;

 private:
  bool (*should_stop_)();
  const InterruptCheck* outer_;
  mutable std::chrono::steady_clock::time_point next_check_;
};

// Throws Interrupted if the thread's InterruptCheck says so.
void stop_if_interrupted();

// The calling thread's regions will run on our own threads. OpenMP would give it a second team, and with more threads
// than cores libgomp stops spinning, which slows every team.
void avoid_host_team();

// Ends the calling thread's OpenMP team, which a forked child would wait for forever. It restarts when needed.
void dismiss_host_team();

// Calls body(0) ... body(tasks - 1) on the team's threads, the caller among them, and returns when all are done.
// Tasks start roughly in order. Callers on several threads take turns. If one throws, the rest are
// dropped and the caller gets the exception. A parallel_for inside a task runs on that task's thread.
template <class Body>
void parallel_for(const Team& team, int64_t tasks, const Body& body) {
  run_tasks(team, tasks, call_body<Body>, &body);
}

// Calls body(node, its team) for all of the team's nodes at once, each on that node. A parallel_for inside it runs on
// the node's threads alone, and waits for no other node. The team must have nodes, and this cannot be nested.
template <class Body>
void for_each_node(const Team& team, const Body& body) {
  const auto on_node = [&](int64_t node) { body(node, Team{std::max(1, team.nodes[node].threads)}); };
  run_on_nodes(team, call_body<decltype(on_node)>, &on_node);
}

}  // namespace kt
