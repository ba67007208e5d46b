#include "stack/streams.h"

#include <cmath>
#include <numeric>

#include "runtime/memory.h"
#include "stack/products.h"

namespace kt {
namespace {

constexpr int64_t kStripColumns = 512;  // of all streams, which stay in L1

float sigmoid(float logit) { return 1 / (1 + std::exp(-logit)); }

void softmax(std::span<float> values) {
  const float peak = *std::ranges::max_element(values);
  for (float& value : values) value = std::exp(value - peak);
  const float total = std::reduce(values.begin(), values.end());
  for (float& value : values) value /= total;
}

// Divides each row or each column of a square by its sum, as the two strides choose.
void normalize_lines(float* square, int64_t count, int64_t between_lines, int64_t within_line, float epsilon) {
  for (int64_t line = 0; line < count; ++line) {
    float *first = square + line * between_lines, total = 0;
    for (int64_t i = 0; i < count; ++i) total += first[i * within_line];
    for (int64_t i = 0; i < count; ++i) first[i * within_line] /= total + epsilon;
  }
}

}  // namespace

void HyperConnection::run(const Cpu& cpu, Heads streams, int64_t rows, float* mixes, Heads out) const {
  const int64_t count = streams.count, width = count * streams.width, size = base.size();
  const Scratch<float> products(rows * size);
  // The norm is one factor for a whole row, so it can follow the product.
  project_dense(cpu, {streams.data, width, 1, width, width}, rows, fn.data(), nullptr,
                {products.data(), size, 1, size, size});
  cpu.for_each_row(rows, width, [&](int64_t row) {
    float* own = products.data() + row * size;
    const float norm = 1 / std::sqrt(dot(streams.at(row), streams.at(row), width) / width + norm_epsilon);
    for (int64_t i = 0; i < size; ++i) own[i] = own[i] * norm * scale[std::min<int64_t>(i / count, 2)] + base[i];
    for (int64_t i = 0; i < count; ++i) own[i] = sigmoid(own[i]) + epsilon;
    sum_streams(cpu.target, streams.from_row(row), own, out.at(row));
    if (!mixes) return;
    for (int64_t i = count; i < 2 * count; ++i) own[i] = 2 * sigmoid(own[i]);
    balance(own + 2 * count, count);
    std::copy(own + count, own + size, mixes + row * (size - count));
  });
}

// Sinkhorn's iteration, from logits to a square whose rows and columns each sum to about 1.
void HyperConnection::balance(float* mix, int64_t count) const {
  for (int64_t row = 0; row < count; ++row) softmax(std::span(mix + row * count, count));
  for (float& value : std::span(mix, count * count)) value += epsilon;
  normalize_lines(mix, count, 1, count, epsilon);
  for (int64_t i = 1; i < sinkhorn_iterations; ++i) {
    normalize_lines(mix, count, count, 1, epsilon);
    normalize_lines(mix, count, 1, count, epsilon);
  }
}

void sum_streams(const Target& target, Heads streams, const float* weights, float* out) {
  const int count = streams.count, width = streams.width;
  target.multiply_dense({weights, count, streams.data, out, width, 1, count, width, false});
}

void add_to_streams(const Target& target, Heads streams, const float* update, const float* weights, const float* mix) {
  const int count = streams.count, depth = count + 1;
  if (!mix) {
    for (int j = 0; j < count; ++j) target.add_scaled(update, weights[j], streams.width, streams.at(0, j));
    return;
  }
  // One product, in which the update is a further stream.
  float factors[kMaxResidualStreams * (kMaxResidualStreams + 1)];
  for (int j = 0; j < count; ++j) {
    for (int i = 0; i < depth; ++i) factors[j * depth + i] = i < count ? mix[i * count + j] : weights[j];
  }
  for_each_piece({0, streams.width}, kStripColumns, [&](Range columns) {
    alignas(64) float strip[(kMaxResidualStreams + 1) * kStripColumns];
    const int width = columns.size();
    for (int i = 0; i < depth; ++i)
      std::copy_n((i < count ? streams.at(0, i) : update) + columns.begin, width, strip + i * width);
    target.multiply_dense(
        {factors, depth, strip, streams.data + columns.begin, streams.stride, count, depth, width, false});
  });
}

}  // namespace kt
