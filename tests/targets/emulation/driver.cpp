// Runs the kernels of one target for tests/targets/driver.py, without Python, so that it can be emulated.
//
//   driver            prints the supported targets, with a star after those that have bf16 products
//   driver NAME BF16  answers calls. A call is a name and arrays, and its answer one array; each follows its size.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "formats/format.h"
#include "kernels/dispatch.h"

namespace {

using namespace kt;
using Floats = std::vector<float>;

template <class T>
std::vector<T> array() {
  int64_t size;
  if (std::fread(&size, sizeof size, 1, stdin) != 1) std::exit(0);
  std::vector<T> values(size / sizeof(T));
  if (size > 0 && std::fread(values.data(), size, 1, stdin) != 1) std::abort();
  return values;
}

template <class T = int64_t>
T scalar() {
  return array<T>().at(0);
}

std::string text() {
  const auto characters = array<char>();
  return {characters.begin(), characters.end()};
}

struct Weights {
  const Format& format = find_format(text());
  const int rows = scalar(), columns = scalar(), panels = (rows + kPanelRows - 1) / kPanelRows;
  const int64_t panel_bytes = format.panel_bytes(columns);
  std::vector<std::byte> packed = std::vector<std::byte>(panels * panel_bytes);

  Weights() {
    const auto source = array<std::byte>();
    const int64_t row_bytes = format.source_bytes(columns);
    for (int row = 0; row < rows; row += kPanelRows) {
      format.pack_panel({&source[row * row_bytes], std::min(kPanelRows, rows - row), row_bytes, row_bytes},
                        &packed[row / kPanelRows * panel_bytes]);
    }
  }

  int groups() const { return (columns + kGroupColumns - 1) / kGroupColumns; }
};

Floats install_codebook(const Target&) {
  const Format& format = find_format(text());
  format.install_codebook(array<uint8_t>());
  return {};
}

// [kMaxProductTokens][the panels' rows]
Floats multiply(const Target& target) {
  const Weights weights;
  const Floats values = array<float>();
  const FormatKernels& kernels = target.formats[weights.format.index()];
  std::vector<std::vector<std::byte>> encoded;
  std::vector<const std::byte*> inputs;
  for (size_t first = 0; first < values.size(); first += weights.columns) {
    auto& row = encoded.emplace_back(weights.groups() * kernels.input_group_bytes);
    kernels.encode(&values[first], weights.columns, row.data());
    inputs.push_back(row.data());
  }
  const int stride = weights.panels * kPanelRows;
  Floats out(kMaxProductTokens * stride, __builtin_nanf(""));
  kernels.multiply({weights.packed.data(), weights.packed.data(), weights.panels, weights.format.tiles(weights.columns),
                    inputs.data(), static_cast<int>(inputs.size()), out.data(), stride, kMaxStreams / 2});
  return out;
}

// [panels][columns][16 rows], each row times its factor
Floats widen(const Target& target) {
  const Weights weights;
  const Floats factors = array<float>();
  Floats out;
  for (int panel = 0; panel < weights.panels; ++panel) {
    for (int group = 0; group < weights.groups(); ++group) {
      WideGroup wide, sums{};
      target.formats[weights.format.index()].widen(&weights.packed[panel * weights.panel_bytes], group, wide);
      target.add_scaled_rows(wide, factors.data(), sums);
      for (const auto& column : sums.values) out.insert(out.end(), column, column + kPanelRows);
    }
  }
  return out;
}

Floats gate(const Target& target) {
  Floats gate = array<float>(), up = array<float>();
  target.apply_gating({}, gate.data(), up.data(), gate.size());
  return gate;
}

Floats normalize(const Target& target) {
  Floats values = array<float>(), weights = array<float>();
  target.normalize(values.data(), {weights.data(), 0, 0}, values.size(), values.data());
  return values;
}

Floats through_halves(const Target& target) {
  Floats values = array<float>();
  std::vector<Half> halves(values.size());
  target.to_halves(values.data(), values.size(), halves.data());
  target.from_halves(halves.data(), values.size(), values.data());
  return values;
}

Floats multiply_dense(const Target& target) {
  const int rows = scalar(), depth = scalar(), columns = scalar(), is_transposed = scalar();
  const Floats left = array<float>(), right = array<float>();
  Floats out(rows * columns);
  target.multiply_dense(
      {left.data(), depth, right.data(), out.data(), columns, rows, depth, columns, is_transposed != 0});
  return out;
}

Floats attend(const Target& target) {
  const int width = scalar();
  const Floats queries = array<float>();
  const auto keys = array<Half>(), values = array<Half>();
  const auto visible = array<Range>();
  const int rows = visible.size(), count = keys.size() / width;
  Floats peaks(2 * rows, kNoPeak), totals(2 * rows * kPanelRows), sums(2 * rows * width), scratch(width * kTileKeys);
  const auto state = [&](int index) {
    return AttentionState{rows, width, &sums[index * rows * width], &totals[index * rows * kPanelRows],
                          &peaks[index * rows]};
  };
  for (int first = 0; first < count; first += kTileKeys) {
    target.attend(
        {width, queries.data(), visible.data(), scratch.data()},
        {&keys[first * width], &values[first * width], width, true, first, std::min(kTileKeys, count - first)},
        state(first > 0));
  }
  target.merge_states(state(0), state(1));
  sums.resize(rows * width);
  for (int i = 0; i < rows * width; ++i) {
    const float* total = &totals[i / width * kPanelRows];
    sums[i] /= std::reduce(total, total + kPanelRows);
  }
  return sums;
}

// At most one tile of them.
std::vector<const void*> rows_of(const std::vector<Half>& keys, int width) {
  std::vector<const void*> rows;
  for (size_t first = 0; first < keys.size(); first += width) rows.push_back(&keys[first]);
  return rows;
}

// The keys are the values too.
Floats attend_by_heads(const Target& target) {
  const int width = scalar();
  const Floats queries = array<float>();
  const auto keys = array<Half>();
  const auto rows = rows_of(keys, width);
  const int heads = queries.size() / width;
  Floats transposed(queries.size()), sums(queries.size()), totals(heads * kPanelRows), peaks(heads, kNoPeak);
  target.transpose(queries.data(), heads, width, transposed.data());
  target.attend_by_heads({width, 0, transposed.data()}, {rows.data(), static_cast<int>(rows.size()), 0, true},
                         {heads, width, sums.data(), totals.data(), peaks.data()});
  for (int i = 0; i < heads * width; ++i) {
    const float* total = &totals[i / width * kPanelRows];
    sums[i] /= std::reduce(total, total + kPanelRows);
  }
  return sums;
}

// [kTileKeys], of one query
Floats score_entries(const Target& target) {
  const int width = scalar();
  const Floats queries = array<float>(), weights = array<float>();
  const auto keys = array<Half>();
  const auto rows = rows_of(keys, width);
  Floats scratch(width * kTileKeys), scores(kTileKeys);
  target.score_entries({1, static_cast<int>(weights.size()), width, queries.data(), weights.data(), scratch.data(),
                        scores.data(), kTileKeys},
                       {rows.data(), static_cast<int>(rows.size()), 0, true});
  return scores;
}

// Each of these three takes one head, and returns its results followed by its state.
Floats convolve(const Target& target) {
  const int channels = scalar();
  Floats values = array<float>(), weights = array<float>(), state = array<float>();
  target.convolve({{values.data(), channels},
                   weights.data(),
                   nullptr,
                   state.data(),
                   std::ssize(values) / channels,
                   channels,
                   static_cast<int>(weights.size() / channels),
                   true});
  values.insert(values.end(), state.begin(), state.end());
  return values;
}

Floats apply_delta_rule(const Target& target) {
  const int width = scalar();
  Floats x = array<float>(), state = array<float>(), out(x.size()), zeros(width);
  Floats scratch(width * (width + kDeltaColumns + 4 * kDeltaTokens));
  const TokenRows in{x.data(), width};
  target.apply_delta_rule({in,
                           in,
                           in,
                           in,
                           in,
                           {out.data(), width},
                           state.data(),
                           width,
                           nullptr,
                           zeros.data(),
                           scratch.data(),
                           std::ssize(x) / width,
                           width,
                           width,
                           0.1f,
                           0,
                           true});
  out.insert(out.end(), state.begin(), state.end());
  return out;
}

Floats selective_scan(const Target& target) {
  const int width = scalar();
  Floats x = array<float>(), state = array<float>(), out(x.size());
  const TokenRows in{x.data(), width};
  target.selective_scan(
      {in, in, in, in, {out.data(), width}, state.data(), std::ssize(x) / width, width, width, 0, 0, 1e9f, 0.1f, 2});
  out.insert(out.end(), state.begin(), state.end());
  return out;
}

const std::map<std::string, Floats (*)(const Target&)> kCalls = {
    {"install_codebook", install_codebook},
    {"multiply", multiply},
    {"widen", widen},
    {"gate", gate},
    {"normalize", normalize},
    {"through_halves", through_halves},
    {"multiply_dense", multiply_dense},
    {"attend", attend},
    {"attend_by_heads", attend_by_heads},
    {"score_entries", score_entries},
    {"convolve", convolve},
    {"apply_delta_rule", apply_delta_rule},
    {"selective_scan", selective_scan},
};

}  // namespace

int main(int count, char** arguments) {
  if (count == 1) {
    for (const auto name : supported_targets()) std::printf("%s%s ", name.data(), has_bf16_products(name) ? "*" : "");
    return 0;
  }
  const Target& target = find_target(arguments[1], std::atoi(arguments[2]));
  while (true) {
    const Floats answer = kCalls.at(text())(target);
    const int64_t size = answer.size() * sizeof(float);
    std::fwrite(&size, sizeof size, 1, stdout);
    if (size > 0) std::fwrite(answer.data(), size, 1, stdout);
    std::fflush(stdout);
  }
}
