"""How the kernels of sparse attention find the rows of a paged cache that each token sees."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ktransformers.kernels.gpu.attention import BLOCK_SIZE
from ktransformers.kernels.gpu.device import Gpu

_BLOCK_TOKENS = tl.constexpr(BLOCK_SIZE)
_FIELDS = tl.constexpr(4)  # of a token, which makes 16 bytes: any run of tokens is then aligned alike


class SequenceContext(NamedTuple):
    """One sequence's part in a step."""

    tokens: int
    blocks: Sequence[int]  # that those attend to
    length: int  # from the start of the first block up to the last token


class PagedRows(NamedTuple):
    """One cache, as some tokens see it. Kernels take this whole."""

    rows: torch.Tensor  # [blocks, rows in a block, KV heads, row width], contiguous
    tokens: torch.Tensor  # [tokens, _FIELDS]: its context's length, where its blocks start, and its sequence
    blocks: torch.Tensor  # of all sequences
    TOKENS_PER_ROW: tl.constexpr
    ROWS_PER_BLOCK: tl.constexpr
    STRIDE: tl.constexpr  # from row to row
    WIDTH: tl.constexpr

    @property
    def lengths(self) -> torch.Tensor:
        return self.tokens[:, 0]

    def part(self, tokens: slice) -> "PagedRows":
        return self._replace(tokens=self.tokens[tokens])


class ContextTable:
    """For the caches of one group. The addresses of its tensors are fixed, as a CUDA graph needs."""

    def __init__(self, gpu: Gpu, tokens: int, max_blocks: int) -> None:
        """`max_blocks` are those of all sequences together."""
        self._gpu, self._head = gpu, tokens * _FIELDS.value
        self._buffer = torch.empty(self._head + max_blocks, dtype=torch.int32, device=gpu.device)
        self._tokens = self._buffer[: self._head].view(tokens, -1)

    def of(self, cache: torch.Tensor, tokens_per_row: int = 1) -> PagedRows:
        sizes = tokens_per_row, cache.shape[1], cache.stride(1), cache.shape[3]
        return PagedRows(cache, self._tokens, self._buffer[self._head :], *map(tl.constexpr, sizes))

    def fill(self, sequences: Sequence[SequenceContext]) -> None:
        """Enqueues one upload. The sequences' tokens follow each other, and any spare rows repeat the last."""
        staged = self._gpu.staging_zeros((self._head + sum(len(each.blocks) for each in sequences),), torch.int32)
        tokens, blocks = staged.numpy()[: self._head].reshape(-1, _FIELDS.value), staged.numpy()[self._head :]
        row = start = 0
        for index, (count, own, length) in enumerate(sequences):
            tokens[row : row + count, 0] = np.arange(length - count, length) + 1
            tokens[row : row + count, 1:3] = start, index
            blocks[start : start + len(own)] = own
            row, start = row + count, start + len(own)
        tokens[row:] = tokens[row - 1]
        self._buffer[: len(staged)].copy_(staged, non_blocking=True)


@triton.jit
def context_of(paged: tl.tuple, token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its number of tokens, which ends with that one, and its block table."""
    fields = paged.tokens + token * _FIELDS
    return tl.load(fields), paged.blocks + tl.load(fields + 1)


@triton.jit
def sequence_of(paged: tl.tuple, token: tl.tensor) -> tl.tensor:
    return tl.load(paged.tokens + token * _FIELDS + 2)


@triton.jit
def slots_of(paged: tl.tuple, table: tl.tensor, rows: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    """Where those rows of a context lie, counted through all blocks."""
    last_tokens = (rows + 1) * paged.TOKENS_PER_ROW - 1
    blocks = tl.load(table + last_tokens // _BLOCK_TOKENS, is_wanted, 0).to(tl.int64)
    return blocks * paged.ROWS_PER_BLOCK + last_tokens % _BLOCK_TOKENS // paged.TOKENS_PER_ROW


@triton.jit
def row_starts(paged: tl.tuple, table: tl.tensor, rows: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    return paged.rows + slots_of(paged, table, rows, is_wanted) * paged.STRIDE
