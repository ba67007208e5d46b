"""The seam between attention modules and the kernels.

A layer's cache is `pages`: [page count, BLOCK_SIZE, kv heads, row]. What lies outside a query's visible range may be
anything, NaN included. Queries and outputs are [tokens, heads, width]. All are bf16, with a last stride of 1.
`sinks`, fp32 [heads], is one more logit in each softmax's denominator.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ktransformers.kernels.gpu.device import Gpu

BLOCK_SIZE = 64


class DecodeMetadata:
    """The page tables and lengths of `rows` queries, at fixed addresses, so that a graph can replay on new ones."""

    def __init__(self, gpu: Gpu, rows: int, max_pages: int) -> None:
        self.gpu, self.rows, self.max_pages = gpu, rows, max_pages
        self._buffer = torch.zeros(rows * (max_pages + 1), dtype=torch.int32, device=gpu.device)
        self.tables = self._buffer[: rows * max_pages].view(rows, max_pages)
        self.lengths = self._buffer[rows * max_pages :]
        self.host_tables: list[Sequence[int]] = [()] * rows  # only the pages in use
        self.host_lengths = [0] * rows

    def fill(self, tables: Sequence[Sequence[int]], lengths: Sequence[int]) -> None:
        """Enqueues one upload. Rows of length 0, and those left out, are padding: their output is zeros."""
        padding = self.rows - len(lengths)
        if padding < 0:
            raise ValueError(f"{len(lengths)} sequences do not fit a batch of {self.rows}")
        # A new buffer each time, because the GPU may not have read the last one yet.
        staged = self.gpu.host_zeros((len(self._buffer),), torch.int32)
        entries = staged.numpy()
        used = []
        for row, (table, length) in enumerate(zip(tables, lengths, strict=True)):
            count = -(-length // BLOCK_SIZE)
            if not 0 <= count <= min(len(table), self.max_pages):
                raise ValueError(f"{length} tokens do not fit {min(len(table), self.max_pages)} pages")
            used.append(table[:count])
            entries[row * self.max_pages : row * self.max_pages + count] = used[-1]
        self.host_tables = used + [()] * padding
        self.host_lengths = [*lengths] + [0] * padding
        entries[-self.rows :] = self.host_lengths
        self._buffer.copy_(staged, non_blocking=True)


@dataclass(frozen=True)
class GroupedShape:
    """Grouped-query attention. A cached row is the key, then the value."""

    heads: int
    kv_heads: int
    width: int
    scale: float
    window: int = 0  # a query sees this many keys, its own included; 0 for all
    has_sinks: bool = False

    @property
    def key_width(self) -> int:
        return self.width

    @property
    def value_width(self) -> int:
        return self.width

    @property
    def value_start(self) -> int:
        return self.width

    @property
    def row_width(self) -> int:
        return 2 * self.width


@dataclass(frozen=True)
class LatentShape:
    """Absorbed MLA. A cached row is the latent, then the rotated key. All of it is the key; the latent is the value."""

    heads: int
    rank: int
    rope: int
    scale: float

    kv_heads = 1
    window = 0
    has_sinks = False
    value_start = 0

    @property
    def key_width(self) -> int:
        return self.rank + self.rope

    @property
    def value_width(self) -> int:
        return self.rank

    @property
    def row_width(self) -> int:
        return self.rank + self.rope


Shape = GroupedShape | LatentShape


class Decoder(ABC):
    """Attends one query a row of `batch`. All the layers of one shape share it, on one stream."""

    def __init__(self, shape: Shape, batch: DecodeMetadata) -> None:
        self.shape, self.batch, self.gpu = shape, batch, batch.gpu

    def plan(self) -> None:  # noqa: B027
        """Follows each `batch.fill`, outside any graph."""

    @abstractmethod
    def __call__(
        self, queries: torch.Tensor, pages: torch.Tensor, out: torch.Tensor, sinks: torch.Tensor | None = None
    ) -> None:
        """`queries` is [rows, heads, key width] and `out` [rows, heads, value width]."""


class Backend(ABC):
    name: str
    is_capturable = True  # whether its decoders can run inside a graph

    @abstractmethod
    def decoder(self, shape: Shape, batch: DecodeMetadata) -> Decoder: ...

    @abstractmethod
    def prefill(
        self,
        gpu: Gpu,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        out: torch.Tensor,
        scale: float,
        window: int = 0,
        sinks: torch.Tensor | None = None,
        shared_keys: torch.Tensor | None = None,
    ) -> None:
        """Causal attention over one sequence, whose last tokens are the queries.

        `keys` and `values` are [length, kv heads, their width]. `shared_keys`, [length, rope], continues every head's
        key, as in expanded MLA. Nothing before the first query's window is read.
        """


def flashinfer_serves(shape: Shape) -> bool:
    if isinstance(shape, LatentShape):
        return (shape.rank, shape.rope) == (512, 64)
    # Its window masks scores but still multiplies by the values behind the edge, which may be NaN.
    is_plain = not shape.window and not shape.has_sinks
    return is_plain and shape.width in (64, 128, 256) and shape.heads <= 16 * shape.kv_heads
