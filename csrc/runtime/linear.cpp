#include "runtime/linear.h"

#include <iterator>
#include <numeric>

namespace kt {
namespace {

constexpr int kTransposedTokens = 8;  // that share one decoding of the weights; their sums stay in L1

bool reads_the_same(const Cpu& cpu, const Projection& a, const Projection& b) {
  return a.input == b.input && cpu.kernels(a.matrix->format()).encode == cpu.kernels(b.matrix->format()).encode &&
         !a.matrix->is_reordered() && !b.matrix->is_reordered();
}

struct Encoded {
  const Projection* source;
  Inputs inputs;
};

// Some rows of one matrix.
struct Band {
  const Projection* projection;
  size_t encoded;
  Range rows;

  const std::byte* weights(int64_t row) const { return projection->matrix->panel(projection->index, row); }
};

void multiply(const Cpu& cpu, const Band& band, const Band& next, const Inputs& inputs, Range tokens) {
  const Projection& projection = *band.projection;
  const size_t count = tokens.size();
  const std::byte* batch[kMaxProductTokens];
  for (size_t token = 0; token < count; ++token) batch[token] = inputs.row(tokens.begin + token);

  ProductBlock block(count);
  for_each_piece(band.rows, block.rows(), [&](Range rows) {
    projection.matrix->multiply(cpu, projection.index, rows, {batch, count}, block,
                                rows.end < band.rows.end ? band.weights(rows.end) : next.weights(next.rows.begin));
    for (size_t token = 0; token < count; ++token) {
      if (projection.bias) cpu.target.add_scaled(projection.bias + rows.begin, 1, rows.size(), block.of(token));
      float* out = projection.out + (tokens.begin + token) * projection.out_stride + rows.begin;
      std::copy_n(block.of(token), rows.size(), out);
    }
  });
}

// One of several matrices lies on a single node, so only a call that takes them all has work for every node.
bool is_split(const Cpu& cpu, std::span<const Projection> projections) {
  return cpu.team().nodes.size() > 1 && std::ranges::any_of(projections, [&](const Projection& projection) {
           return projection.matrix->count() <= std::ssize(projections) && projection.matrix->is_split_on(cpu);
         });
}

Range rows_of(const Projection& projection, const Share& share) {
  const Range rows = projection.matrix->rows_in(share, projection.index);
  return {rows.begin, std::clamp(projection.most_rows, rows.begin, rows.end)};
}

void project_share(const Cpu& cpu, const Share& share, std::span<const Projection> projections, int64_t tokens) {
  int64_t all_rows = 0;
  for (const Projection& projection : projections) all_rows += rows_of(projection, share).size();
  if (tokens == 0 || all_rows == 0) return;

  const Partition batches(tokens, ceil_div(tokens, kMaxProductTokens), cpu.target.token_multiple);
  const int64_t band_rows = Partition(all_rows, ceil_div(cpu.wanted_tasks(tokens), batches.count()), kTaskRows).step();
  std::vector<Encoded> encoded;
  std::vector<Band> bands;
  for (const Projection& projection : projections) {
    const Matrix& matrix = *projection.matrix;
    const Range own_rows = rows_of(projection, share);
    if (own_rows.size() == 0) continue;
    if (encoded.empty() || !reads_the_same(cpu, *encoded.back().source, projection)) {
      encoded.push_back({&projection, Inputs(cpu.kernels(matrix.format()), tokens, matrix.columns())});
    }
    for_each_piece(own_rows, band_rows, [&](Range rows) { bands.push_back({&projection, encoded.size() - 1, rows}); });
  }

  cpu.for_each_row(encoded.size() * tokens, projections.front().matrix->columns(), [&](int64_t row) {
    auto& [source, inputs] = encoded[row / tokens];
    inputs.encode(row % tokens, source->matrix->order(source->index),
                  source->input + row % tokens * source->input_stride);
  });

  // A task's inputs stay in cache while its band streams past, and the next task takes the same band.
  parallel_for(cpu.team(), batches.count() * bands.size(), [&](int64_t task) {
    const Band& band = bands[task / batches.count()];
    const Band& next = bands[std::min<size_t>((task + cpu.threads) / batches.count(), bands.size() - 1)];
    multiply(cpu, band, next, encoded[band.encoded].inputs, batches[task % batches.count()]);
  });
}

void multiply_transposed(const Cpu& cpu, const Projection& projection, Range tokens) {
  const Matrix& matrix = *projection.matrix;
  const ColumnOrder order = matrix.order(projection.index);
  const int64_t count = tokens.size(), stride = round_up(matrix.rows(), kPanelRows);
  thread_local std::vector<float> factors;
  factors.assign(count * stride, 0);  // zeros for the last panel's padding
  for (int64_t token = 0; token < count; ++token) {
    const float* input = projection.input + (tokens.begin + token) * projection.input_stride;
    std::copy_n(input, matrix.rows(), factors.begin() + token * stride);
  }

  for_each_piece({0, matrix.columns()}, kGroupColumns, [&](Range columns) {
    WideGroup weights, sums[kTransposedTokens];
    std::fill_n(sums, count, WideGroup{});
    for (int64_t row = 0; row < matrix.rows(); row += kPanelRows) {
      matrix.widen(cpu, projection.index, row, columns.begin, weights);
      for (int64_t token = 0; token < count; ++token) {
        cpu.target.add_scaled_rows(weights, &factors[token * stride + row], sums[token]);
      }
    }
    for (int64_t token = 0; token < count; ++token) {
      float* out = projection.out + (tokens.begin + token) * projection.out_stride;
      for (int64_t column = columns.begin; column < columns.end; ++column) {
        const float* lanes = sums[token].values[column - columns.begin];
        out[order.empty() ? column : order[column]] = std::reduce(lanes, lanes + kPanelRows);
      }
    }
  });
}

}  // namespace

void project(const Cpu& cpu, std::span<const Projection> projections, int64_t tokens) {
  for_each_share(cpu, is_split(cpu, projections),
                 [&](const Cpu& local, const Share& share) { project_share(local, share, projections, tokens); });
}

void project_transposed(const Cpu& cpu, std::span<const Projection> projections, int64_t tokens) {
  if (tokens == 0) return;
  const Partition batches(tokens, ceil_div(tokens, kTransposedTokens), 1);
  const auto project_all = [&](const Cpu& local, std::span<const Projection> own) {
    parallel_for(local.team(), own.size() * batches.count(), [&](int64_t task) {
      multiply_transposed(local, own[task / batches.count()], batches[task % batches.count()]);
    });
  };
  // Each result sums over all of a matrix's rows, so a node can take only whole matrices.
  const auto has_whole_shares = [](const Projection& each) {
    return each.matrix->count() > 1 && each.matrix->rows() > 0;
  };
  if (!is_split(cpu, projections) || !std::ranges::all_of(projections, has_whole_shares)) {
    return project_all(cpu, projections);
  }
  for_each_share(cpu, true, [&](const Cpu& local, const Share& share) {
    std::vector<Projection> own;
    std::ranges::copy_if(projections, std::back_inserter(own),
                         [&](const Projection& each) { return each.matrix->rows_in(share, each.index).size() > 0; });
    project_all(local, own);
  });
}

}  // namespace kt
