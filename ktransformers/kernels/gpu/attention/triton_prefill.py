"""Causal flash attention over one sequence, in Triton."""

import torch
import triton
import triton.language as tl

from ktransformers.kernels.gpu.attention.tiles import PrefillTile, padded, prefill_tile
from ktransformers.kernels.gpu.attention.triton_common import LOG2_E, LOWEST, load_rows, store_rows
from ktransformers.kernels.gpu.device import Gpu


@triton.jit(do_not_specialize=["count", "length", "window"])
def prefill_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    shared_keys: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    out_stride: tl.tensor,
    out_head_stride: tl.tensor,
    shared_stride: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    HAS_WINDOW: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    # The last queries have the most to do, so they start first.
    first_query = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE_QUERIES
    head = tl.program_id(1).to(tl.int64)
    tokens = first_query + tl.arange(0, TILE_QUERIES)
    query_rows = queries + head * query_head_stride + tokens.to(tl.int64) * query_stride
    query = load_rows(query_rows, tokens < count, KEY, PADDED_KEY)
    if ROPE:
        rope_query = load_rows(query_rows + KEY, tokens < count, ROPE, PADDED_ROPE)
    keys += head // GROUP * key_head_stride
    values += head // GROUP * value_head_stride

    # Three runs of tiles: those that the window's edge crosses, those that every query sees, and the diagonal.
    positions = tl.minimum(length - count + tokens, length - 1)
    earliest = length - count + first_query
    end = tl.minimum(earliest + TILE_QUERIES, length)
    begin = tl.maximum(earliest + 1 - window, 0)
    diagonal = begin + (earliest + 1 - begin) // TILE_KEYS * TILE_KEYS
    inside = tl.minimum(begin + tl.cdiv(tl.maximum(end - window, 0) - begin, TILE_KEYS) * TILE_KEYS, diagonal)
    bounds = begin, inside, diagonal, end

    # The sink is a key whose value is zeros. Without one, that key weighs nothing.
    peak = tl.full([TILE_QUERIES], LOWEST, tl.float32)
    if sinks is not None:
        peak = tl.maximum(peak, tl.load(sinks + head) * LOG2_E)
    total = tl.full([TILE_QUERIES], 1, tl.float32)
    weighted = tl.zeros([TILE_QUERIES, PADDED_VALUE], tl.float32)
    offsets = tl.arange(0, TILE_KEYS)
    for run in tl.static_range(0 if HAS_WINDOW else 1, 3):
        for start in range(bounds[run], bounds[run + 1], TILE_KEYS):
            exists = start + offsets < end if run == 2 else tl.full([TILE_KEYS], True, tl.int1)
            far = tl.cast(start, tl.int64)
            key = load_rows(keys + far * key_stride + offsets * key_stride, exists, KEY, PADDED_KEY)
            scores = tl.dot(query, key.T)
            if ROPE:
                shared_rows = shared_keys + far * shared_stride + offsets * shared_stride
                scores = tl.dot(rope_query, load_rows(shared_rows, exists, ROPE, PADDED_ROPE).T, scores)
            if run != 1:
                age = positions[:, None] - (start + offsets)[None, :]
                is_visible = (age >= 0) & (age < window) if HAS_WINDOW else age >= 0
                scores = tl.where(is_visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
            decay = tl.exp2(peak - new_peak)
            weights = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None])
            total = total * decay + tl.sum(weights, 1)
            value = load_rows(values + far * value_stride + offsets * value_stride, exists, VALUE, PADDED_VALUE)
            weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None])
            peak = new_peak

    out_rows = out + head * out_head_stride + tokens.to(tl.int64) * out_stride
    store_rows(out_rows, tokens < count, weighted * (1 / total)[:, None], VALUE)


def prefill(
    gpu: Gpu,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    out: torch.Tensor,
    scale: float,
    window: int = 0,
    sinks: torch.Tensor | None = None,
    shared_keys: torch.Tensor | None = None,
    tile: PrefillTile | None = None,
) -> None:
    count, heads, _ = queries.shape
    length, kv_heads, key_width = keys.shape
    rope, value_width = queries.shape[2] - key_width, values.shape[2]
    if not count:
        return
    tile = tile or prefill_tile(gpu.capability, key_width, value_width)
    gpu.launch(
        prefill_kernel,
        (triton.cdiv(count, tile.queries), heads),
        *(queries, keys, values, shared_keys, sinks, out),
        *(stride for tensor in (queries, keys, values, out) for stride in tensor.stride()[:2]),
        0 if shared_keys is None else shared_keys.stride(0),
        *(count, length, window or length, float(scale)),
        GROUP=heads // kv_heads,
        KEY=key_width,
        ROPE=rope,
        VALUE=value_width,
        HAS_WINDOW=window > 0,
        PADDED_KEY=padded(key_width),
        PADDED_ROPE=padded(rope),
        PADDED_VALUE=padded(value_width),
        TILE_QUERIES=tile.queries,
        TILE_KEYS=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
