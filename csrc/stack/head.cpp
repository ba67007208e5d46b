#include "stack/head.h"

#include <atomic>
#include <cmath>
#include <stdexcept>

#include "runtime/linear.h"

namespace kt {
namespace {

constexpr int64_t kLogitsInCache = 2048;

// A bias of -inf rules a token out, so only NaN and +inf are errors. Without an early exit, the loop is vectorized.
bool are_valid(std::span<const float> logits) {
  uint32_t invalid = 0;
  for (const float logit : logits) invalid |= !(logit < INFINITY);
  return !invalid;
}

// tanh(x) = 2 sigmoid(2x) - 1
void cap_softly(const Target& target, std::span<float> logits, float cap) {
  float doubled[kLogitsInCache]{};
  std::ranges::transform(logits, doubled, [factor = 2 / cap](float logit) { return logit * factor; });
  std::ranges::fill(logits, 2 * cap);
  target.multiply_by_gate(logits.data(), doubled, logits.size(), true);
  for (float& logit : logits) logit -= cap;
}

}  // namespace

void Head::run(const Cpu& cpu, const float* hidden, int64_t rows, int64_t vocabulary, float* logits) const {
  const Projection projection{matrix.get(), 0, hidden, matrix->columns(), logits, vocabulary, bias, vocabulary};
  project(cpu, {&projection, 1}, rows);

  std::atomic<bool> is_valid = true;
  const int64_t pieces = ceil_div(vocabulary, kLogitsInCache);
  cpu.for_each_row(rows * pieces, kLogitsInCache, [&, divisor = divisor](int64_t piece) {
    const int64_t first = piece % pieces * kLogitsInCache;
    const std::span own(logits + piece / pieces * vocabulary + first, std::min(kLogitsInCache, vocabulary - first));
    if (divisor != 1) std::ranges::transform(own, own.begin(), [=](float logit) { return logit / divisor; });
    if (!are_valid(own)) is_valid = false;
    if (soft_cap) cap_softly(cpu.target, own, soft_cap);
  });
  if (!is_valid) throw std::overflow_error("a logit is not finite");
}

}  // namespace kt
