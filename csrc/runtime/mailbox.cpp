#include "runtime/mailbox.h"

#include <bit>

#include "runtime/check.h"

namespace kt {

int32_t Mailbox::add_layer(std::shared_ptr<const ExpertsBackend> experts) {
  check(experts != nullptr, "the experts are missing");
  check_equal("the experts' hidden size", experts->hidden_size(), buffers_.hidden_size);
  const std::lock_guard lock(layers_mutex_);
  layers_.push_back(std::move(experts));
  return layers_.size() - 1;
}

void Mailbox::answer() {
  copy_job();
  const int64_t width = buffers_.hidden_size;
  if (chooses_any(immediate_ids_)) {
    forward(immediate_ids_, buffers_.result);
  } else {
    std::fill_n(buffers_.result, tokens_ * width, 0.0f);
  }
  if (carried_.empty()) return;
  check_equal("the number of tokens after a deferral", tokens_, carried_.size() / width);
  cpu_.for_each_row(tokens_, width, [&](int64_t token) {
    cpu_.target.add_scaled(&carried_[token * width], 1.0f, width, buffers_.result + token * width);
  });
  carried_.clear();
}

void Mailbox::answer_with_zeros() noexcept {
  const int64_t tokens = std::clamp<int64_t>(buffers_.header->tokens, 0, buffers_.max_tokens);
  std::fill_n(buffers_.result, tokens * buffers_.hidden_size, 0.0f);
}

void Mailbox::compute_deferred() {
  if (!chooses_any(deferred_ids_)) return;
  carried_.resize(tokens_ * buffers_.hidden_size);
  forward(deferred_ids_, carried_.data());
}

void Mailbox::copy_job() {
  const JobHeader header = *buffers_.header;
  check_below("the number of tokens", header.tokens, buffers_.max_tokens + 1);
  {
    const std::lock_guard lock(layers_mutex_);
    check_below("layer", header.layer, layers_.size());
    experts_ = layers_[header.layer].get();
  }
  tokens_ = header.tokens;
  const int64_t choices = tokens_ * buffers_.top_k, width = buffers_.hidden_size;
  weights_.assign(buffers_.weights, buffers_.weights + choices);
  immediate_ids_.assign(buffers_.ids, buffers_.ids + choices);
  deferred_ids_.assign(choices, experts_->count());
  if (header.deferred > 0) defer_lightest(header.deferred);

  if (std::ssize(hidden_) < tokens_ * width) hidden_.resize(tokens_ * width);
  cpu_.for_each_row(tokens_, width, [&](int64_t token) {
    const uint16_t* row = buffers_.hidden + token * width;
    std::transform(row, row + width, &hidden_[token * width],
                   [](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
  });
}

// Of two equal weights, the later choice counts as the lighter.
void Mailbox::defer_lightest(int64_t count) {
  for_each_piece({0, std::ssize(weights_)}, buffers_.top_k, [&](Range choices) {
    for (int64_t i = choices.begin; i < choices.end; ++i) {
      int64_t lighter = 0;
      for (int64_t j = choices.begin; j < choices.end; ++j) {
        lighter += weights_[j] < weights_[i] || (weights_[j] == weights_[i] && j > i);
      }
      if (lighter < count) std::swap(immediate_ids_[i], deferred_ids_[i]);
    }
  });
}

bool Mailbox::chooses_any(const std::vector<int64_t>& ids) const {
  return std::ranges::any_of(ids, [&](int64_t id) { return id != experts_->count(); });
}

void Mailbox::forward(const std::vector<int64_t>& ids, float* out) const {
  experts_->forward(cpu_, {hidden_.data(), ids.data(), weights_.data(), tokens_, buffers_.top_k}, out);
}

}  // namespace kt
