"""Attention that gathers its keys row by row: a token's most recent ones, and the entries that it has selected.

A program serves one token and a tile of the heads that share its keys. Few tokens split their keys among several
programs, whose results are merged as in dense decode. Views are bf16 [tokens, heads, width].
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ktransformers.kernels.gpu.attention.triton_backend import (
    LOG2_E,
    LOWEST,
    load_rows,
    merge_splits,
    padded,
    store_rows,
)
from ktransformers.kernels.gpu.device import HOPPER, Gpu
from ktransformers.kernels.gpu.sparse.contexts import PagedRows, context_of, row_starts
from ktransformers.kernels.gpu.views import head_starts, load_floats, view_of

MAX_SPLITS = 32
_TILE_HEADS = 16
_PROGRAMS = 2  # for each multiprocessor; the keys are split until there are that many
# Two tiles of rows are in flight. That takes two stages for them, for the block table and for a selection.
_DIRECT_STAGES, _LISTED_STAGES = tl.constexpr(5), tl.constexpr(7)


class Recent(NamedTuple):
    """A token's last keys: those in a window, or those after the last complete entry, or else all."""

    cache: PagedRows
    window: int = 0
    tokens_per_entry: int = 0


class Selected(NamedTuple):
    cache: PagedRows
    entries: torch.Tensor | None  # fp32 [tokens, 1 or KV heads, budget], or None for all the rows that are complete
    rows_per_entry: int = 1


class _Sizes(NamedTuple):
    """A cached row is the key, the RoPE key and the value. Without a value of its own, that is the key."""

    KEY: tl.constexpr
    ROPE: tl.constexpr
    VALUE: tl.constexpr
    PADDED_KEY: tl.constexpr
    PADDED_ROPE: tl.constexpr
    PADDED_VALUE: tl.constexpr
    HAS_VALUE: tl.constexpr


def attend(
    gpu: Gpu,
    queries: torch.Tensor,
    recent: Recent | None,
    selected: Selected | None,
    scale: float,
    out: torch.Tensor,
    sinks: torch.Tensor | None = None,
    rope_queries: torch.Tensor | None = None,
    max_splits: int = MAX_SPLITS,
) -> None:
    """One softmax over both kinds of keys, whose rows must be alike. A token that has none gets zeros."""
    (tokens, heads, value), key = out.shape, queries.shape[2]
    rope = 0 if rope_queries is None else rope_queries.shape[2]
    _, _, kv_heads, row_width = next(each for each in (recent, selected) if each).cache.rows.shape
    widths = key, rope, value
    tile = 64 if max(widths) <= 128 else 32
    head_tiles = kv_heads * triton.cdiv(heads // kv_heads, _TILE_HEADS)
    entries = selected.entries if selected else None
    splits = min(_PROGRAMS * gpu.multiprocessors // (tokens * head_tiles), max_splits)
    if selected and entries is not None:
        splits = min(splits, triton.cdiv(entries.shape[2] * selected.rows_per_entry, tile))
    elif recent and recent.window and not selected:
        splits = min(splits, triton.cdiv(recent.window, tile))

    partials, lse = out, None
    if splits > 1:
        partials = out.new_empty((tokens * splits, heads, value), dtype=torch.float32)
        lse = partials.new_empty((tokens * splits, heads))
    gpu.launch(
        _attend_kernel,
        (tokens * head_tiles, max(splits, 1)),
        *(view_of(queries), None if rope_queries is None else view_of(rope_queries)),
        *(recent.cache if recent else None, selected.cache if selected else None),
        *(None if entries is None else view_of(entries), sinks, view_of(partials), lse, float(scale)),
        _Sizes(*map(tl.constexpr, (*widths, *map(padded, widths), row_width > key + rope))),
        HEADS=heads,
        GROUP=heads // kv_heads,
        WINDOW=recent.window if recent else 0,
        TAIL=recent.tokens_per_entry if recent else 0,
        ENTRY_ROWS=selected.rows_per_entry if selected else 1,
        TILE_HEADS=_TILE_HEADS,
        TILE_ROWS=tile,
        num_warps=8 if rope and gpu.capability > HOPPER else 4,  # fewer would spill there
        maxnreg=255,  # or the assembler would spill a few to fit more programs
    )
    if lse is not None:
        merge_splits(gpu, partials, lse, None, None, out)


@triton.jit
def _attend_kernel(
    queries: tl.tuple,
    rope_queries: tl.tuple,
    recent: tl.tuple,
    selected: tl.tuple,
    entries: tl.tuple,
    sinks: tl.tensor,
    out: tl.tuple,  # [tokens * splits, heads, width]: each split's own attention output
    lse: tl.tensor,  # [tokens * splits, heads]: and the log-sum-exp of its scores
    scale: tl.tensor,
    sizes: tl.tuple,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    TAIL: tl.constexpr,
    ENTRY_ROWS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """The grid is (every token's tiles of heads, splits), and a token's splits take its tiles of rows in turn."""
    GROUP_TILES: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    HEAD_TILES: tl.constexpr = HEADS // GROUP * GROUP_TILES
    token, head_tile = (tl.program_id(0) // HEAD_TILES).to(tl.int64), tl.program_id(0) % HEAD_TILES
    split, stride, offsets = tl.program_id(1), tl.num_programs(1) * TILE_ROWS, tl.arange(0, TILE_ROWS)
    kv_head, members = head_tile // GROUP_TILES, head_tile % GROUP_TILES * TILE_HEADS + tl.arange(0, TILE_HEADS)
    heads, is_head = kv_head * GROUP + members, members < GROUP
    query = load_rows(head_starts(queries, token, heads), is_head, sizes.KEY, sizes.PADDED_KEY)
    rope_query = query
    if rope_queries is not None:
        rope_query = load_rows(head_starts(rope_queries, token, heads), is_head, sizes.ROPE, sizes.PADDED_ROPE)

    # The first split starts with the sink, a key whose value is zeros. Without one, that key weighs nothing.
    maximum = tl.full([TILE_HEADS], LOWEST, tl.float32)
    if sinks is not None:
        sink = load_floats(sinks + heads, is_head) * LOG2_E
        maximum = tl.where(split == 0, tl.maximum(maximum, sink), maximum)
    softmax = maximum, tl.full([TILE_HEADS], 1, tl.float32), tl.zeros([TILE_HEADS, sizes.PADDED_VALUE], tl.float32)

    if selected is not None:
        length, table = context_of(selected, token)
        visible = length // selected.TOKENS_PER_ROW
        if TAIL:  # a selection may have the unfinished entry too
            visible -= visible % TAIL
        count = visible
        if entries is not None:
            chosen = head_starts(entries, token, kv_head if entries.COLUMNS > entries.WIDTH else 0)
            count = tl.minimum(tl.cdiv(visible, ENTRY_ROWS), entries.WIDTH) * ENTRY_ROWS
        for start in tl.range(
            split * TILE_ROWS, count, stride, num_stages=_DIRECT_STAGES if entries is None else _LISTED_STAGES
        ):
            rows = start + offsets
            if entries is not None:
                entry = tl.load(chosen + rows // ENTRY_ROWS, rows < count, -1).to(tl.int32)
                rows = entry * ENTRY_ROWS + rows % ENTRY_ROWS
            is_visible = (rows >= 0) & (rows < visible)
            starts = row_starts(selected, table, rows, is_visible) + kv_head * selected.WIDTH
            softmax = _take_in(softmax, query, rope_query, starts, is_visible, scale, sizes)
    if recent is not None:
        length, table = context_of(recent, token)
        first = tl.maximum(length - WINDOW, 0) if WINDOW else length - length % TAIL if TAIL else 0
        for start in tl.range(first + split * TILE_ROWS, length, stride, num_stages=_DIRECT_STAGES):
            is_visible = start + offsets < length
            starts = row_starts(recent, table, start + offsets, is_visible) + kv_head * recent.WIDTH
            softmax = _take_in(softmax, query, rope_query, starts, is_visible, scale, sizes)

    maximum, total, weighted = softmax
    result = token * tl.num_programs(1) + split
    store_rows(head_starts(out, result, heads), is_head, weighted * (1 / total)[:, None], sizes.VALUE)
    if lse is not None:
        tl.store(lse + result * HEADS + heads, maximum + tl.log2(total), is_head)


@triton.jit
def _take_in(
    softmax: tl.tuple,
    query: tl.tensor,
    rope_query: tl.tensor,
    starts: tl.tensor,
    is_visible: tl.tensor,
    scale: tl.tensor,
    sizes: tl.tuple,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax, which has each head's maximum, total and weighted values."""
    maximum, total, weighted = softmax
    key = load_rows(starts, is_visible, sizes.KEY, sizes.PADDED_KEY)
    value = key
    if sizes.HAS_VALUE:
        value = load_rows(starts + sizes.KEY + sizes.ROPE, is_visible, sizes.VALUE, sizes.PADDED_VALUE)
    scores = tl.dot(query, key.T)
    if sizes.ROPE:
        scores = tl.dot(rope_query, load_rows(starts + sizes.KEY, is_visible, sizes.ROPE, sizes.PADDED_ROPE).T, scores)
    scores = tl.where(is_visible[None, :], scores * (scale * LOG2_E), float("-inf"))
    new_maximum = tl.maximum(maximum, tl.max(scores, 1))
    decay, weights = tl.exp2(maximum - new_maximum), tl.exp2(scores - new_maximum[:, None])
    weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None])
    return new_maximum, total * decay + tl.sum(weights, 1), weighted
