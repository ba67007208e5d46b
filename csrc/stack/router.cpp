#include "stack/router.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace kt {
namespace {

// The places of the `wanted` greatest values, greatest first. Ties go to the earlier one.
void choose_best(const float* values, int64_t count, int64_t wanted, int64_t* places) {
  for (int64_t i = 0; i < count; ++i) {
    int64_t rank = std::min(i, wanted);
    for (; rank > 0 && values[i] > values[places[rank - 1]]; --rank) {
      if (rank < wanted) places[rank] = places[rank - 1];
    }
    if (rank < wanted) places[rank] = i;
  }
}

float score_of(float logit, float peak, Scoring scoring) {
  if (scoring == Scoring::kSoftmax) return std::exp(logit - peak);
  if (scoring == Scoring::kSigmoid) return 1 / (1 + std::exp(-logit));
  return std::sqrt(logit > 20 ? logit : std::log1p(std::exp(logit)));
}

}  // namespace

void Router::choose(const float* scores, float unit, int64_t experts, int64_t* ids) const {
  thread_local std::vector<float> kept_merits;  // so that a token allocates nothing
  kept_merits.assign(experts + groups, 0);
  float *merits = kept_merits.data(), *group_merits = merits + experts;
  for (int64_t i = 0; i < experts; ++i) merits[i] = scores[i] * unit + (bias ? bias[i] : 0);
  if (top_groups < groups) {
    const int64_t size = experts / groups;
    thread_local std::vector<int64_t> best;
    best.resize(std::max(groups, group_votes));
    for (int64_t group = 0; group < groups; ++group) {
      choose_best(&merits[group * size], size, group_votes, best.data());
      for (int64_t vote = 0; vote < group_votes; ++vote) group_merits[group] += merits[group * size + best[vote]];
    }
    choose_best(group_merits, groups, groups, best.data());
    for (int64_t rank = top_groups; rank < groups; ++rank) std::fill_n(&merits[best[rank] * size], size, -INFINITY);
  }
  choose_best(merits, experts, top_k, ids);
}

void Router::route(float* logits, int64_t experts, const int64_t* given, int64_t* ids, float* weights) const {
  float* scores = logits;
  const float peak = *std::max_element(logits, logits + experts);
  for (int64_t i = 0; i < experts; ++i) scores[i] = score_of(logits[i], peak, scoring);
  const float total = std::reduce(scores, scores + experts);
  const float unit = scoring == Scoring::kSoftmax ? 1 / total : 1 + 0 * total;
  if (given) {
    std::copy_n(given, top_k, ids);
  } else {
    choose(scores, unit, experts, ids);
  }

  for (int64_t i = 0; i < top_k; ++i) weights[i] = scores[ids[i]] * unit;
  const float factor = normalizes ? scale / (std::reduce(weights, weights + top_k) + 1e-20f) : scale;
  for (int64_t i = 0; i < top_k; ++i) weights[i] *= factor * (expert_scales ? expert_scales[ids[i]] : 1);
}

}  // namespace kt
