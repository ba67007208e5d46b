"""The self-checks of these kernels, against torch on the CPU. A layer's own has too few tokens to pass any budget.

Each takes a model's sizes, so it tries the kernels as they are compiled for that model. Equal checks run only once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from ktransformers.kernels.gpu.attention import BLOCK_SIZE
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.sparse import indexer
from ktransformers.kernels.gpu.sparse.attention import MAX_SPLITS, Recent, Selected, attend
from ktransformers.kernels.gpu.sparse.compressor import compress
from ktransformers.kernels.gpu.sparse.contexts import ContextTable, PagedRows, SequenceContext
from ktransformers.kernels.gpu.states import SequenceSlots, StateTable
from ktransformers.kernels.self_check import require_close

Check = Callable[[Gpu], None]

_LARGEST = 2048  # budget or window that is tried, which bounds the checks' memory
_ATTENTION_TOLERANCE = 0.02  # of a head's norm, where rounding to bf16 costs about 0.003
_POOLING_TOLERANCE = 1e-4  # in fp32


@dataclass(frozen=True)
class IndexerCheck:
    heads: int
    width: int
    budget: int
    tokens_per_row: int = 1
    is_weighted: bool = True

    def __call__(self, gpu: Gpu) -> None:
        draw, budget = _Inputs(gpu), min(self.budget, _LARGEST)
        length = _length_past(budget, self.tokens_per_row)
        keys, queries = draw.integers(length // self.tokens_per_row, self.width), draw.integers(self.heads, self.width)
        weights = draw.integers(1, self.heads)
        out, paged = draw.blank(1, budget), draw.paged(keys[:, None], length, self.tokens_per_row)
        indexer.select(gpu, draw.token(queries), draw.token(weights) if self.is_weighted else None, paged, length, out)
        scores = (weights if self.is_weighted else torch.ones_like(weights)) @ (queries @ keys.T).relu()
        require_close("the indexer's selection", out[0], _best(scores, budget), 0)


@dataclass(frozen=True)
class BlockIndexerCheck:
    heads: int
    width: int
    budget: int
    size: int
    local_blocks: int

    def __call__(self, gpu: Gpu) -> None:
        draw, budget = _Inputs(gpu), min(self.budget, _LARGEST // self.size + 1)
        length = _length_past(budget, self.size)
        keys, queries = draw.integers(length, self.width), draw.integers(self.heads, self.width)
        out, paged = draw.blank(self.heads, budget), draw.paged(keys[:, None], length)
        indexer.select_blocks(gpu, draw.token(queries), paged, length, self.size, self.local_blocks, out)
        scores = torch.stack([block.amax(1) for block in (queries @ keys.T).split(self.size, 1)], 1)
        scores[:, max(scores.shape[1] - self.local_blocks, 0) :] = torch.inf
        require_close("the indexer's selection of blocks", out[0], _best(scores, budget), 0)


@dataclass(frozen=True)
class CompressorCheck:
    width: int  # of a token's values
    size: int
    overlaps: bool
    has_gates: bool
    has_bias: bool
    pairs: int = 0  # of the RoPE tables that the tail keeps

    def __call__(self, gpu: Gpu) -> None:
        """A first step completes an entry and starts the next. The second completes that, mostly from the tail."""
        draw, size, length = _Inputs(gpu), self.size, 2 * self.size
        values, gates, bias = (draw.normal(count, self.width) for count in (length, length, size))
        cos, sin = draw.normal(2, length, self.pairs)
        row = (1 + self.has_gates) * self.width + 4 * self.pairs
        tail = draw.blank((1 + self.overlaps) * size, row).zero_()
        for step in (slice(0, length - 1), slice(length - 1, length)):
            tokens = step.stop - step.start
            states = StateTable(gpu, 1, 1, tokens)
            states.fill([tail], [SequenceSlots(tokens, 0)])
            entries = compress(
                gpu,
                draw.on_gpu(values[step, None]),
                draw.on_gpu(gates[step, None]) if self.has_gates else None,
                bias.to(gpu.device) if self.has_bias else None,
                (cos[step].to(gpu.device), sin[step].to(gpu.device)) if self.pairs else None,
                self.overlaps,
                states[0],
                draw.paged(values[: step.stop // size, None], step.stop, size, tokens),
            )

        def pooled_rows(rows: torch.Tensor) -> torch.Tensor:
            half = self.width // 2
            return torch.cat([rows[:size, :half], rows[size:, half:]]) if self.overlaps else rows[size:]

        logits = gates * self.has_gates + bias.repeat(2, 1) * self.has_bias
        expected = [(pooled_rows(logits).softmax(0) * pooled_rows(values)).sum(0), cos[size], sin[size]]
        actual = torch.cat([each.flatten() for each in (entries.pooled, *entries.tables)])
        require_close("the compressor's entry", actual, torch.cat(expected), _POOLING_TOLERANCE)


@dataclass(frozen=True)
class AttentionCheck:
    heads: int
    kv_heads: int
    widths: tuple[int, int, int]  # of a row's key, RoPE key and value. With no value of its own, that is the key.
    budget: int = 0  # of a selection, or 0 for all rows
    selections: int = 1
    rows_per_entry: int = 1
    keeps_tail: bool = False
    tokens_per_row: int = 1  # of the selected rows, or 0 if there is only a window
    window: int = 0  # which has a cache of its own, and sinks

    def __call__(self, gpu: Gpu) -> None:
        draw, (key, rope, value), size = _Inputs(gpu), self.widths, self.rows_per_entry
        budget, window = min(self.budget, _LARGEST // size + 1), min(self.window, _LARGEST)
        length = max(_length_past(budget, size * (self.tokens_per_row or 1)), window + 3)
        queries, scale, sinks = draw.normal(self.heads, key + rope), key**-0.5, None
        recent, selected, seen = None, None, []  # each of `seen` is [KV heads, rows, row width]
        if self.tokens_per_row:
            rows = draw.normal(length // self.tokens_per_row, self.kv_heads, sum(self.widths))
            paged, complete = draw.paged(rows, length, self.tokens_per_row), len(rows) // size
            entries = _best(draw.normal(self.selections, complete), budget or complete)
            selected = Selected(paged, entries[None].float().to(gpu.device) if budget else None, size)
            by_entry = rows[: complete * size].transpose(0, 1).unflatten(1, (complete, size))
            seen.append(by_entry.take_along_dim(entries[:, :, None, None], 1).flatten(1, 2))
            if self.keeps_tail and size > 1:
                recent = Recent(paged, tokens_per_entry=size)
                seen.append(rows[complete * size :].transpose(0, 1))
        if window:
            rows, sinks = draw.normal(length, self.kv_heads, sum(self.widths)), draw.normal(self.heads) + 3
            recent = Recent(draw.paged(rows, length), window)
            seen.append(rows[-window:].transpose(0, 1))

        rows = torch.cat(seen, 1)
        scores = queries.unflatten(0, (self.kv_heads, -1)) @ rows[..., : key + rope].mT * scale
        weights = scores.softmax(2)
        if sinks is not None:
            weights = torch.cat([scores, sinks.view(self.kv_heads, -1, 1)], 2).softmax(2)[..., :-1]
        expected = (weights @ (rows[..., key + rope :] if value else rows[..., :key])).flatten(0, 1)
        own = draw.token(queries)
        options = None if sinks is None else sinks.to(gpu.device), own[..., key:] if rope else None
        for max_splits in (MAX_SPLITS, 1):  # as in decode, and as in prefill
            out = own.new_zeros((1, *expected.shape))
            attend(gpu, own[..., :key], recent, selected, scale, out, *options, max_splits)
            require_close("sparse attention", out[0], expected, _ATTENTION_TOLERANCE, "worst row")


class _Inputs:
    """For one sequence. The random ones are in RAM, with values that bf16 holds exactly."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        generator = torch.Generator().manual_seed(0)  # its own, to leave the user's seed alone
        self._normal = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")

    def normal(self, *sizes: int) -> torch.Tensor:
        return self._normal(sizes).bfloat16().float()

    def integers(self, *sizes: int) -> torch.Tensor:
        """Their products sum exactly in any order, so no near-tie can change a selection."""
        return (2 * self.normal(*sizes)).round().double()  # which no setting of torch's multiplies in bf16

    def on_gpu(self, values: torch.Tensor) -> torch.Tensor:
        return values.bfloat16().to(self._gpu.device)

    def token(self, heads: torch.Tensor) -> torch.Tensor:
        return self.on_gpu(heads[None])

    def blank(self, *sizes: int) -> torch.Tensor:
        return torch.full((1, *sizes), torch.nan, dtype=torch.float32, device=self._gpu.device)

    def paged(self, rows: torch.Tensor, length: int, tokens_per_row: int = 1, tokens: int = 1) -> PagedRows:
        """A cache of those rows, as the last `tokens` see it. Its blocks are in reverse, and all else is NaN."""
        count = -(-length // BLOCK_SIZE)
        cache = rows.new_full((count, -(-BLOCK_SIZE // tokens_per_row), *rows.shape[1:]), torch.nan)
        ends = torch.arange(1, len(rows) + 1, device="cpu") * tokens_per_row - 1
        cache[count - 1 - ends // BLOCK_SIZE, ends % BLOCK_SIZE // tokens_per_row] = rows
        table = ContextTable(self._gpu, tokens, count)
        table.fill([SequenceContext(tokens, range(count)[::-1], length)])
        return table.of(self.on_gpu(cache), tokens_per_row)


def _length_past(budget: int, size: int) -> int:
    """Of a context that has several blocks, more entries of that size than the budget, and an unfinished one."""
    return (max(budget + budget // 2, BLOCK_SIZE // size) + 3) * size + size // 2


def _best(scores: torch.Tensor, budget: int) -> torch.Tensor:
    """Of each row, in order. Of equal scores, the first wins."""
    return scores.sort(descending=True, stable=True).indices[:, :budget].sort().values
