#include "runtime/team.h"

#include <algorithm>

#include "runtime/system.h"

namespace kt {

const Node* Team::node_of(int thread) const {
  for (const Node& node : nodes) {
    if (thread < node.threads) return &node;
    thread -= node.threads;
  }
  return nullptr;
}

void pin_to_node(const Node* node) {
  thread_local std::vector<int> first_cpus, pinned_to;
  if (node ? node->cpus == pinned_to : pinned_to.empty()) return;
  if (pinned_to.empty()) first_cpus = os::thread_cpus();
  pinned_to = node ? node->cpus : std::vector<int>();
  os::pin_thread(node ? node->cpus : first_cpus);
}

ScopedAffinity::ScopedAffinity(const Node* node) {
  if (!node || std::ranges::binary_search(node->cpus, os::current_cpu())) return;
  own_cpus_ = os::thread_cpus();
  if (!own_cpus_.empty()) os::pin_thread(node->cpus);
}

ScopedAffinity::~ScopedAffinity() {
  if (!own_cpus_.empty()) os::pin_thread(own_cpus_);
}

}  // namespace kt
