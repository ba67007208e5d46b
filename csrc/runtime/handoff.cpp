#include "runtime/handoff.h"

#include <unistd.h>

#include <utility>

namespace kt {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kWorkerSpinTime = 2ms;  // longer than a GPU takes between two layers' experts, when it decodes
constexpr auto kWorkerNap = 50us;
constexpr auto kCallbackSpinTime = 50us;  // short, because the experts need the core
constexpr auto kQueryInterval = 50ms;

void raise_flag(void* flag) { static_cast<Flag*>(flag)->store(1); }

void await_flag(void* address) {
  const Flag& flag = *static_cast<Flag*>(address);
  for (const auto deadline = Clock::now() + kCallbackSpinTime; !flag && Clock::now() < deadline;) continue;
  flag.wait(0);
}

}  // namespace

Handoff::Handoff(std::shared_ptr<Mailbox> mailbox, Flag& request, Flag& done, Signalling signalling,
                 const std::string& driver_library)
    : mailbox_(std::move(mailbox)),
      request_(request),
      done_(done),
      signalling_(signalling),
      driver_(driver_library, signalling == Signalling::kFlags ? CudaDriver::Feature::kStreamMemory
                                                               : CudaDriver::Feature::kHostFunctions),
      process_(getpid()) {
  if (signalling == Signalling::kFlags) {
    request_address_ = driver_.address_of(&request);
    done_address_ = driver_.address_of(&done);
  }
  worker_ = std::thread(&Handoff::serve, this);
}

Handoff::~Handoff() {
  const InterruptCheck uninterrupted([] { return false; });
  abandon();
  std::unique_lock lock(mutex_);
  await_jobs(lock);  // or the stream would wait forever
  is_stopping_ = true;
  lock.unlock();
  has_jobs_.notify_one();
  worker_.join();
}

bool Handoff::is_inherited() const { return getpid() != process_; }

void Handoff::enqueue_request(Stream stream) const {
  if (signalling_ == Signalling::kFlags) return driver_.enqueue_write(stream, request_address_, 1);
  driver_.enqueue_call(stream, raise_flag, &request_);
}

void Handoff::enqueue_wait(Stream stream) const {
  if (signalling_ == Signalling::kFlags) return driver_.enqueue_wait(stream, done_address_, 1);
  driver_.enqueue_call(stream, await_flag, &done_);
}

void Handoff::expect(int64_t jobs, Stream stream) {
  {
    const std::lock_guard lock(mutex_);
    expected_ += jobs;
    stream_ = stream;
  }
  has_jobs_.notify_one();
}

void Handoff::finish() {
  if (is_inherited()) throw std::runtime_error("a model on a GPU cannot be used in a forked process");
  std::unique_lock lock(mutex_);
  try {
    await_jobs(lock);
  } catch (const Interrupted&) {
    abandon();
    throw;
  }
  mailbox_->forget_deferred();
  const std::exception_ptr failure = std::exchange(failure_, nullptr);
  if (!is_abandoned_.exchange(false) && failure) std::rethrow_exception(failure);
}

void Handoff::await_jobs(std::unique_lock<std::mutex>& lock) {
  while (!has_finished_.wait_for(lock, kQueryInterval, [&] { return expected_ == 0; })) {
    const Stream stream = stream_;
    lock.unlock();
    stop_if_interrupted();
    std::exception_ptr dead_end;
    try {
      if (driver_.is_idle(stream)) throw std::runtime_error("the GPU did not send the CPU experts all of their work");
    } catch (const std::runtime_error&) {
      dead_end = std::current_exception();
    }
    lock.lock();
    // In this order: the worker says that it works before it lowers the request.
    if (dead_end && expected_ > 0 && !request_ && !is_working_) {
      expected_ = 0;
      if (!failure_) failure_ = dead_end;
    }
  }
}

void Handoff::serve() {
  avoid_host_team();
  std::unique_lock lock(mutex_);
  while (true) {
    has_jobs_.wait(lock, [&] { return expected_ > 0 || is_stopping_; });
    if (is_stopping_) return;
    lock.unlock();
    const bool is_requested = await_request();
    if (is_requested) run_job();
    lock.lock();
    is_working_ = false;
    if (is_requested && expected_ > 0 && --expected_ == 0) has_finished_.notify_all();
  }
}

bool Handoff::await_request() {
  for (const auto deadline = Clock::now() + kWorkerSpinTime; !request_;) {
    if (expected_ == 0) return false;
    Clock::now() < deadline ? std::this_thread::yield() : std::this_thread::sleep_for(kWorkerNap);
  }
  is_working_ = true;
  request_ = 0;
  return true;
}

// The stream's wait has no time limit, so `done` is raised whatever happens.
void Handoff::run_job() {
  const auto attempt = [&](void (Mailbox::*step)()) {
    if (failure_ || is_abandoned_) return false;
    try {
      (*mailbox_.*step)();
    } catch (...) {
      failure_ = std::current_exception();
    }
    return !failure_;
  };
  if (!attempt(&Mailbox::answer)) mailbox_->answer_with_zeros();
  done_ = 1;
  done_.notify_all();
  attempt(&Mailbox::compute_deferred);
}

}  // namespace kt
