#include "runtime/regions.h"

namespace kt {
namespace {

thread_local bool is_running_task = false;
thread_local NodeWorkers* led_workers = nullptr;

}  // namespace

bool TaskRegion::is_in_task() { return is_running_task; }

void TaskRegion::work(int thread) {
  constexpr int kNeighbours = 8;
  if (thread >= threads()) return;
  is_running_task = true;
  for (int i = 0; i < threads() && (thread == 0 || i < kNeighbours); ++i) {
    const int owner = (thread + i) % threads();
    for (int64_t task; (task = take(owner)) < tasks_ && !has_failed();) {
      attempt([&] {
        function_(context_, task);
        stop_if_interrupted();
        if (outer_ && outer_->has_failed()) throw Interrupted{};
      });
    }
  }
  is_running_task = false;
}

int64_t TaskRegion::take(int owner) {
  std::atomic<int64_t>& taken = queues_[owner].taken;
  if (owner + taken.load(std::memory_order_relaxed) * threads() >= tasks_) return tasks_;
  return owner + taken.fetch_add(1, std::memory_order_relaxed) * threads();
}

NodeWorkers* NodeWorkers::led_by_this_thread() { return led_workers; }

void NodeWorkers::run(TaskRegion& region) {
  slot_.post(region);
  ++calls_;
  region.work(0);
  slot_.close();
}

void NodeWorkers::help(int rank) {
  for (uint32_t answered = 0; !is_done_;) {
    if (calls_ == answered) {
      std::this_thread::yield();
    } else {
      answered = calls_;
      slot_.join(rank);
    }
  }
}

void NodeRegion::work(int thread) {
  if (thread >= threads()) return;
  const size_t own_node = team_.node_of(thread) - team_.nodes.data();
  const int rank = workers_[own_node].arrivals_++;
  if (rank == 0) {
    lead(own_node);
  } else {
    workers_[own_node].help(rank);
  }

  // Any thread stands in for a node that has none, and the caller for one whose threads have not come.
  for (size_t node = 0; node < workers_.size(); ++node) {
    if (thread != 0 && team_.nodes[node].threads > 0) continue;
    if (int nobody = 0; workers_[node].arrivals_.compare_exchange_strong(nobody, 1)) lead(node);
  }
}

void NodeRegion::lead(size_t node) {
  NodeWorkers& workers = workers_[node];
  workers.outer_ = this;
  led_workers = &workers;
  attempt([&] {
    const ScopedAffinity affinity(&team_.nodes[node]);
    if (!has_failed()) function_(context_, node);
  });
  led_workers = nullptr;
  workers.is_done_ = true;
}

}  // namespace kt
