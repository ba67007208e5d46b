// What every instruction set shares, in GCC's and Clang's vector extensions.
//
// An instruction set derives from Vectors and adds: kName, kIntegerTokens and kFloatTokens (how many tokens fit its
// registers), multiply_add, the loads that widen, store_int8, look_up, gather and Dot.
#pragma once

#include "formats/tile.h"

namespace kt {

template <class Element, int Bytes>
struct VectorOf {
  typedef Element Type __attribute__((vector_size(Bytes)));
};

// `Isa` keeps each instruction set's copies of these functions apart at link time.
template <class Isa, int Lanes>
struct Vectors {
  static constexpr int kLanes = Lanes;
  static constexpr int kParts = kPanelRows / Lanes;  // vectors across a panel

  using Floats = typename VectorOf<float, 4 * Lanes>::Type;
  using Ints = typename VectorOf<int32_t, 4 * Lanes>::Type;
  using Words = typename VectorOf<uint32_t, 4 * Lanes>::Type;
  using Shorts = typename VectorOf<uint16_t, 4 * Lanes>::Type;

  template <class Vector>
  KT_INLINE static Vector load(const void* source) {
    Vector vector;
    std::memcpy(&vector, source, sizeof vector);
    return vector;
  }

  KT_INLINE static Words load_words(const uint32_t* source) { return load<Words>(source); }
  KT_INLINE static Floats load_floats(const float* source) { return load<Floats>(source); }
  KT_INLINE static Floats load_floats(const Bfloat* source) {
    return Floats(Isa::load_words(reinterpret_cast<const uint16_t*>(source)) << 16);
  }
  KT_INLINE static void store_floats(float* target, Floats values) { std::memcpy(target, &values, sizeof values); }

  KT_INLINE static Floats splat(float value) { return value - Floats{}; }
  KT_INLINE static Words splat_word(const void* source) { return load<uint32_t>(source) + Words{}; }

  template <class Vector>
  KT_INLINE static Floats to_floats(Vector values) {
    return __builtin_convertvector(Ints(values), Floats);
  }

  // Both keep a NaN in `values`.
  KT_INLINE static Floats at_most(Floats values, float limit) { return splat(limit) < values ? splat(limit) : values; }
  KT_INLINE static Floats at_least(Floats values, float limit) { return splat(limit) > values ? splat(limit) : values; }

  // To nearest, for magnitudes under 2^22: the addition pushes the fraction out of the mantissa.
  KT_INLINE static Ints round(Floats values) { return Ints(values + 0x1.8p23f) - Ints(splat(0x1.8p23f)); }
};

// Whether a span's sum of (code - center) * activation fits the two int16 lanes that a row has. Each lane takes half
// of the columns. Partial sums may wrap around; only the final one has to fit.
constexpr bool fits_int16(int highest, int center, int columns) {
  const int reach = center > highest - center ? center : highest - center;
  return reach * 127 * (columns / 2) <= INT16_MAX;
}

}  // namespace kt
