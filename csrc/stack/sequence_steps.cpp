// The steps of a program that depend on a token's place in its sequence: RoPE, and all that keeps a cache or a state.
#include "stack/pass.h"

namespace kt {
namespace {

template <class T>
const T* or_null(const std::optional<T>& value) {
  return value ? &*value : nullptr;
}

}  // namespace

void Program::rotate(Slice values, Pairing pairing, int64_t first_column, bool is_inverse) {
  check_slices({values});
  check(values.width % 2 == 0 && !has_dropped_, "a rotation takes pairs of columns, and every token");
  check_below("a column of the RoPE tables", first_column, INT32_MAX);
  const int64_t pairs = values.width / 2;
  rope_columns_ = std::max(rope_columns_, first_column + pairs);
  steps_.push_back([=](Pass& pass) {
    pass.for_each_head(values, [&](int64_t row, int64_t head) {
      const int64_t start = row * pass.rope_stride + first_column;
      apply_rope(pass.cpu.target, pass[values].at(row, head), pairs, pairing, pass.cos + start, pass.sin + start,
                 is_inverse);
    });
  });
}

void Program::grouped_attention(Slice queries, Slice keys, Slice values, float scale, int64_t window,
                                std::span<const float> sinks, Slice out, std::optional<Selected> selected) {
  check_slices({queries, keys, values, out});
  check(queries.width == keys.width && queries.count % keys.count == 0 && keys.count == values.count &&
            out.count == queries.count && out.width == values.width && window >= 0,
        "the heads of queries, keys, values and results do not fit");
  check_selection(selected, keys.count);
  check(!(selected && window), "a selection cannot have a window");
  const GroupedAttention attention{scale, window, data_or_null(sinks, queries.count)};
  const size_t cache = add_cache({keys.count, padded(keys.width) + padded(values.width), window});
  steps_.push_back([=](Pass& pass) {
    attention.run(pass.cpu, pass.sequences, pass.batch.caches[cache], pass[queries], pass[keys], pass[values],
                  or_null(pass[selected]), pass[out]);
  });
}

void Program::latent_attention(Slice queries, Slice latents, LatentAttention attention, Slice out,
                               std::optional<Selected> selected) {
  check_slices({queries, latents, out});
  const auto &keys = attention.keys, &values = attention.values;
  check(keys && values && keys->count() == queries.count && values->count() == queries.count &&
            out.count == queries.count,
        "latent attention takes two matrices a head");
  const int64_t rank = attention.rank(), rotated_width = latents.width - rank;
  check((attention.keys_are_transposed ? keys->rows() : keys->columns()) == rank && rank > 0 && rotated_width >= 0 &&
            attention.plain_width() > 0 && queries.width == attention.plain_width() + rotated_width &&
            out.width == values->rows(),
        "the widths of queries, latents and results do not fit the matrices");
  check_selection(selected, 1);
  const size_t cache = add_cache({1, padded(latents.width), 0});
  steps_.push_back([=](Pass& pass) {
    attention.run(pass.cpu, pass.sequences, pass.batch.caches[cache], pass[queries], pass[latents],
                  or_null(pass[selected]), pass[out]);
  });
}

void Program::compressed_attention(Slice queries, Slice keys, float scale, int64_t window, std::span<const float> sinks,
                                   int64_t tokens_per_entry, std::optional<Slice> entries, Slice out) {
  check_slices({queries, keys, out});
  check(keys.count == 1 && queries.width == keys.width && out.count == queries.count && out.width == keys.width &&
            window > 0,
        "the heads of queries, keys and results do not fit");
  const auto selected = entries ? std::optional(Selected{*entries, tokens_per_entry, false}) : std::nullopt;
  check_selection(selected, 1);
  const CompressedAttention attention{scale, window, data_or_null(sinks, queries.count), tokens_per_entry};
  const size_t cache = add_cache({1, padded(keys.width), window});
  if (tokens_per_entry) add_cache({1, padded(keys.width), 0, tokens_per_entry});
  steps_.push_back([=](Pass& pass) {
    const KVCache &own = pass.batch.caches[cache], *compressed = tokens_per_entry ? &own + 1 : nullptr;
    check(!compressed || compressed->is_half == own.is_half, "the window and the compressed cache differ in type");
    attention.run(pass.cpu, pass.sequences, own, compressed, pass[queries], pass[keys], or_null(pass[selected]),
                  pass[out]);
  });
}

void Program::compress(Slice values, std::optional<Slice> gates, Compressor compressor) {
  check_slices({values, gates.value_or(values)});
  const int64_t halves = 1 + compressor.overlaps, width = values.width / halves;
  check(values.count == 1 && values.width % halves == 0 &&
            (!gates || (gates->count == 1 && gates->width == values.width)),
        "a compressor's values and gates do not fit");
  const size_t cache = add_cache({1, padded(width), 0, compressor.tokens_per_entry});
  data_or_null(compressor.position_bias, compressor.tokens_per_entry * values.width);
  data_or_null(compressor.norm_weights, width);
  const int64_t pairs = compressor.rope.inverse_frequencies.size();
  check_below("a compressor's first rotated column", compressor.first_rotated, width - 2 * pairs + 1);
  if (compressor.first_table_column) {
    check_below("a column of the RoPE tables", *compressor.first_table_column, INT32_MAX);
    rope_columns_ = std::max(rope_columns_, *compressor.first_table_column + pairs);
  }
  const int64_t row_width = compressor.tail_width(values.width, gates.has_value());
  steps_.push_back([=, tail = add_state(compressor.tail_rows() * row_width)](Pass& pass) {
    const Compressor::Inputs inputs{pass[values], gates ? pass[*gates] : Heads{}, pass.cos, pass.sin, pass.rope_stride};
    compressor.run(pass.cpu, pass.sequences, inputs, pass.batch.states[tail], pass.batch.caches[cache]);
  });
}

void Program::select(Slice queries, std::optional<Slice> head_weights, int64_t tokens_per_entry, Slice out) {
  check_slices({queries, head_weights.value_or(queries), out});
  check(out.count == 1 && (!head_weights || head_weights->size() == queries.count), "the indexer's heads do not fit");
  steps_.push_back([=, cache = add_cache({1, padded(queries.width), 0, tokens_per_entry})](Pass& pass) {
    select_entries(pass.cpu, pass.sequences, pass.batch.caches[cache], tokens_per_entry, pass[queries],
                   head_weights ? pass[*head_weights] : Heads{}, pass[out]);
  });
}

void Program::select_blocks(Slice queries, int64_t block_size, int64_t local_blocks, Slice out) {
  check_slices({queries, out});
  check(out.count == queries.count, "the indexer's heads do not fit");
  check_below("the tokens of a block, less one", block_size - 1, INT32_MAX);
  check_below("the number of local blocks", local_blocks, INT32_MAX);
  steps_.push_back([=, cache = add_cache({1, padded(queries.width), 0})](Pass& pass) {
    kt::select_blocks(pass.cpu, pass.sequences, pass.batch.caches[cache], block_size, local_blocks, pass[queries],
                      pass[out]);
  });
}

void Program::ngram_embedding(NGrams ngrams, Slice out) {
  const int64_t history = std::ssize(ngrams.multipliers) - 1, heads = ngrams.sizes.size();
  check(ngrams.table && history > 0 && heads > 0 && heads % history == 0,
        "the n-grams' heads do not fit their lengths");
  check_equal("the number of the heads' offsets", ngrams.offsets.size(), heads);
  for (int64_t head = 0; head < heads; ++head) {
    check_below("a head's first row", ngrams.offsets[head], ngrams.table->rows());
    check_below("a head's number of rows, less one", ngrams.sizes[head] - 1,
                ngrams.table->rows() - ngrams.offsets[head]);
  }
  check_whole(out, heads * ngrams.table->columns());
  check_below("the id of the end of a sequence", ngrams.eos, kExactInFloat);
  take_ids(kExactInFloat);
  steps_.push_back([=, state = add_state(history)](Pass& pass) {
    ngrams.run(pass.cpu, pass.sequences, pass.ids, pass.batch.states[state], pass[out].data);
  });
}

void Program::cache_rows(Slice keys, std::optional<Slice> values, int64_t window) {
  check_slices({keys, values.value_or(keys)});
  check(keys.count == values.value_or(keys).count && window >= 0, "the heads of keys and values do not fit");
  const size_t cache = add_cache({keys.count, padded(keys.width) + (values ? padded(values->width) : 0), window});
  steps_.push_back([=](Pass& pass) {
    if (!values) return store_rows(pass.cpu, pass.sequences, pass.batch.caches[cache], {pass[keys]});
    store_rows(pass.cpu, pass.sequences, pass.batch.caches[cache], {pass[keys], pass[*values]});
  });
}

void Program::causal_conv(std::vector<Slice> parts, std::span<const float> weights, std::span<const float> bias,
                          bool has_silu) {
  int64_t channels = 0;
  for (const Slice& part : parts) {
    check_slices({part});
    channels += part.size();
  }
  check(channels > 0 && weights.size() % channels == 0, "a convolution's weights do not fit its channels");
  const int64_t kernel_size = weights.size() / channels;
  check(kernel_size >= 1 && kernel_size <= kMaxKernelSize, "a convolution's kernel size must be between 1 and 8");
  const CausalConv conv{weights.data(), data_or_null(bias, channels), kernel_size, has_silu};
  steps_.push_back([=, state = add_state(weights.size())](Pass& pass) {
    std::vector<Heads> heads;
    for (const Slice& part : parts) heads.push_back(pass[part]);
    conv.run(pass.cpu, pass.sequences, pass.batch.states[state], heads);
  });
}

void Program::dilated_conv(Slice values, std::span<const float> weights, int64_t dilation) {
  check_whole(values, values.width);
  const DilatedConv conv{weights.data(), std::ssize(weights) / values.width, dilation};
  check(weights.size() % values.width == 0 && conv.kernel_size > 1, "a convolution's weights do not fit its channels");
  check_below("a convolution's dilation, less one", dilation - 1, INT16_MAX);
  steps_.push_back([=, state = add_state(values.width * conv.span())](Pass& pass) {
    conv.run(pass.cpu, pass.sequences, pass.batch.states[state], pass[values]);
  });
}

void Program::delta_rule(Slice queries, Slice keys, Slice values, Slice dt, Slice beta, std::span<const float> a_log,
                         std::span<const float> dt_bias, Slice out, float lower_bound) {
  check_slices({queries, keys, values, dt, beta, out});
  const int64_t heads = out.count;
  check(queries.count == keys.count && queries.width == keys.width && heads % keys.count == 0 &&
            holds_heads(values, heads, out.width) && holds_heads(beta, heads, 1) &&
            (holds_heads(dt, heads, 1) || holds_heads(dt, heads, keys.width)),
        "the heads of the delta rule's inputs and results do not fit");
  check(lower_bound <= 0, "the lower bound of a decay cannot be positive");
  const DeltaRule rule{{data_of("the size of A_log", a_log, heads), data_of("the size of dt_bias", dt_bias, dt.size())},
                       lower_bound};
  steps_.push_back([=, state = add_state(out.size() * keys.width)](Pass& pass) {
    rule.run(pass.cpu, pass.sequences, pass.batch.states[state],
             {pass[queries], pass[keys], pass[values], pass[dt], pass[beta]}, pass[out]);
  });
}

void Program::selective_scan(Slice x, Slice b, Slice c, Slice dt, std::span<const float> a_log,
                             std::span<const float> dt_bias, std::span<const float> skip,
                             std::pair<float, float> dt_limit, Slice out) {
  check_slices({x, b, c, dt, out});
  const int64_t heads = out.count;
  check(b.count == c.count && b.width == c.width && heads % b.count == 0 && holds_heads(x, heads, out.width) &&
            holds_heads(dt, heads, 1),
        "the heads of the scan's inputs and results do not fit");
  check(dt_limit.first <= dt_limit.second && dt_limit.second >= 0, "the limits of dt leave no positive value");
  const Decay decay{data_of("the size of A_log", a_log, heads), data_of("the size of dt_bias", dt_bias, heads)};
  const SelectiveScan scan{decay, data_of("the size of D", skip, heads), dt_limit.first, dt_limit.second};
  steps_.push_back([=, state = add_state(out.size() * b.width)](Pass& pass) {
    scan.run(pass.cpu, pass.sequences, pass.batch.states[state], {pass[x], pass[b], pass[c], pass[dt]}, pass[out]);
  });
}

}  // namespace kt
