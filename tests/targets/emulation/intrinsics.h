// Comes before a target's own source, and gives it AVX-512 and AVX-VNNI on a CPU with only AVX2. What SIMDe 0.7.4
// lacks is written from Intel's manual.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE  // or the build takes several times as long
#include <simde/x86/avx512.h>

namespace emulated {

// result[i] = element(i)
template <class Result, class Element, class Source>
Result make(const Source& element) {
  Element elements[sizeof(Result) / sizeof(Element)];
  for (unsigned i = 0; i < sizeof(Result) / sizeof(Element); ++i) elements[i] = element(i);
  return std::bit_cast<Result>(elements);
}

template <class Element, class Vector>
Element at(const Vector& vector, int index) {
  Element element;
  std::memcpy(&element, reinterpret_cast<const char*>(&vector) + index * sizeof element, sizeof element);
  return element;
}

template <class Result, class To, class From, class Vector>
[[gnu::noinline]] Result convert(Vector source) {
  return make<Result, To>([&](int i) { return static_cast<To>(at<From>(source, i)); });
}

// The bf16 instructions read and write subnormals as zeros, whatever MXCSR says.
inline float flushed(float value) { return std::fabs(value) < 0x1p-126f ? std::copysign(0.0f, value) : value; }
inline float from_bfloat(uint16_t bits) { return flushed(std::bit_cast<float>(uint32_t{bits} << 16)); }
inline float add_product(float sum, uint16_t a, uint16_t b) {
  return flushed(std::fma(from_bfloat(a), from_bfloat(b), flushed(sum)));
}

inline uint16_t to_bfloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(flushed(value));
  return std::isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

[[gnu::noinline]] inline __m512i cvtne2ps_pbh(__m512 high, __m512 low) {
  return make<__m512i, uint16_t>([&](int i) { return to_bfloat(i < 16 ? low[i] : high[i - 16]); });
}

[[gnu::noinline]] inline __m512 dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  return make<__m512, float>([&](int i) {
    const float odd = add_product(sums[i], at<uint16_t>(a, 2 * i + 1), at<uint16_t>(b, 2 * i + 1));
    return add_product(odd, at<uint16_t>(a, 2 * i), at<uint16_t>(b, 2 * i));
  });
}

[[gnu::noinline]] inline __m512 cvtph_ps(__m256i halves) {
  return make<__m512, float>([&](int i) { return _cvtsh_ss(at<uint16_t>(halves, i)); });
}

[[gnu::noinline]] inline __m256i cvtps_ph(__m512 values) {
  return make<__m256i, uint16_t>([&](int i) { return _cvtss_sh(values[i], _MM_FROUND_TO_NEAREST_INT); });
}

}  // namespace emulated

#undef _mm512_dpbf16_ps
#undef _mm512_cvtps_ph
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_cvtepi8_epi32 emulated::convert<__m512i, int32_t, int8_t>
#define _mm512_cvtepu8_epi32 emulated::convert<__m512i, int32_t, uint8_t>
#define _mm512_cvtepu16_epi32 emulated::convert<__m512i, int32_t, uint16_t>
#define _mm512_cvtepi32_epi8 emulated::convert<__m128i, int8_t, int32_t>
#define _mm512_cvtne2ps_pbh emulated::cvtne2ps_pbh
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_ph(values, rounding) emulated::cvtps_ph(values)
#define _mm512_dpbf16_ps emulated::dpbf16_ps
