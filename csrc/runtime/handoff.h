// A thread that answers a mailbox whenever a GPU's stream asks, with no help from the thread that fills the stream.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#include "runtime/cuda_driver.h"
#include "runtime/mailbox.h"

namespace kt {

enum class Signalling { kFlags, kCallbacks };

using Flag = std::atomic<uint32_t>;

// One job, with two flags in pinned memory:
//   the stream: fills the mailbox and lowers `done`; raises `request`; does other work; waits for `done`
//   the worker: waits for `request` and lowers it; answers; raises `done`; computes what was deferred
// Every job writes the same values, so a graph can replay them. A stream may get to its last wait after the worker is
// gone, so that wait refers to nothing but `done`.
class Handoff {
 public:
  Handoff(std::shared_ptr<Mailbox> mailbox, Flag& request, Flag& done, Signalling signalling,
          const std::string& driver_library);
  ~Handoff();

  // A forked child has no worker, and perhaps a held lock. It may neither use nor destroy this.
  bool is_inherited() const;

  void enqueue_request(Stream stream) const;
  void enqueue_wait(Stream stream) const;

  // The worker looks for requests only while some are expected, and sleeps otherwise.
  void expect(int64_t jobs, Stream stream);

  // The expected jobs get zeros, at once.
  void abandon() { is_abandoned_ = true; }

  // Sleeps until the expected jobs are done or can no longer come, makes a clean start, and throws the first failure.
  // If it is interrupted, it abandons them and has to be called again.
  void finish();

 private:
  void serve();
  bool await_request();
  void run_job();
  void await_jobs(std::unique_lock<std::mutex>& lock);

  const std::shared_ptr<Mailbox> mailbox_;
  Flag &request_, &done_;
  const Signalling signalling_;
  const CudaDriver driver_;
  DeviceAddress request_address_{}, done_address_{};
  const pid_t process_;

  std::mutex mutex_;
  std::condition_variable has_jobs_, has_finished_;
  Stream stream_{};
  bool is_stopping_ = false;
  std::atomic<int64_t> expected_{0};  // changed under the mutex
  std::atomic<bool> is_working_{false}, is_abandoned_{false};
  std::exception_ptr failure_;  // the worker's while it works, else under the mutex
  std::thread worker_;
};

}  // namespace kt
