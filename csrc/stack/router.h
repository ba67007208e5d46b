// Chooses a token's experts. The routers of all supported families are settings of this one.
#pragma once

#include <cstdint>

namespace kt {

enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

struct Router {
  int64_t top_k;
  Scoring scoring;
  bool normalizes;  // the chosen weights, to a sum of 1
  float scale;      // of the weights
  // Only experts of the best `top_groups` may be chosen. A group is ranked by the sum of its best `group_votes` scores.
  int64_t groups, top_groups, group_votes;
  const float* bias;           // counts for the choice, but not for the weights; may be null
  const float* expert_scales;  // of each expert's weight, after all else; may be null

  // Overwrites the logits. The ids are valid whatever those are, and a NaN reaches the weights.
  // If the experts are `given`, the logits only weigh them.
  void route(float* logits, int64_t experts, const int64_t* given, int64_t* ids, float* weights) const;

 private:
  void choose(const float* scores, float unit, int64_t experts, int64_t* ids) const;
};

}  // namespace kt
