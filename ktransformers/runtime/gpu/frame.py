"""The memory of one pass through a GPU program, and where its tokens' keys are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ktransformers.kernels.gpu.attention import BLOCK_SIZE, Backend, DecodeMetadata, Decoder, Shape
from ktransformers.runtime.kv_cache.gpu_pages import PagePool, Tables


@dataclass(frozen=True)
class Slice:
    """Some columns of a register, or the same ones of each of its heads."""

    register: int
    width: int
    first: int = 0
    count: int = 1
    stride: int = 0

    def heads(self, width: int) -> "Slice":
        return replace(self, width=width, count=self.width // width, stride=width)

    def columns(self, first: int, width: int) -> "Slice":
        return replace(self, first=self.first + first, width=width)


@dataclass(frozen=True)
class Piece:
    """Neighbouring tokens of one sequence, counted with its padding."""

    sequence: int
    start: int
    stop: int


@dataclass(frozen=True)
class Span:
    """A piece as prefill reads it."""

    rows: slice  # of the registers
    pages: torch.Tensor
    length: int  # of the sequence, up to the piece's end


class Frame:
    """A graph is captured on one, and replayed after `fill`."""

    def __init__(
        self, pool: PagePool, registers: Sequence[tuple[int, torch.dtype]], tokens: int, pairs: int, is_decoding: bool
    ) -> None:
        self.pool, self.tokens = pool, tokens
        self.is_decoding = is_decoding  # each sequence has one token
        self.decoders: dict[Shape, Decoder] = {}  # if there are any, each token attends by itself
        self.spans: list[Span] = []
        self.pending: Any = None  # the routed experts' work
        self._batch: DecodeMetadata | None = None
        self._views: dict[Slice, torch.Tensor] = {}

        device = pool.gpu.device
        self._registers = [torch.empty((tokens, width), dtype=dtype, device=device) for width, dtype in registers]
        self.cos, self.sin = (torch.empty((tokens, pairs), dtype=torch.float32, device=device) for _ in range(2))
        self.slots = torch.empty(tokens, dtype=torch.int64, device=device)

    def use_decoders(self, backend: Backend, shapes: set[Shape]) -> None:
        self._batch = DecodeMetadata(self.pool.gpu, self.tokens, self.pool.size)
        self.decoders = {shape: backend.decoder(shape, self._batch) for shape in shapes}

    def heads(self, part: Slice) -> torch.Tensor:
        """[tokens, heads, width]"""
        if part not in self._views:
            register = self._registers[part.register]
            strides = register.shape[1], part.stride or part.width, 1
            self._views[part] = register.as_strided((self.tokens, part.count, part.width), strides, part.first)
        return self._views[part]

    def rows(self, whole: Slice) -> torch.Tensor:
        """[tokens, width]"""
        return self._registers[whole.register]

    def fill(self, where: Tables, pieces: Sequence[Piece]) -> None:
        """Says where the tokens go, and what they see. The host does not wait."""
        slots = np.concatenate([where.slots(piece.sequence, piece.start, piece.stop) for piece in pieces])
        self.slots.copy_(self._pinned(slots), non_blocking=True)
        if self._batch is None:
            self.spans = self._spans(where, pieces)
            return
        tokens = [(piece.sequence, token) for piece in pieces for token in range(piece.start, piece.stop)]
        lengths = [token + 1 - where.padding[sequence] for sequence, token in tokens]
        self._batch.fill([where.tables[sequence] for sequence, _ in tokens], lengths)
        for decoder in self.decoders.values():
            decoder.plan()

    def _spans(self, where: Tables, pieces: Sequence[Piece]) -> list[Span]:
        spans, row = [], 0
        for piece in pieces:
            length = piece.stop - where.padding[piece.sequence]
            pages = self._pinned(np.array(where.tables[piece.sequence][: -(-length // BLOCK_SIZE)]))
            rows = slice(row, row := row + piece.stop - piece.start)
            spans.append(Span(rows, pages.to(self.pool.gpu.device, non_blocking=True), length))
        return spans

    def _pinned(self, numbers: NDArray[np.int64]) -> torch.Tensor:
        staged = self.pool.gpu.host_zeros(numbers.shape, torch.int64)
        staged.numpy()[:] = numbers
        return staged
