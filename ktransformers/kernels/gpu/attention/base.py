"""What an attention backend is given, and what it implements.

A layer's `kv_cache` is [blocks, BLOCK_SIZE, kv heads, row width]. What lies outside a query's visible range may be
anything, NaN included. Queries and outputs are [tokens, heads, width]. All are bf16, with a last stride of 1.
`sinks`, fp32 [heads], is one more logit in each softmax's denominator.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ktransformers.kernels.gpu.device import Gpu

BLOCK_SIZE = 64


class DecodeMetadata:
    """The block tables and sequence lengths of `rows` queries. Their addresses are fixed, as a CUDA graph needs."""

    def __init__(self, gpu: Gpu, rows: int, max_blocks: int) -> None:
        self.gpu, self.rows, self.max_blocks = gpu, rows, max_blocks
        self._buffer = torch.zeros(rows * (max_blocks + 1), dtype=torch.int32, device=gpu.device)
        self.block_tables = self._buffer[: rows * max_blocks].view(rows, max_blocks)
        self.seq_lens = self._buffer[rows * max_blocks :]
        self.host_block_tables: list[Sequence[int]] = [()] * rows  # only the blocks in use
        self.host_seq_lens = [0] * rows

    def fill(self, block_tables: Sequence[Sequence[int]], seq_lens: Sequence[int]) -> None:
        """Enqueues one upload. Rows of length 0, and those left out, are padding: their output is zeros."""
        padding = self.rows - len(seq_lens)
        if padding < 0:
            raise ValueError(f"{len(seq_lens)} sequences do not fit a batch of {self.rows}")
        # A new buffer each time, because the GPU may not have read the last one yet.
        staged = self.gpu.staging_zeros((len(self._buffer),), torch.int32)
        entries = staged.numpy()
        used = []
        for row, (table, length) in enumerate(zip(block_tables, seq_lens, strict=True)):
            count = -(-length // BLOCK_SIZE)
            if not 0 <= count <= min(len(table), self.max_blocks):
                raise ValueError(f"{length} tokens do not fit {min(len(table), self.max_blocks)} blocks")
            used.append(table[:count])
            entries[row * self.max_blocks : row * self.max_blocks + count] = used[-1]
        self.host_block_tables = used + [()] * padding
        self.host_seq_lens = [*seq_lens] + [0] * padding
        entries[-self.rows :] = self.host_seq_lens
        self._buffer.copy_(staged, non_blocking=True)


@dataclass(frozen=True)
class GroupedShape:
    """Grouped-query attention. A cached row is the key, then the value."""

    heads: int
    kv_heads: int
    key_width: int
    scale: float
    window: int = 0  # a query sees this many keys, its own included; 0 for all
    has_sinks: bool = False
    value_width: int = field(default=0, kw_only=True)  # by default, the keys'

    def __post_init__(self) -> None:
        object.__setattr__(self, "value_width", self.value_width or self.key_width)

    @property
    def value_start(self) -> int:
        return self.key_width

    @property
    def row_width(self) -> int:
        return self.key_width + self.value_width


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
    """Attends one query for each row of `metadata`. All the layers of one shape share it, on one stream."""

    def __init__(self, shape: Shape, metadata: DecodeMetadata) -> None:
        self.shape, self.metadata, self.gpu = shape, metadata, metadata.gpu

    def plan(self) -> None:  # noqa: B027
        """Follows each `metadata.fill`, outside any graph."""

    @abstractmethod
    def __call__(
        self, queries: torch.Tensor, kv_cache: torch.Tensor, out: torch.Tensor, sinks: torch.Tensor | None = None
    ) -> None:
        """`queries` is [rows, heads, key width] and `out` [rows, heads, value width]."""


class Backend(ABC):
    name: str
    is_capturable = True  # whether its decoders can run inside a graph

    @abstractmethod
    def decoder(self, shape: Shape, metadata: DecodeMetadata) -> Decoder: ...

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
    has_kernel = shape.key_width == shape.value_width and shape.key_width in (64, 128, 256)
    return is_plain and has_kernel and shape.heads <= 16 * shape.kv_heads
