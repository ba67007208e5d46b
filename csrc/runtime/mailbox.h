// The pinned memory in which a GPU leaves work for the CPU experts, and the arithmetic that answers it.
#pragma once

#include <mutex>
#include <vector>

#include "runtime/experts_backend.h"

namespace kt {

// The GPU writes this beside the inputs, so it keeps in step with them however far the host runs ahead.
struct JobHeader {
  int32_t layer, tokens, deferred;
};

struct MailboxBuffers {
  const JobHeader* header;
  const uint16_t* hidden;  // bf16 [max_tokens][hidden_size]
  const int32_t* ids;      // [max_tokens][top_k]
  const float* weights;    // [max_tokens][top_k]
  float* result;           // [max_tokens][hidden_size]
  int64_t max_tokens, hidden_size, top_k;
};

// One thread at a time may work on it; `add_layer` is safe beside that.
class Mailbox {
 public:
  Mailbox(const Cpu& cpu, const MailboxBuffers& buffers) : cpu_(cpu), buffers_(buffers) {}

  // Returns the number by which headers name these experts.
  int32_t add_layer(std::shared_ptr<const ExpertsBackend> experts);

  // The result is the sum of the job's immediate choices and of the last job's deferred ones.
  void answer();
  void answer_with_zeros() noexcept;

  // Follows `answer`. It touches no buffer, so the GPU may already be writing the next job.
  void compute_deferred();
  void forget_deferred() { carried_.clear(); }

 private:
  void copy_job();
  void defer_lightest(int64_t count);
  bool chooses_any(const std::vector<int64_t>& ids) const;
  void forward(const std::vector<int64_t>& ids, float* out) const;

  const Cpu cpu_;
  const MailboxBuffers buffers_;
  std::mutex layers_mutex_;
  std::vector<std::shared_ptr<const ExpertsBackend>> layers_;

  // The current job. A choice is in one list of ids, and is "no expert" in the other.
  const ExpertsBackend* experts_ = nullptr;
  int64_t tokens_ = 0;
  std::vector<float> hidden_, weights_;
  std::vector<int64_t> immediate_ids_, deferred_ids_;

  std::vector<float> carried_;  // empty, or the deferred sum [tokens][hidden_size]
};

}  // namespace kt
