// The experts' activation function.
#pragma once

#include "kernels/target.h"
#include "simd/vectors.h"

namespace kt {

// e^x = 2^n * e^r with |r| <= ln(2) / 2, where a Taylor series of degree 7 is exact to fp32.
template <class Isa>
KT_INLINE typename Isa::Floats exponential(typename Isa::Floats x) {
  using Floats = typename Isa::Floats;
  constexpr float kLog2E = 1.44269504f;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // n * kLn2High is exact
  constexpr float kTaylor[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 1 / 2.0f, 1, 1};

  x = Isa::at_least(Isa::at_most(x, 87), -87);
  const auto n = Isa::round(x * kLog2E);
  const Floats r = x - Isa::to_floats(n) * kLn2High - Isa::to_floats(n) * kLn2Low;
  Floats series = Isa::splat(1 / 5040.0f);
  for (const float coefficient : kTaylor) series = Isa::multiply_add(series, r, Isa::splat(coefficient));
  return series * Floats((typename Isa::Words(n) + 127) << 23);
}

template <class Isa>
void apply_gating(const Gating& shared_gating, float* gate, const float* up, int count) {
  const Gating gating = shared_gating;  // a copy cannot alias `gate`
  for (int i = 0; i < count; i += Isa::kLanes) {
    const auto g = Isa::at_most(Isa::load_floats(gate + i), gating.gate_limit);
    const auto u = Isa::at_least(Isa::at_most(Isa::load_floats(up + i), gating.up_limit), -gating.up_limit);
    const auto activated = g / (1.0f + exponential<Isa>(-g * (gating.alpha + gating.cubic * g * g)));
    Isa::store_floats(gate + i, Isa::at_most(activated, gating.activated_limit) * (u + gating.up_offset));
  }
}

}  // namespace kt
