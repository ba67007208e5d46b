"""The indexer: one kernel scores the entries that each token sees, and another chooses the best by radix selection.

A token that sees no more entries than it may choose gets them all, and none is scored. Queries are [tokens, heads,
width]. A selection is fp32 [tokens, heads, budget]. `longest` bounds the contexts, in tokens.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from ktransformers.kernels.gpu.attention.triton_backend import load_rows, padded
from ktransformers.kernels.gpu.device import HOPPER, Gpu
from ktransformers.kernels.gpu.sparse.contexts import PagedRows, context_of, row_starts
from ktransformers.kernels.gpu.views import View, head_starts, load_floats, places, view_of

MAX_SCORES = 1 << 24  # at a time, for as many tokens as that allows
_SCORED_ROWS = 64  # by a program at a time
_RESIDENT = 4  # scoring programs that a multiprocessor holds at once
_MAX_THREADS = 512  # of a program that chooses
_LOWEST_RANK = tl.constexpr(-(2**31))


def select(
    gpu: Gpu, queries: torch.Tensor, head_weights: torch.Tensor | None, keys: PagedRows, longest: int, out: torch.Tensor
) -> None:
    """An entry is a row of `keys`. `head_weights` has a column for each head, and `out` has one head."""
    _, heads, width = queries.shape
    entries = longest // keys.TOKENS_PER_ROW.value

    def score(tokens: slice, scores: View) -> None:
        gpu.launch(
            _score_rows_kernel,
            _grid(gpu, len(scores.start), triton.cdiv(entries, _SCORED_ROWS)),
            view_of(queries[tokens]),
            None if head_weights is None else view_of(head_weights[tokens]),
            *(keys.part(tokens), scores),
            BUDGET=out.shape[2],
            HEADS=padded(heads),
            COLUMNS=padded(width),
            ROWS=_SCORED_ROWS,
            num_stages=3,
        )

    _choose(gpu, score, keys, entries, 1, out)


def select_blocks(
    gpu: Gpu, queries: torch.Tensor, keys: PagedRows, longest: int, size: int, local_blocks: int, out: torch.Tensor
) -> None:
    """An entry is a run of `size` rows, and the last may be unfinished. Each head has its own selection."""
    _, heads, width = queries.shape
    entries = triton.cdiv(longest, size)

    def score(tokens: slice, scores: View) -> None:
        gpu.launch(
            _score_blocks_kernel,
            _grid(gpu, len(scores.start), entries),
            *(view_of(queries[tokens]), keys.part(tokens), scores),
            BUDGET=out.shape[2],
            SIZE=size,
            LOCAL_BLOCKS=local_blocks,
            HEADS=padded(heads),
            COLUMNS=padded(width),
            ROWS=min(padded(size), _SCORED_ROWS),
            num_stages=3,
        )

    _choose(gpu, score, keys, entries, size, out)


def _grid(gpu: Gpu, tokens: int, tiles: int) -> tuple[int, int]:
    """Few tokens split their contexts, until the GPU is full."""
    return tokens, min(tiles, triton.cdiv(_RESIDENT * gpu.multiprocessors, tokens))


def _choose(
    gpu: Gpu, score: Callable[[slice, View], None], keys: PagedRows, entries: int, entry_rows: int, out: torch.Tensor
) -> None:
    count, heads, budget = out.shape
    needs_scores = entries > budget
    width = 16 * triton.cdiv(entries, 16) if needs_scores else 16  # so that every length has the same alignment
    step = max(1, MAX_SCORES // (heads * width))
    buffer = out.new_empty((min(count, step), heads, width))
    thread_ranks = 8 if gpu.capability > HOPPER else 16  # more would spill
    ranked = min(16 * padded(budget), _MAX_THREADS * thread_ranks)
    for tokens in (slice(first, first + step) for first in range(0, count, step)):
        # The width is no constant of the kernels, or each length of context would compile its own.
        scores = View(buffer[: len(out[tokens])], heads * width, width, tl.constexpr(0), tl.constexpr(0))
        if needs_scores:
            score(tokens, scores)
        gpu.launch(
            _choose_kernel,
            (len(scores.start), heads),
            *(scores, keys.part(tokens), view_of(out[tokens])),
            ENTRY_ROWS=entry_rows,
            RANKED=ranked,
            num_warps=triton.cdiv(ranked, 32 * thread_ranks),
            maxnreg=128,
        )


@triton.jit
def _score_rows_kernel(
    queries: tl.tuple,
    head_weights: tl.tuple,
    keys: tl.tuple,
    scores: tl.tuple,
    BUDGET: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The grid is (tokens, splits), and a token's splits take its tiles in turn."""
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS
    length, table = context_of(keys, token)
    count = length // keys.TOKENS_PER_ROW
    if (count <= BUDGET) | (first >= count):
        return
    head = tl.arange(0, HEADS)
    is_head = head < queries.COLUMNS // queries.WIDTH
    query = load_rows(head_starts(queries, token, head), is_head, queries.WIDTH, COLUMNS).to(tl.bfloat16)
    if head_weights is not None:
        weights = load_floats(places(head_weights, token, head), is_head)
    for start in range(first, count, tl.num_programs(1) * ROWS):
        rows = start + tl.arange(0, ROWS)
        key = load_rows(row_starts(keys, table, rows, rows < count), rows < count, queries.WIDTH, COLUMNS)
        products = tl.maximum(tl.dot(key, query.T), 0.0)
        if head_weights is not None:
            products *= weights[None, :]
        tl.store(head_starts(scores, token, 0) + rows, tl.sum(products, 1), rows < count)


@triton.jit
def _score_blocks_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    scores: tl.tuple,
    BUDGET: tl.constexpr,
    SIZE: tl.constexpr,
    LOCAL_BLOCKS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The grid is (tokens, splits), and a token's splits take its blocks in turn."""
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length, table = context_of(keys, token)
    count = tl.cdiv(length, SIZE)
    if (count <= BUDGET) | (first >= count):
        return
    head = tl.arange(0, HEADS)
    is_head = head < queries.COLUMNS // queries.WIDTH
    query = load_rows(head_starts(queries, token, head), is_head, queries.WIDTH, COLUMNS).to(tl.bfloat16)
    for block in range(first, count, tl.num_programs(1)):
        best = tl.full([ROWS, HEADS], float("-inf"), tl.float32)
        for start in tl.static_range(0, SIZE, ROWS):
            rows = block * SIZE + start + tl.arange(0, ROWS)
            is_visible = rows < tl.minimum((block + 1) * SIZE, length)
            key = load_rows(row_starts(keys, table, rows, is_visible), is_visible, queries.WIDTH, COLUMNS)
            best = tl.where(is_visible[:, None], tl.maximum(best, tl.dot(key, query.T)), best)
        score = tl.where(block >= count - LOCAL_BLOCKS, float("inf"), tl.max(best, 0))
        tl.store(head_starts(scores, token, head) + block, score, is_head)


@triton.jit
def _choose_kernel(
    scores: tl.tuple, keys: tl.tuple, out: tl.tuple, ENTRY_ROWS: tl.constexpr, RANKED: tl.constexpr
) -> None:
    """The grid is (tokens, heads)."""
    BUDGET: tl.constexpr = out.WIDTH
    token, head, offsets = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, RANKED)
    length, _ = context_of(keys, token)
    count = tl.cdiv(length // keys.TOKENS_PER_ROW, ENTRY_ROWS)
    own, chosen = head_starts(scores, token, head), head_starts(out, token, head)
    if count <= BUDGET:
        for start in range(0, BUDGET, RANKED):
            entries = start + offsets
            tl.store(chosen + entries, tl.where(entries < count, entries, -1).to(tl.float32), entries < BUDGET)
        return

    cut, shift, room = _find_cut(own, count, BUDGET, RANKED)
    taken = 0
    for start in range(0, count, RANKED):
        entries = start + offsets
        prefixes = _load_ranks(own, entries, count) >> shift
        is_tied = (prefixes == cut) & (entries < count)
        is_taken = (prefixes > cut) | (is_tied & (tl.cumsum(is_tied.to(tl.int32), 0) <= room))
        tl.store(chosen + taken + tl.cumsum(is_taken.to(tl.int32), 0) - 1, entries.to(tl.float32), is_taken)
        room -= tl.sum(is_tied.to(tl.int32))
        taken += tl.sum(is_taken.to(tl.int32))


@triton.jit
def _find_cut(
    scores: tl.tensor, count: tl.tensor, BUDGET: tl.constexpr, RANKED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The best ranks are those with `rank >> shift > cut`, and the first `room` of those with `rank >> shift == cut`.

    Each pass over the scores finds two more bits of the cut, until it divides no two ranks or has all the bits.
    """
    least, cut, shift = -2, 0, 32  # `least` is the first of the four values that the next cut may have
    above, reaching = 0, count  # how many lie above the cut, and on or above it
    while (shift > 0) & (reaching > BUDGET):
        shift -= 2
        ones, twos, threes = tl.zeros([RANKED], tl.int32), tl.zeros([RANKED], tl.int32), tl.zeros([RANKED], tl.int32)
        for start in range(0, count, RANKED):
            prefixes = _load_ranks(scores, start + tl.arange(0, RANKED), count) >> shift
            ones += (prefixes > least).to(tl.int32)
            twos += (prefixes > least + 1).to(tl.int32)
            threes += (prefixes > least + 2).to(tl.int32)
        totals, cut = (tl.sum(ones), tl.sum(twos), tl.sum(threes)), least
        for digit in tl.static_range(3):
            is_enough = totals[digit] >= BUDGET
            cut += is_enough.to(tl.int32)
            reaching = tl.where(is_enough, totals[digit], reaching)
            above = tl.where(is_enough, above, tl.maximum(above, totals[digit]))
        least = cut << 2
    return cut, shift, BUDGET - above


@triton.jit
def _load_ranks(scores: tl.tensor, entries: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Integers in the order of the scores, in which the two zeros are equal. A NaN has one too."""
    bits = tl.load(scores + entries, entries < count, 0).to(tl.int32, bitcast=True)
    return tl.where(entries < count, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _LOWEST_RANK)
