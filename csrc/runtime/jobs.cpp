#include "runtime/jobs.h"

namespace kt {
namespace {

thread_local bool is_running_task = false;
thread_local Crew* led_crew = nullptr;

}  // namespace

bool TaskJob::is_in_task() { return is_running_task; }

void TaskJob::work(int thread) {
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

int64_t TaskJob::take(int owner) {
  std::atomic<int64_t>& taken = queues_[owner].taken;
  if (owner + taken.load(std::memory_order_relaxed) * threads() >= tasks_) return tasks_;
  return owner + taken.fetch_add(1, std::memory_order_relaxed) * threads();
}

Crew* Crew::led_by_this_thread() { return led_crew; }

void Crew::run(TaskJob& job) {
  board_.post(job);
  ++calls_;
  job.work(0);
  board_.close();
}

void Crew::help(int rank) {
  for (uint32_t answered = 0; !is_done_;) {
    if (calls_ == answered) {
      std::this_thread::yield();
    } else {
      answered = calls_;
      board_.join(rank);
    }
  }
}

void NodeJob::work(int thread) {
  if (thread >= threads()) return;
  const size_t home = team_.node_of(thread) - team_.nodes.data();
  const int rank = crews_[home].arrivals_++;
  if (rank == 0) {
    lead(home);
  } else {
    crews_[home].help(rank);
  }

  // Any thread stands in for a node that has none, and the caller for one whose threads have not come.
  for (size_t node = 0; node < crews_.size(); ++node) {
    if (thread != 0 && team_.nodes[node].threads > 0) continue;
    if (int nobody = 0; crews_[node].arrivals_.compare_exchange_strong(nobody, 1)) lead(node);
  }
}

void NodeJob::lead(size_t node) {
  Crew& crew = crews_[node];
  crew.outer_ = this;
  led_crew = &crew;
  attempt([&] {
    const Visit visit(&team_.nodes[node]);
    if (!has_failed()) function_(context_, node);
  });
  led_crew = nullptr;
  crew.is_done_ = true;
}

}  // namespace kt
