"""The steps of sparse attention in a GPU program. They run our Triton kernels, whatever the attention backend."""

from dataclasses import dataclass

import torch

from ktransformers.kernels.gpu import rope
from ktransformers.kernels.gpu.norm import RmsNorm
from ktransformers.kernels.gpu.sparse.attention import Recent, Selected, attend
from ktransformers.kernels.gpu.sparse.compressor import compress
from ktransformers.runtime.gpu.frame import EXPANDED_VALUES, Frame
from ktransformers.runtime.gpu.steps import AttentionInput, Step
from ktransformers.runtime.kv_cache.spec import CacheId
from ktransformers.runtime.program import Compressor, EntryRope, Selection, Slice


@dataclass
class CacheRows(Step):
    """It finishes the queries too, in place, if it has taken over steps on them."""

    cache: CacheId
    queries: AttentionInput | None
    keys: AttentionInput
    values: Slice | None

    def run(self, frame: Frame) -> None:
        values = frame.heads(self.values) if self.values else None
        cached = self.keys.on(frame), values, frame.slots(self.cache), frame.cache(self.cache)
        if self.queries and (self.queries.norm or self.queries.rotate):
            queries = self.queries.on(frame)
            rope.transform_and_cache(frame.gpu, queries, queries.source, *cached)
        else:
            rope.cache_rows(frame.gpu, *cached)


@dataclass
class MakeEntryTables(Step):
    """For each token, the cos and sin of the entry that would end with it."""

    cache: CacheId
    inverse_frequencies: torch.Tensor
    scaling: float
    tables: tuple[Slice, Slice]

    def run(self, frame: Frame) -> None:
        paged, (cos, sin) = frame.paged(self.cache), map(frame.rows, self.tables)
        angles = (paged.lengths - paged.TOKENS_PER_ROW.value)[:, None] * self.inverse_frequencies
        torch.cos(angles, out=cos)
        torch.sin(angles, out=sin)
        if self.scaling != 1:
            cos *= self.scaling
            sin *= self.scaling


@dataclass
class Compress(Step):
    values: Slice
    gates: Slice | None
    compressor: Compressor
    tail: CacheId
    cache: CacheId
    tables: range | tuple[Slice, Slice] | None  # columns of the frame's RoPE tables, or `MakeEntryTables`' registers

    def run(self, frame: Frame) -> None:
        own, gates = self.compressor, frame.heads(self.gates) if self.gates else None
        followed = frame.rope_tables(self.tables) if isinstance(self.tables, range) else None
        places = frame.state(self.tail), frame.paged(self.cache)
        entries = compress(
            frame.gpu, frame.heads(self.values), gates, own.position_bias, followed, own.overlaps, *places
        )
        norm = None if own.norm_weight is None else RmsNorm(own.norm_weight, float(own.epsilon), float(own.norm_offset))
        rotation = self._rotation(frame, own.rope, entries.tables) if own.rope else None
        rope.cache_rows(
            frame.gpu, rope.Heads(entries.pooled, norm, rotation), None, entries.slots, frame.cache(self.cache)
        )

    def _rotation(self, frame: Frame, turn: EntryRope, kept: tuple[torch.Tensor, ...]) -> rope.Rope:
        cos, sin = map(frame.rows, self.tables) if isinstance(self.tables, tuple) else kept
        return rope.Rope(cos, sin, turn.pairing, turn.first_column)


@dataclass
class AttendSelected(Step):
    queries: Slice
    cache: CacheId
    selection: Selection
    scale: float
    sinks: torch.Tensor | None
    out: Slice

    def run(self, frame: Frame) -> None:
        keys = _selected_keys(frame, self.cache, self.selection, slice(None))
        attend(frame.gpu, frame.heads(self.queries), *keys, self.scale, frame.heads(self.out), self.sinks)


@dataclass
class AttendSelectedLatents(Step):
    """MLA is always absorbed here, since no two tokens need the same latents expanded."""

    queries: Slice
    rope_width: int
    cache: CacheId
    selection: Selection | None
    up: torch.Tensor  # [heads, nope + value, rank]: W_k, and then W_v
    scale: float
    out: Slice

    def run(self, frame: Frame) -> None:
        heads, _, rank = self.up.shape
        step = max(1, EXPANDED_VALUES // (2 * heads * rank))
        for first in range(0, frame.tokens, step):
            self._run_part(frame, slice(first, first + step))

    def _run_part(self, frame: Frame, tokens: slice) -> None:
        queries, out, nope = (
            frame.heads(self.queries)[tokens],
            frame.heads(self.out)[tokens],
            self.queries.width - self.rope_width,
        )
        absorbed, attended = queries.new_empty((2, len(queries), len(self.up), self.up.shape[2]))
        torch.bmm(queries[..., :nope].transpose(0, 1), self.up[:, :nope], out=absorbed.transpose(0, 1))
        keys = _selected_keys(frame, self.cache, self.selection, tokens)
        attend(frame.gpu, absorbed, *keys, self.scale, attended, None, queries[..., nope:] if self.rope_width else None)
        torch.bmm(attended.transpose(0, 1), self.up[:, nope:].mT, out=out.transpose(0, 1))


@dataclass
class AttendCompressed(Step):
    queries: Slice
    cache: CacheId
    window: int
    compressed: CacheId | None
    entries: Slice | None
    scale: float
    sinks: torch.Tensor
    out: Slice

    def run(self, frame: Frame) -> None:
        recent, entries = (
            Recent(frame.paged(self.cache), self.window),
            frame.heads(self.entries) if self.entries else None,
        )
        selected = Selected(frame.paged(self.compressed), entries) if self.compressed else None
        attend(frame.gpu, frame.heads(self.queries), recent, selected, self.scale, frame.heads(self.out), self.sinks)


def _selected_keys(
    frame: Frame, cache: CacheId, selection: Selection | None, tokens: slice
) -> tuple[Recent | None, Selected]:
    paged = frame.paged(cache).part(tokens)
    if selection is None:
        return None, Selected(paged, None)
    entries, size, keeps_tail = selection
    tail = Recent(paged, tokens_per_entry=size) if keeps_tail and size > 1 else None
    return tail, Selected(paged, frame.heads(entries)[tokens], size)
