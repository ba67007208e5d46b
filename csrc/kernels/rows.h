// What is done to one row of activations at a time. The plain loops are here to be vectorized for each instruction set.
#pragma once

#include "kernels/target.h"
#include "simd/vectors.h"

namespace kt {

// Calls body(first, count) for each vector of `size` floats. `count` is a constant for all but a last, short one.
template <class Isa, class Body>
KT_INLINE void for_each_vector(int size, const Body& body) {
  int i = 0;
  for (; i + Isa::kLanes <= size; i += Isa::kLanes) body(i, Isa::kLanes);
  if (i < size) body(i, size - i);
}

// Lanes from `count` on are zero.
template <class Isa>
KT_INLINE typename Isa::Floats load_some(const float* source, int count) {
  if (count >= Isa::kLanes) return Isa::load_floats(source);
  float lanes[Isa::kLanes] = {};
  std::memcpy(lanes, source, count * sizeof(float));
  return Isa::load_floats(lanes);
}

template <class Isa>
KT_INLINE void store_some(float* target, typename Isa::Floats values, int count) {
  if (count >= Isa::kLanes) return Isa::store_floats(target, values);
  float lanes[Isa::kLanes];
  Isa::store_floats(lanes, values);
  std::memcpy(target, lanes, count * sizeof(float));
}

// 2^x = 2^n * 2^r with |r| <= 1/2, where a polynomial of degree 6 is exact to fp32. For |x| <= 126, or a NaN.
template <class Isa>
KT_INLINE typename Isa::Floats power_of_two(typename Isa::Floats x) {
  using Floats = typename Isa::Floats;
  constexpr float kCoefficients[] = {0.00133908769f, 0.00961805666f, 0.0555035708f, 0.240226509f, 0.693147188f, 1};
  const Floats rounded = x + 0x1.8p23f;  // n is in its low bits
  const Floats r = x - (rounded - 0x1.8p23f);
  Floats series = Isa::splat(0.000154614516f);
  for (const float coefficient : kCoefficients) series = Isa::multiply_add(series, r, Isa::splat(coefficient));
  return series * Floats((typename Isa::Words(rounded) + 127) << 23);
}

template <class Isa>
KT_INLINE typename Isa::Floats sigmoid(typename Isa::Floats x) {
  return 1.0f / (1.0f + power_of_two<Isa>(Isa::at_least(Isa::at_most(x * -kLog2E, 125), -125)));
}

template <class Isa>
void multiply_by_gate(float* values, const float* logits, int size, bool is_sigmoid) {
  for_each_vector<Isa>(size, [&](int i, int count) __attribute__((always_inline)) {
    const auto x = load_some<Isa>(logits + i, count), factor = is_sigmoid ? sigmoid<Isa>(x) : x * sigmoid<Isa>(x);
    store_some<Isa>(values + i, load_some<Isa>(values + i, count) * factor, count);
  });
}

template <class Isa>
void apply_gating(const Gating& shared_gating, float* gate, const float* up, int count) {
  const Gating gating = shared_gating;  // a copy cannot alias `gate`
  const float alpha = -gating.alpha * kLog2E, cubic = -gating.cubic * kLog2E;
  for (int i = 0; i < count; i += Isa::kLanes) {
    const auto g = Isa::at_least(Isa::at_most(Isa::load_floats(gate + i), gating.gate_limit), gating.gate_floor);
    const auto u = Isa::at_least(Isa::at_most(Isa::load_floats(up + i), gating.up_limit), -gating.up_limit);
    const auto exponent = Isa::at_least(Isa::at_most(g * (alpha + cubic * g * g), 125), -125);
    const auto activated = g / (1.0f + power_of_two<Isa>(exponent));
    Isa::store_floats(gate + i, Isa::at_most(activated, gating.activated_limit) * (u + gating.up_offset));
  }
}

template <class Isa>
void normalize(const float* values, const Norm& norm, int count, float* out) {
  typename Isa::Floats squares[2] = {};
  int i = 0;
  for (; i + 2 * Isa::kLanes <= count; i += 2 * Isa::kLanes) {
    for (int j = 0; j < 2; ++j) {
      const auto value = Isa::load_floats(values + i + j * Isa::kLanes);
      squares[j] = Isa::multiply_add(value, value, squares[j]);
    }
  }
  float total = Isa::sum(squares[0] + squares[1])[0];
  for (; i < count; ++i) total += values[i] * values[i];
  const float factor = 1 / __builtin_sqrtf(total / count + norm.epsilon), offset = norm.offset;
  const float* weights = norm.weights;
  for (i = 0; i < count; ++i) out[i] = values[i] * factor * (weights[i] + offset);
}

template <class Isa>
void rotate(float* __restrict first, float* __restrict second, const float* cos, const float* sin, int count) {
  for (int i = 0; i < count; ++i) {
    const float x = first[i], y = second[i];
    first[i] = x * cos[i] - y * sin[i];
    second[i] = y * cos[i] + x * sin[i];
  }
}

template <class Isa>
void add_scaled(const float* values, float factor, int64_t count, float* sums) {
  for (int64_t i = 0; i < count; ++i) sums[i] += factor * values[i];
}

template <class Isa, class From, class To>
void convert(const From* values, int count, To* out) {
  for (int i = 0; i < count; i += Isa::kLanes) Isa::store_floats(out + i, Isa::load_floats(values + i));
}

}  // namespace kt
