// The steps that carry a state from token to token. A token's result does not depend on how its sequence is cut up.
#pragma once

#include "kernels/rows.h"

namespace kt {

// Into L2.
template <class Isa>
KT_INLINE void prefetch(const float* first, int count) {
  for (int i = 0; i < count; i += 16) __builtin_prefetch(first + i, 0, 2);
}

// log(1 + e^x) = max(x, 0) + 2 atanh(u / (2 + u)), with u = e^-|x|. That quotient is at most 1/3.
template <class Isa>
KT_INLINE typename Isa::Floats softplus(typename Isa::Floats x) {
  using Floats = typename Isa::Floats;
  const Floats u = power_of_two<Isa>(Isa::at_least((x < 0 ? x : -x) * kLog2E, -60));
  const Floats s = u / (2 + u);
  Floats series{};
  for (int odd = 13; odd > 0; odd -= 2) series = Isa::multiply_add(series, s * s, Isa::splat(2.0f / odd));
  return Isa::multiply_add(series, s, Isa::at_least(x, 0));
}

// e^(-rate * dt). It stops at 2^-60, since multiplying by less would give denormals, which are slow.
template <class Isa>
KT_INLINE typename Isa::Floats decay_of(typename Isa::Floats dt, float rate) {
  return power_of_two<Isa>(Isa::at_least(dt * (-rate * kLog2E), -60));
}

// A kernel size that is known here lets the compiler vectorize the transpositions, which are most of a single token.
template <class Isa, int KnownSize = 0>
void convolve(const ConvBand& shared_band) {
  if constexpr (!KnownSize) {
    if (shared_band.kernel_size == 4) return convolve<Isa, 4>(shared_band);
  }
  constexpr int kTokensAhead = 4;
  const ConvBand band = shared_band;  // a copy cannot alias the values
  const int size = KnownSize ? KnownSize : band.kernel_size, channels = band.channels;
  alignas(64) float weights[kMaxKernelSize][kBandChannels], ring[kMaxKernelSize][kBandChannels];
  for (int i = 0; i < channels; ++i) {
    for (int tap = 0; tap < size; ++tap) {
      weights[tap][i] = band.weights[i * size + tap];
      ring[tap][i] = band.state[i * size + tap];
    }
  }
  const float* inputs[kMaxKernelSize];  // the oldest first
  for (int64_t token = 0; token < band.tokens; ++token) {
    float* values = band.values.data + token * band.values.stride;
    if (token + kTokensAhead < band.tokens) prefetch<Isa>(values + kTokensAhead * band.values.stride, channels);
    std::memcpy(ring[token % size], values, channels * sizeof(float));
    for (int tap = 0; tap < size; ++tap) inputs[tap] = ring[(token + 1 + tap) % size];
    for_each_vector<Isa>(channels, [&](int i, int count) __attribute__((always_inline)) {
      auto sum = band.bias ? load_some<Isa>(band.bias + i, count) : typename Isa::Floats{};
      for (int tap = 0; tap < size; ++tap)
        sum = Isa::multiply_add(load_some<Isa>(weights[tap] + i, count), load_some<Isa>(inputs[tap] + i, count), sum);
      store_some<Isa>(values + i, band.has_silu ? sum * sigmoid<Isa>(sum) : sum, count);
    });
  }
  for (int i = 0; i < channels; ++i) {
    for (int tap = 0; tap < size; ++tap) band.state[i * size + tap] = ring[(band.tokens + tap) % size][i];
  }
}

// The state's columns are independent. So a strip of them stays in L1 while a tile of tokens passes through it.
template <class Isa>
class DeltaKernel {
 public:
  static void run(const DeltaHead& head) {
    const DeltaKernel kernel(head);
    if (head.tokens == 1 && head.columns % kWideStrip == 0) return kernel.decode();
    kernel.template copy_state<true>();
    for (int64_t first = 0; first < head.tokens; first += kDeltaTokens) {
      const int count = head.tokens - first < kDeltaTokens ? head.tokens - first : kDeltaTokens;
      float betas[kDeltaTokens];
      for (int token = 0; token < count; ++token) betas[token] = kernel.prepare(first + token, kernel.factors(token));
      for (int column = 0; column < head.columns; column += kStrip) kernel.advance(column, first, count, betas);
    }
    kernel.template copy_state<false>();
  }

 private:
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes, kStrip = 2 * kLanes, kWideStrip = Isa::kAccumulators / 3 * kLanes;
  static_assert(kDeltaColumns % kStrip == 0);

  // What a token does to each row of the state.
  struct Factors {
    float *query, *key, *decay, *decayed_key;
  };

  KT_INLINE explicit DeltaKernel(const DeltaHead& head) : head_(head), rows_(head.key_width) {}

  KT_INLINE float* strip(int column) const { return head_.scratch + column * rows_; }  // [rows][kStrip]

  KT_INLINE Factors factors(int token) const {
    float* first = strip((head_.columns + kStrip - 1) / kStrip * kStrip) + 4 * token * rows_;
    return {first, first + rows_, first + 2 * rows_, first + 3 * rows_};
  }

  template <bool Inwards>
  KT_INLINE void copy_state() const {
    for (int row = 0; row < rows_; ++row) {
      float* stored = head_.state + row * head_.state_stride;
      if (Inwards && head_.columns % kStrip)
        std::memset(strip(head_.columns / kStrip * kStrip) + row * kStrip, 0, kStrip * sizeof(float));
      for_each_vector<Isa>(head_.columns, [&](int column, int count) __attribute__((always_inline)) {
        float* place = strip(column / kStrip * kStrip) + row * kStrip + column % kStrip;
        if constexpr (Inwards) {
          __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(stored + column) + kPrefetchBytes));
          Isa::store_floats(place, load_some<Isa>(stored + column, count));
        } else {
          store_some<Isa>(stored + column, Isa::load_floats(place), count);
        }
      });
    }
  }

  KT_INLINE float inverse_length(const float* values) const {
    Floats squares{};
    for_each_vector<Isa>(rows_, [&](int i, int count) __attribute__((always_inline)) {
      const Floats value = load_some<Isa>(values + i, count);
      squares = Isa::multiply_add(value, value, squares);
    });
    return 1 / __builtin_sqrtf(Isa::sum(squares)[0] + 1e-6f);
  }

  KT_INLINE Floats decay_for(Floats dt) const {
    if (head_.lower_bound < 0) return decay_of<Isa>(sigmoid<Isa>(dt * head_.rate), -head_.lower_bound);
    return decay_of<Isa>(softplus<Isa>(dt), head_.rate);
  }

  // Returns the token's beta.
  KT_INLINE float prepare(int64_t token, const Factors& out) const {
    const float *query = head_.queries.at(token), *key = head_.keys.at(token), *dt = head_.dt.at(token);
    const float query_scale = inverse_length(query) / __builtin_sqrtf(rows_), key_scale = inverse_length(key);
    Floats decay = decay_for(Isa::splat(dt[0] + head_.dt_bias[0]));
    for_each_vector<Isa>(rows_, [&](int i, int count) __attribute__((always_inline)) {
      if (head_.has_dt_for_each_row) {
        const Floats biased = load_some<Isa>(dt + i, count) + load_some<Isa>(head_.dt_bias + i, count);
        decay = decay_for(biased);
      }
      const Floats unit_key = load_some<Isa>(key + i, count) * key_scale;
      store_some<Isa>(out.query + i, load_some<Isa>(query + i, count) * query_scale, count);
      store_some<Isa>(out.key + i, unit_key, count);
      store_some<Isa>(out.decay + i, decay, count);
      store_some<Isa>(out.decayed_key + i, decay * unit_key, count);
    });
    return sigmoid<Isa>(Isa::splat(*head_.beta.at(token)))[0];
  }

  // Some columns of the state, and what a token adds to them and reads from them.
  template <int Vectors>
  struct Strip {
    float* state;
    int64_t stride;
    int rows;
    Floats recalled[Vectors], errors[Vectors], results[Vectors];

    // recalled = keys @ state. Each pass also prefetches half a strip's worth from `ahead` on, if that is not null.
    [[gnu::noinline]] void recall(const float* keys, const float* ahead) {
      const float* place = state;
      Floats sums[Vectors] = {};
      for (int row = 0; row < rows; ++row, place += stride) {
        if (ahead) prefetch<Isa>(ahead + row * Vectors * kLanes / 2, Vectors * kLanes / 2);
        KT_UNROLL
        for (int j = 0; j < Vectors; ++j)
          sums[j] = Isa::multiply_add(Isa::load_floats(place + j * kLanes), Isa::splat(keys[row]), sums[j]);
      }
      std::memcpy(recalled, sums, sizeof sums);
    }

    // Updates the state and reads it with the query. With `Recalls`, that pass does the next token's `recall` too.
    template <bool Recalls>
    [[gnu::noinline]] void update(const Factors own, const float* next_keys, const float* ahead) {
      float* place = state;
      const int64_t step = stride;
      Floats added[Vectors], read[Vectors] = {}, sums[Vectors] = {};
      KT_UNROLL
      for (int j = 0; j < Vectors; ++j) added[j] = errors[j];
      for (int64_t row = 0, end = rows; row < end; ++row, place += step) {
        if (!Recalls && ahead) prefetch<Isa>(ahead + row * Vectors * kLanes / 2, Vectors * kLanes / 2);
        const Floats query = Isa::splat(own.query[row]), key = Isa::splat(own.key[row]);
        const Floats decay = Isa::splat(own.decay[row]), next_key = Recalls ? Isa::splat(next_keys[row]) : Floats{};
        KT_UNROLL
        for (int j = 0; j < Vectors; ++j) {
          const Floats updated = Isa::multiply_add(key, added[j], Isa::load_floats(place + j * kLanes) * decay);
          Isa::store_floats(place + j * kLanes, updated);
          read[j] = Isa::multiply_add(updated, query, read[j]);
          if constexpr (Recalls) sums[j] = Isa::multiply_add(updated, next_key, sums[j]);
        }
      }
      KT_UNROLL
      for (int j = 0; j < Vectors; ++j) results[j] = read[j], recalled[j] = sums[j];
    }

    KT_INLINE void take(const float* values, float beta, int columns) {
      for (int j = 0; j < Vectors; ++j) {
        const int left = columns - j * kLanes;
        errors[j] = left > 0 ? (load_some<Isa>(values + j * kLanes, left) - recalled[j]) * beta : Floats{};
      }
    }

    KT_INLINE void give(float* out, int columns) const {
      for (int j = 0; j < Vectors && j * kLanes < columns; ++j)
        store_some<Isa>(out + j * kLanes, results[j], columns - j * kLanes);
    }
  };

  // Memory sets the pace of a single token. So the state stays where it is, and the next head's is prefetched.
  KT_INLINE void decode() const {
    const Factors own = factors(0);
    const float beta = prepare(0, own);
    for (int column = 0; column < head_.columns; column += kWideStrip) {
      const float* ahead = head_.next_state ? head_.next_state + column * rows_ : nullptr;
      Strip<kWideStrip / kLanes> wide{head_.state + column, head_.state_stride, rows_, {}, {}, {}};
      wide.recall(own.decayed_key, ahead);
      wide.take(head_.values.data + column, beta, kWideStrip);
      wide.template update<false>(own, nullptr, ahead ? ahead + rows_ * kWideStrip / 2 : nullptr);
      wide.give(head_.out.data + column, kWideStrip);
    }
  }

  KT_INLINE void advance(int column, int64_t first, int count, const float* betas) const {
    Strip<kStrip / kLanes> copy{strip(column), kStrip, rows_, {}, {}, {}};
    copy.recall(factors(0).decayed_key, nullptr);
    for (int token = 0; token < count; ++token) {
      if (column == 0 && first + kDeltaTokens + token < head_.tokens) prefetch_token(first + kDeltaTokens + token);
      copy.take(head_.values.at(first + token) + column, betas[token], head_.columns - column);
      copy.template update<true>(factors(token), factors(token + 1 < count ? token + 1 : token).decayed_key, nullptr);
      copy.give(head_.out.at(first + token) + column, head_.columns - column);
    }
  }

  // Tokens lie too far apart for the hardware to see a stream.
  KT_INLINE void prefetch_token(int64_t token) const {
    prefetch<Isa>(head_.queries.at(token), rows_);
    prefetch<Isa>(head_.keys.at(token), rows_);
    prefetch<Isa>(head_.values.at(token), head_.columns);
    prefetch<Isa>(head_.out.at(token), head_.columns);
    prefetch<Isa>(head_.dt.at(token), head_.has_dt_for_each_row ? rows_ : 1);
    prefetch<Isa>(head_.beta.at(token), 1);
  }

  const DeltaHead head_;  // a copy cannot alias the state
  const int rows_;
};

// The state's rows are independent. A vector's worth of them stays in L1 while a tile of tokens passes through it.
template <class Isa>
void selective_scan(const ScanHead& shared_head) {
  using Floats = typename Isa::Floats;
  constexpr int kLanes = Isa::kLanes;
  const ScanHead head = shared_head;  // a copy cannot alias the state
  for (int64_t first = 0; first < head.tokens; first += kLanes) {
    const int tokens = head.tokens - first < kLanes ? head.tokens - first : kLanes;
    Floats dt{};
    for (int token = 0; token < tokens; ++token) dt[token] = *head.dt.at(first + token);
    dt = Isa::at_most(Isa::at_least(softplus<Isa>(dt + head.dt_bias), head.least_dt), head.most_dt);
    const Floats decays = decay_of<Isa>(dt, head.rate);

    for (int top = 0; top < head.rows; top += kLanes) {
      const int rows = head.rows - top < kLanes ? head.rows - top : kLanes;
      for (int token = 0; token < tokens; ++token) {
        const float *x = head.x.at(first + token) + top, *b = head.b.at(first + token), *c = head.c.at(first + token);
        if (const int64_t later = first + kLanes + token; top == 0 && later < head.tokens) {
          prefetch<Isa>(head.b.at(later), head.state_size);
          prefetch<Isa>(head.c.at(later), head.state_size);
          prefetch<Isa>(head.x.at(later), head.rows);
          prefetch<Isa>(head.out.at(later), head.rows);
          prefetch<Isa>(head.dt.at(later), 1);
        }
        const Floats decay = Isa::splat(decays[token]);
        float inputs[kLanes];
        Isa::store_floats(inputs, load_some<Isa>(x, rows) * dt[token]);
        Floats sums[kLanes] = {};
        for_each_vector<Isa>(head.state_size, [&](int i, int count) __attribute__((always_inline)) {
          const Floats writes = load_some<Isa>(b + i, count), reads = load_some<Isa>(c + i, count);
          KT_UNROLL
          for (int row = 0; row < kLanes; ++row) {
            if (row >= rows) break;
            float* place = head.state + (top + row) * head.state_size + i;
            if (first + token == 0) {  // the state comes from memory
              const uintptr_t ahead = kLanes * head.state_size * sizeof(float);
              __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(place) + ahead));
            }
            const Floats updated =
                Isa::multiply_add(Isa::splat(inputs[row]), writes, load_some<Isa>(place, count) * decay);
            store_some<Isa>(place, updated, count);
            sums[row] = Isa::multiply_add(updated, reads, sums[row]);
          }
        });
        const Floats results = Isa::multiply_add(load_some<Isa>(x, rows), Isa::splat(head.skip), Isa::sum_each(sums));
        store_some<Isa>(head.out.at(first + token) + top, results, rows);
      }
    }
  }
}

}  // namespace kt
