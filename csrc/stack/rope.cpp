#include "stack/rope.h"

#include <cmath>
#include <vector>

namespace kt {

void Rope::tables(float position, float* cos, float* sin) const {
  for (const float frequency : inverse_frequencies) {
    const float angle = position * frequency;
    *cos++ = std::cos(angle) * scale;
    *sin++ = std::sin(angle) * scale;
  }
}

void apply_rope(const Target& target, float* values, int64_t pairs, Pairing pairing, const float* cos, const float* sin,
                bool is_inverse) {
  if (pairing == Pairing::kHalves) {  // with its halves swapped, a pair turns the other way
    return target.rotate(values + is_inverse * pairs, values + !is_inverse * pairs, cos, sin, pairs);
  }
  thread_local std::vector<float> kept;  // so that a head allocates nothing
  kept.assign(values, values + 2 * pairs);
  const float *before = kept.data(), sign = is_inverse ? -1 : 1;
  const bool to_halves = pairing == Pairing::kNeighboursToHalves;
  for (int64_t i = 0; i < pairs; ++i) {
    const float x = before[2 * i], y = before[2 * i + 1], sine = sign * sin[i];
    values[to_halves ? i : 2 * i] = x * cos[i] - y * sine;
    values[to_halves ? i + pairs : 2 * i + 1] = y * cos[i] + x * sine;
  }
}

}  // namespace kt
