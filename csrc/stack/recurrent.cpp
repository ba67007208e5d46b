#include "stack/recurrent.h"

#include <cmath>

namespace kt {
namespace {

// Some of a slot's floats: `count` runs of `width`, which are `stride` apart.
struct StatePart {
  int64_t first, width, count = 1, stride = 0;
};

// Calls advance(rows, the part of the state) for the sequence's tokens, and fills that part of its past slots.
template <class Advance>
void for_each_run(const Sequence& sequence, const States& states, StatePart part, const Advance& advance) {
  float* state = states.slot(sequence.state_slot) + part.first;
  for (int64_t row = sequence.rows.begin; row < sequence.rows.end;) {
    const int64_t token = sequence.token(row);
    auto next = sequence.past_slots->lower_bound(token);
    if (next != sequence.past_slots->end() && next->first == token) {
      float* past = states.slot(next++->second) + part.first;
      // One long copy need not read the memory that it overwrites.
      const int64_t joined = part.width == part.stride ? part.count : 1;
      for (int64_t i = 0; i < part.count; i += joined)
        std::copy_n(state + i * part.stride, joined * part.width, past + i * part.stride);
    }
    const bool is_padding = token < sequence.padding;
    const int64_t stop = is_padding ? token + 1 : next != sequence.past_slots->end() ? next->first : sequence.end();
    const Range rows{row, std::min(sequence.rows.end, row + stop - token)};
    if (!is_padding) advance(rows, state);
    row = rows.end;
  }
}

void clear_padding(std::span<const Sequence> sequences, Heads out) {
  for (const Sequence& sequence : sequences) {
    for (int64_t row = sequence.rows.begin; row < sequence.rows.end && sequence.token(row) < sequence.padding; ++row) {
      for (int64_t head = 0; head < out.count; ++head) std::fill_n(out.at(row, head), out.width, 0);
    }
  }
}

// Calls body(sequence, head, columns, is_followed) in parallel. Heads are cut only if there are fewer of them than
// threads. `is_followed` says that the same thread takes the sequence's next head next.
template <class Body>
void for_each_head(const Cpu& cpu, std::span<const Sequence> sequences, Heads out, int64_t alignment,
                   const Body& body) {
  clear_padding(sequences, out);
  const Partition pieces(out.width, ceil_div(cpu.threads, out.count), alignment);
  const Partition runs(out.count * pieces.count(), cpu.wanted_tasks(sequences.back().rows.end), 1);
  parallel_for(cpu.team(), sequences.size() * runs.count(), [&](int64_t task) {
    const Range run = runs[task % runs.count()];
    for (int64_t i = run.begin; i < run.end; ++i) {
      const bool is_followed = pieces.count() == 1 && i + 1 < run.end;
      body(sequences[task / runs.count()], i / pieces.count(), pieces[i % pieces.count()], is_followed);
    }
  });
}

TokenRows from(const Heads& heads, int64_t row, int64_t column) {
  return {heads.column(row, column), heads.row_stride};
}

void copy_strided(const float* source, int64_t source_stride, int64_t count, float* target, int64_t target_stride) {
  for (int64_t i = 0; i < count; ++i) target[i * target_stride] = source[i * source_stride];
}

float* scratch_of(int64_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;  // so that a token allocates nothing
  lines.resize(std::max<size_t>(lines.size(), ceil_div(floats, 16)));
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace

void CausalConv::run(const Cpu& cpu, std::span<const Sequence> sequences, const States& states,
                     std::span<const Heads> parts) const {
  struct Band {
    const Heads* part;
    int64_t column, channel, width;
  };
  std::vector<Band> bands;
  for (int64_t channel = 0; const Heads& part : parts) {
    for (int64_t head = 0; head < part.count; ++head) {
      for_each_piece({0, part.width}, kBandChannels, [&](Range columns) {
        bands.push_back({&part, head * part.width + columns.begin, channel, columns.size()});
        channel += columns.size();
      });
    }
  }
  cpu.for_each_range(sequences.size() * bands.size(), 1, [&](Range tasks) {
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const Band& band = bands[task % bands.size()];
      const StatePart part{band.channel * kernel_size, band.width * kernel_size};
      for_each_run(sequences[task / bands.size()], states, part, [&](Range rows, float* state) {
        cpu.target.convolve({from(*band.part, rows.begin, band.column), weights + part.first,
                             bias ? bias + band.channel : nullptr, state, rows.size(), static_cast<int>(band.width),
                             static_cast<int>(kernel_size), has_silu});
      });
    }
  });
}

void DilatedConv::run(const Cpu& cpu, std::span<const Sequence> sequences, const States& states, Heads values) const {
  const Partition bands(values.width, ceil_div(values.width, kBandChannels), kPanelRows);
  const int64_t kept = span(), ring_size = kept + 1;
  cpu.for_each_range(sequences.size() * bands.count(), 1, [&](Range tasks) {
    // All are [_][kBandChannels]. The input of a run's token t has the place (kept + t) % ring_size.
    float *taps = scratch_of((kernel_size + ring_size + 1) * kBandChannels), *sums = taps + kernel_size * kBandChannels;
    const auto input = [&](int64_t place) { return sums + (1 + place % ring_size) * kBandChannels; };
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const Range band = bands[task % bands.count()];
      const int64_t channels = band.size();
      for (int64_t tap = 0; tap < kernel_size; ++tap)
        copy_strided(weights + band.begin * kernel_size + tap, kernel_size, channels, taps + tap * kBandChannels, 1);
      const StatePart part{band.begin * kept, channels * kept};
      for_each_run(sequences[task / bands.count()], states, part, [&](Range rows, float* state) {
        for (int64_t i = 0; i < kept; ++i) copy_strided(state + i, kept, channels, input(i), 1);
        for (int64_t token = 0; token < rows.size(); ++token) {
          float* own = values.at(rows.begin + token) + band.begin;
          std::copy_n(own, channels, input(kept + token));
          std::fill_n(sums, channels, 0.0f);
          for (int64_t tap = 0; tap < kernel_size; ++tap) {
            const float *inputs = input(token + tap * dilation), *factors = taps + tap * kBandChannels;
            for (int64_t i = 0; i < channels; ++i) sums[i] += inputs[i] * factors[i];
          }
          std::fill_n(own, channels, 1.0f);
          cpu.target.multiply_by_gate(own, sums, channels, false);
        }
        for (int64_t i = 0; i < kept; ++i) copy_strided(input(rows.size() + i), 1, channels, state + i, kept);
      });
    }
  });
}

void DeltaRule::run(const Cpu& cpu, std::span<const Sequence> sequences, const States& states, const Inputs& in,
                    Heads out) const {
  const int64_t key_width = in.keys.width, dt_width = in.dt.count * in.dt.width / out.count;
  for_each_head(
      cpu, sequences, out, kDeltaColumns, [&](const Sequence& sequence, int64_t head, Range columns, bool is_followed) {
        const int64_t key_column = head / (out.count / in.keys.count) * key_width;
        const int64_t column = head * out.width + columns.begin;
        const StatePart part{head * key_width * out.width + columns.begin, columns.size(), key_width, out.width};
        for_each_run(sequence, states, part, [&](Range rows, float* state) {
          cpu.target.apply_delta_rule({
              .queries = from(in.queries, rows.begin, key_column),
              .keys = from(in.keys, rows.begin, key_column),
              .values = from(in.values, rows.begin, column),
              .dt = from(in.dt, rows.begin, head * dt_width),
              .beta = from(in.beta, rows.begin, head),
              .out = from(out, rows.begin, column),
              .state = state,
              .state_stride = out.width,
              .next_state = is_followed ? state + key_width * out.width : nullptr,
              .dt_bias = decay.dt_bias + head * dt_width,
              .scratch = scratch_of(key_width * (round_up(columns.size(), kDeltaColumns) + 4 * kDeltaTokens)),
              .tokens = rows.size(),
              .key_width = static_cast<int>(key_width),
              .columns = static_cast<int>(columns.size()),
              .rate = std::exp(decay.a_log[head]),
              .lower_bound = lower_bound,
              .has_dt_for_each_row = dt_width > 1,
          });
        });
      });
}

void SelectiveScan::run(const Cpu& cpu, std::span<const Sequence> sequences, const States& states, const Inputs& in,
                        Heads out) const {
  const int64_t state_size = in.b.width;
  for_each_head(cpu, sequences, out, kPanelRows, [&](const Sequence& sequence, int64_t head, Range columns, bool) {
    const int64_t group_column = head / (out.count / in.b.count) * state_size;
    const int64_t column = head * out.width + columns.begin;
    for_each_run(sequence, states, {column * state_size, columns.size() * state_size}, [&](Range rows, float* state) {
      cpu.target.selective_scan({
          .x = from(in.x, rows.begin, column),
          .b = from(in.b, rows.begin, group_column),
          .c = from(in.c, rows.begin, group_column),
          .dt = from(in.dt, rows.begin, head),
          .out = from(out, rows.begin, column),
          .state = state,
          .tokens = rows.size(),
          .rows = static_cast<int>(columns.size()),
          .state_size = static_cast<int>(state_size),
          .dt_bias = decay.dt_bias[head],
          .least_dt = least_dt,
          .most_dt = most_dt,
          .rate = std::exp(decay.a_log[head]),
          .skip = skip[head],
      });
    });
  });
}

}  // namespace kt
