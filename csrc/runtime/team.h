// The threads of a parallel region, and the NUMA nodes that they run on.
#pragma once

#include <span>
#include <vector>

namespace kt {

struct Node {
  int id;                 // the system's
  int threads;            // none, if there are fewer threads than nodes
  std::vector<int> cpus;  // in order. Within them the system places the threads, and so can avoid other programs.
  int cores;              // that the process may use. Weights are divided by these, and never by `threads`.
};

// Threads are numbered node by node. Without nodes, they run anywhere.
struct Team {
  int threads;
  std::span<const Node> nodes = {};

  const Node* node_of(int thread) const;
};

// Pins a worker to the node until it is pinned elsewhere. Null gives it back the CPUs that it began with.
void pin_to_node(const Node* node);

// Brings a thread that is only lent to us to the node, if it is elsewhere, and afterwards gives it back its own CPUs.
// The system then leaves it where it is, so this seldom costs a system call.
class ScopedAffinity {
 public:
  explicit ScopedAffinity(const Node* node);
  ~ScopedAffinity();
  ScopedAffinity(const ScopedAffinity&) = delete;

 private:
  std::vector<int> own_cpus_;
};

}  // namespace kt
