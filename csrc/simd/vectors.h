// What every instruction set shares, in GCC's and Clang's vector extensions.
//
// An instruction set derives from Vectors and adds: kName; how much fits its registers (kPanels, kIntegerTokens,
// kFloatTokens, kAccumulators); multiply_add; the loads that widen and the stores that narrow; look_up, any
// and Dot. avx2.h says what each does. It may also replace kCodesAreSigned, kUnrollsTile and load_quad.
#pragma once

#include <utility>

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
  static constexpr int kPanelParts = kPanelRows / Lanes;  // vectors across a panel
  static constexpr bool kCodesAreSigned = false;          // then they come to Dot with their center subtracted

  // Writing out a tile's groups makes their shifts constants. It also takes most of the time of the build.
  template <class Format>
  static constexpr bool kUnrollsTile = true;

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

  template <class Vector>
  KT_INLINE static void store(void* target, Vector vector) {
    std::memcpy(target, &vector, sizeof vector);
  }

  KT_INLINE static Words load_words(const uint32_t* source) { return load<Words>(source); }
  KT_INLINE static Floats load_floats(const float* source) { return load<Floats>(source); }
  KT_INLINE static Floats load_floats(const Bfloat* source) {
    return Floats(Isa::load_words(reinterpret_cast<const uint16_t*>(source)) << 16);
  }
  KT_INLINE static void store_floats(float* target, Floats values) { store(target, values); }

  KT_INLINE static Floats splat(float value) { return value - Floats{}; }
  KT_INLINE static Words splat_word(const void* source) { return load<uint32_t>(source) + Words{}; }
  KT_INLINE static Words load_quad(const int8_t* source) { return splat_word(source); }  // of activations, for Dot

  template <class Vector>
  KT_INLINE static Floats to_floats(Vector values) {
    return __builtin_convertvector(Ints(values), Floats);
  }

  // Both keep a NaN in `values`.
  KT_INLINE static Floats at_most(Floats values, float limit) { return splat(limit) < values ? splat(limit) : values; }
  KT_INLINE static Floats at_least(Floats values, float limit) { return splat(limit) > values ? splat(limit) : values; }

  // To nearest, for magnitudes under 2^22: the addition pushes the fraction out of the mantissa.
  KT_INLINE static Ints round(Floats values) { return Ints(values + 0x1.8p23f) - Ints(splat(0x1.8p23f)); }

  // Lane i of the result is lane Pick(i) of `a` followed by `b`.
  template <int (*Pick)(int), class Vector>
  KT_INLINE static Vector shuffle(Vector a, Vector b) {
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
#ifdef __clang__
      return __builtin_shufflevector(a, b, Pick(Lane)...);
#else
      return __builtin_shuffle(a, b, Ints{Pick(Lane)...});
#endif
    }(std::make_integer_sequence<int, Lanes>());
  }

  template <int Distance>
  static constexpr int partner(int lane) {
    return lane ^ Distance;
  }
  template <int Distance, bool Upper>
  static constexpr int exchanged(int lane) {
    return (lane & Distance ? Lanes : 0) + (Upper ? lane | Distance : lane & ~Distance);
  }

  // Combines all lanes whose numbers agree in the bits of `Kept`, and leaves each result in all of its lanes.
  template <int Kept = 0, int Distance = Lanes / 2, class Vector>
  KT_INLINE static Vector reduce(Vector values, const auto& combine) {
    if constexpr (!(Kept & Distance)) values = combine(values, shuffle<partner<Distance>>(values, values));
    if constexpr (Distance > 1) return reduce<Kept, Distance / 2>(values, combine);
    return values;
  }

  template <int Kept = 0, class Vector>
  KT_INLINE static Vector sum(Vector values) {
    return reduce<Kept>(values, [](Vector a, Vector b) __attribute__((always_inline)) { return a + b; });
  }

  template <class Vector>
  KT_INLINE static Vector greatest(Vector values) {
    return reduce(values, [](Vector a, Vector b) __attribute__((always_inline)) { return a > b ? a : b; });
  }

  // Lane i of the result is the sum of vector i's lanes. Overwrites the vectors.
  template <int Distance = Lanes / 2>
  KT_INLINE static Floats sum_each(Floats* vectors) {
    KT_UNROLL
    for (int i = 0; i < Distance; ++i) {
      const Floats a = vectors[i], b = vectors[i + Distance];
      vectors[i] = shuffle<exchanged<Distance, false>>(a, b) + shuffle<exchanged<Distance, true>>(a, b);
    }
    if constexpr (Distance > 1) return sum_each<Distance / 2>(vectors);
    return vectors[0];
  }

  template <int Distance = Lanes / 2>
  KT_INLINE static void transpose(Floats* square) {
    KT_UNROLL
    for (int i = 0; i < Lanes; ++i) {
      if (i & Distance) continue;
      const Floats a = square[i], b = square[i + Distance];
      square[i] = shuffle<exchanged<Distance, false>>(a, b);
      square[i + Distance] = shuffle<exchanged<Distance, true>>(a, b);
    }
    if constexpr (Distance > 1) transpose<Distance / 2>(square);
  }
};

// The same tile of each of the panels that are multiplied together. A part is a vector's worth of their rows.
template <class Isa, class Tile>
struct Tiles {
  const Tile* first;
  int64_t distance;  // in bytes

  KT_INLINE const Tile& of(int part) const {
    return *reinterpret_cast<const Tile*>(reinterpret_cast<const char*>(first) + part / Isa::kPanelParts * distance);
  }
  KT_INLINE static int first_row(int part) { return part % Isa::kPanelParts * Isa::kLanes; }
};

// Whether a span's sum of (code - center) * activation fits the two int16 lanes that a row has. Each lane takes half
// of the columns. Partial sums may wrap around; only the final one has to fit.
constexpr bool fits_int16(int highest, int center, int columns) {
  const int reach = center > highest - center ? center : highest - center;
  return reach * 127 * (columns / 2) <= INT16_MAX;
}

}  // namespace kt
