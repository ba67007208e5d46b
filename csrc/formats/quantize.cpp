#include "formats/quantize.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>
#include <string>

#include "formats/small_blocks.h"

namespace kt {
namespace {

uint16_t half_bits(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return 0x7e00;
  if (magnitude >= 65520.0f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24f));
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - ((127 - 15) << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

// The first value of the greatest magnitude. Comparing bits ranks a NaN highest, so that it reaches the scale.
float extreme_of(const float* values) {
  const auto magnitude = [](float value) { return std::bit_cast<int32_t>(value) & 0x7fffffff; };
  int32_t greatest = 0;
  for (int i = 0; i < 32; ++i) greatest = std::max(greatest, magnitude(values[i]));
  return *std::find_if(values, values + 32, [&](float value) { return magnitude(value) == greatest; });
}

void fill(Q8_0::Block& block, const float* values) {
  const float scale = std::fabs(extreme_of(values)) / 127;
  block = {to_half(scale), {}};
  if (!std::isnormal(scale)) return;
  const float inverse = 1 / scale;
  for (int i = 0; i < 32; ++i) {
    const float scaled = values[i] * inverse;
    const int whole = static_cast<int>(scaled);
    block.codes.values[i] = whole + static_cast<int>(2 * (scaled - whole));  // halves round away from zero
  }
}

void fill(Q4_0::Block& block, const float* values) {
  const float scale = extreme_of(values) / -8;
  block.scale = to_half(scale);
  std::fill_n(block.codes.bytes, 16, Q4_0::kCoding.zero * 0x11);
  if (!std::isnormal(scale)) return;
  const float inverse = 1 / scale;
  const auto code = [&](int i) { return std::min(15, static_cast<int>(values[i] * inverse + 8.5f)); };
  for (int i = 0; i < 16; ++i) block.codes.bytes[i] = code(i) | code(i + 16) << 4;
}

template <class F>
void quantize(const float* values, int64_t count, std::byte* blocks) {
  auto* block = reinterpret_cast<typename F::Block*>(blocks);
  for (int64_t start = 0; start < count; start += 32) fill(*block++, values + start);
}

}  // namespace

Half to_half(float value) { return Half{half_bits(value)}; }

Quantizer find_quantizer(const Format& format) {
  const std::string name = format.name;
  if (name == Q8_0::kName) return quantize<Q8_0>;
  if (name == Q4_0::kName) return quantize<Q4_0>;
  throw std::invalid_argument("cannot quantize to " + name);
}

}  // namespace kt
