"""The compressor: one kernel pools the entries that the new tokens complete, and another then moves the tail on.

A token's *parts* are its values, perhaps its gates, and perhaps its cos and its sin, each [tokens, 1, width]. A slot of
the tail is fp32, with a row of them for each token from the start of the first entry that a later one will need.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ktransformers.kernels.gpu.attention.triton_backend import LOWEST
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.rope import PAD_SLOT_ID
from ktransformers.kernels.gpu.sparse.contexts import PagedRows, context_of, sequence_of, slots_of
from ktransformers.kernels.gpu.states import State, slot_start, span_of
from ktransformers.kernels.gpu.views import load_floats, places, view_of

_POOLED_VALUES = 2048  # by a program at a time
_TAIL_ROWS, _TAIL_COLUMNS = 16, 64  # likewise
_NO_SLOT = tl.constexpr(PAD_SLOT_ID)


class Entries(NamedTuple):
    """A row for each token, of which only those count that have a slot."""

    slots: torch.Tensor  # in the cache, for the entry that the token completes
    pooled: torch.Tensor  # fp32 [tokens, 1, width]
    tables: tuple[torch.Tensor, ...]  # the cos and sin of the entry's first token, if the tail keeps them


class _Layout(NamedTuple):
    SIZE: tl.constexpr  # of an entry, in tokens
    OVERLAP: tl.constexpr  # 0 or 1 earlier entries
    ROW: tl.constexpr  # of the tail


def compress(
    gpu: Gpu,
    values: torch.Tensor,
    gates: torch.Tensor | None,
    position_bias: torch.Tensor | None,
    tables: tuple[torch.Tensor, torch.Tensor] | None,
    overlaps: bool,
    tail: State,
    cache: PagedRows,
) -> Entries:
    """`tables` are the tokens' cos and sin, if the tail keeps them. `position_bias` is contiguous."""
    tokens, width, size = len(values), values.shape[2] // (1 + overlaps), cache.TOKENS_PER_ROW.value
    kept = [table[:, None] for table in tables or () for _ in range(2)]
    parts = [each for each in (values, gates, *kept) if each is not None]
    layout = _Layout(*map(tl.constexpr, (size, int(overlaps), sum(part.shape[2] for part in parts))))
    views, rows = tuple(map(view_of, parts)), (1 + overlaps) * size

    firsts = tuple(table.new_empty(table.shape) for table in tables or ())
    pooled = values.new_empty((tokens, 1, width), dtype=torch.float32)
    entries = Entries(values.new_empty(tokens, dtype=torch.int64), pooled, firsts)
    columns = triton.next_power_of_2(width)
    gpu.launch(
        _pool_kernel,
        (tokens,),
        *(views, position_bias, tail, cache, layout, entries.slots, pooled, *(firsts or (None, None))),
        HAS_GATES=gates is not None,
        ROWS=min(triton.next_power_of_2(rows), triton.cdiv(_POOLED_VALUES, columns)),
        COLUMNS=columns,
        PAIRS=triton.next_power_of_2(tables[0].shape[1]) if tables else 0,
    )
    gpu.launch(
        _tail_kernel,
        (sum(triton.cdiv(part.shape[2], _TAIL_COLUMNS) for part in parts), len(tail.spans)),
        *(views, tail, cache, layout),
        ROWS=min(triton.next_power_of_2(rows), _TAIL_ROWS),
        COLUMNS=_TAIL_COLUMNS,
    )
    return entries


@triton.jit
def _pool_kernel(
    parts: tl.tuple,
    position_bias: tl.tensor,
    tail: tl.tuple,
    cache: tl.tuple,
    layout: tl.tuple,
    slots: tl.tensor,
    pooled: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HAS_GATES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """The grid is the tokens. The softmax is an online one, over tiles of the entry's tokens."""
    SPAN: tl.constexpr = (1 + layout.OVERLAP) * layout.SIZE
    WIDTH: tl.constexpr = parts[0].WIDTH // (1 + layout.OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    length, table = context_of(cache, token)
    start, _, stop, _, slot = span_of(tail, sequence_of(cache, token))
    if (token >= stop) | (length % layout.SIZE != 0):
        tl.store(slots + token, _NO_SLOT)
        return
    tl.store(slots + token, slots_of(cache, table, length // layout.SIZE - 1, True))
    history = slot_start(tail, slot, tl.float32, layout.ROW), start, length - 1 - (token - start).to(tl.int32)

    column = tl.arange(0, COLUMNS)[None, :]
    maximum = tl.full([1, COLUMNS], LOWEST, tl.float32)
    total, weighted = tl.zeros([1, COLUMNS], tl.float32), tl.zeros([1, COLUMNS], tl.float32)
    for first in range(0, SPAN, ROWS):
        place = first + tl.arange(0, ROWS)[:, None]
        number, source = length - SPAN + place, place // layout.SIZE * WIDTH + column
        exists = (place < SPAN) & (number >= 0) & (column < WIDTH)
        logits = tl.zeros([ROWS, COLUMNS], tl.float32)
        if HAS_GATES:
            logits += _load_tokens(parts[1], parts[0].WIDTH, history, number, source, exists, layout)
        if position_bias is not None:
            logits += load_floats(position_bias + place % layout.SIZE * parts[0].WIDTH + source, exists)
        logits = tl.where(exists, logits, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(logits, 0, keep_dims=True))
        decay, weights = tl.exp(maximum - new_maximum), tl.exp(logits - new_maximum)
        values = _load_tokens(parts[0], 0, history, number, source, exists, layout)
        total = total * decay + tl.sum(weights, 0, keep_dims=True)
        weighted = weighted * decay + tl.sum(weights * values, 0, keep_dims=True)
        maximum = new_maximum
    tl.store(pooled + token * WIDTH + column, weighted / total, column < WIDTH)

    if cos is not None:
        COS: tl.constexpr = 2 if HAS_GATES else 1
        TABLE: tl.constexpr = parts[COS].WIDTH
        pair, leader = tl.arange(0, PAIRS), length - layout.SIZE
        own_cos = _load_tokens(parts[COS], layout.ROW - 4 * TABLE, history, leader, pair, pair < TABLE, layout)
        own_sin = _load_tokens(parts[COS + 2], layout.ROW - 2 * TABLE, history, leader, pair, pair < TABLE, layout)
        tl.store(cos + token * TABLE + pair, own_cos, pair < TABLE)
        tl.store(sin + token * TABLE + pair, own_sin, pair < TABLE)


@triton.jit
def _tail_kernel(
    parts: tl.tuple, tail: tl.tuple, cache: tl.tuple, layout: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """The grid is (every part's blocks of columns, sequences)."""
    start, first_past, stop, _, slot = span_of(tail, tl.program_id(1))
    if start >= stop:
        return
    length, _ = context_of(cache, start)
    own, cached = slot_start(tail, slot, tl.float32, layout.ROW), length - 1
    history, block, offset = (own, start, cached), tl.program_id(0), 0
    for index in tl.static_range(len(parts)):
        blocks = (parts[index].WIDTH + COLUMNS - 1) // COLUMNS
        if (block >= 0) & (block < blocks):
            column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            for token in range(first_past, stop):
                past = tl.load(tail.past_slots + token)
                if past >= 0:
                    target = slot_start(tail, past, tl.float32, layout.ROW)
                    _store_tail(target, cached + token - start, parts[index], offset, history, column, layout, ROWS)
            _store_tail(own, cached + stop - start, parts[index], offset, history, column, layout, ROWS)
        block, offset = block - blocks, offset + parts[index].WIDTH


@triton.jit
def _store_tail(
    target: tl.tensor,
    length: tl.tensor,
    part: tl.tuple,
    offset: tl.tensor,
    history: tl.tuple,
    column: tl.tensor,
    layout: tl.tuple,
    ROWS: tl.constexpr,
) -> None:
    """As it is after so many tokens. Rows move only toward the first, so taking them in order overwrites no source."""
    SPAN: tl.constexpr = (1 + layout.OVERLAP) * layout.SIZE
    for first in range(0, SPAN, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        number, is_inside = _first_kept(length, layout) + row, (row < SPAN) & (column < part.WIDTH)
        exists = is_inside & (number >= 0) & (number < length)
        values = _load_tokens(part, offset, history, number, column, exists, layout)
        tl.debug_barrier()  # one thread writes where another reads
        tl.store(target + row * layout.ROW + offset + column, values, is_inside)


@triton.jit
def _load_tokens(
    part: tl.tuple,
    offset: tl.tensor,
    history: tl.tuple,
    number: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    layout: tl.tuple,
) -> tl.tensor:
    """By their numbers in the sequence. Those before this step come from its tail, where the part is at `offset`.

    `history` is that tail, the sequence's first row in the step, and its number of earlier tokens.
    """
    own, start, cached = history
    new = load_floats(places(part, start + number - cached, column), mask & (number >= cached))
    kept = own + (number - _first_kept(cached, layout)) * layout.ROW + offset + column
    return new + load_floats(kept, mask & (number < cached))


@triton.jit
def _first_kept(length: tl.tensor, layout: tl.tuple) -> tl.tensor:
    """The number of the token in the tail's first row, which may be negative."""
    return (length // layout.SIZE - layout.OVERLAP) * layout.SIZE
