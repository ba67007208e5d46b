"""The memory of one pass through a GPU program, and attention, which is the step that looks beyond it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ktransformers.kernels.gpu import steps
from ktransformers.kernels.gpu.attention import Backend, DecodeMetadata, Decoder, GroupedShape, LatentShape, Shape
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.runtime.experts.hybrid import PendingExperts
from ktransformers.runtime.forward_batch import ForwardBatch
from ktransformers.runtime.kv_cache.blocks import BlockPool
from ktransformers.runtime.kv_cache.spec import CacheId, Group
from ktransformers.runtime.program import Slice

_EXPANDED_VALUES = 1 << 27  # of MLA's keys and values at a time, for as many heads as that allows


class Frame:
    """A graph is captured on one, and replayed after `fill`. All that concerns the cache is kept by window."""

    def __init__(
        self,
        gpu: Gpu,
        backend: Backend,
        pools: Mapping[Group, BlockPool],
        registers: Sequence[tuple[int, torch.dtype]],
        rope_columns: int,
        tokens: int,
    ) -> None:
        self.gpu, self._backend, self.tokens = gpu, backend, tokens
        self.is_decoding = False  # each sequence has one token
        self.pending: PendingExperts | None = None  # the routed experts' work
        self._pools = {pool.window: pool for pool in pools.values()}
        self._registers = [self._empty(width, dtype=dtype) for width, dtype in registers]
        self.cos, self.sin = (self._empty(rope_columns, dtype=torch.float32) for _ in range(2))
        self._views: dict[Slice, torch.Tensor] = {}

        self._slots = {window: self._empty(dtype=torch.int64) for window in self._pools}  # where each token goes
        self._metadata: dict[int, DecodeMetadata] = {}
        self._decoders: dict[Shape, Decoder] = {}
        # For prefill: each sequence's rows, the blocks that they see, and the number of tokens in those.
        self._contexts: dict[int, list[tuple[slice, torch.Tensor, int]]] = {}

    def use_decoders(self, shapes: set[Shape]) -> None:
        """Each token then attends by itself, as in decoding."""
        for window, pool in self._pools.items():
            self._metadata[window] = DecodeMetadata(self.gpu, self.tokens, pool.num_blocks)
        self._decoders = {shape: self._backend.decoder(shape, self._metadata[shape.window]) for shape in shapes}

    def heads(self, part: Slice) -> torch.Tensor:
        """[tokens, heads, width]"""
        if part not in self._views:
            register = self._registers[part.register]
            strides = register.shape[1], part.stride, 1
            self._views[part] = register.as_strided((self.tokens, part.count, part.width), strides, part.first)
        return self._views[part]

    def rows(self, whole: Slice) -> torch.Tensor:
        """[tokens, width]"""
        return self._registers[whole.register]

    def fill(self, batch: ForwardBatch) -> None:
        """Says where the batch's tokens go, and what they see. It has no padding. The host does not wait."""
        for window, pool in self._pools.items():
            entries = [(entry, entry.cache.block_tables[pool.group]) for entry in batch.entries]
            slots = np.concatenate([table.slots(entry.num_cached, entry.length) for entry, table in entries])
            self._slots[window].copy_(self._pinned(slots), non_blocking=True)
            if self._decoders:
                tokens = ((table, token) for entry, table in entries for token in range(entry.num_cached, entry.length))
                blocks, lengths = zip(*(table.context(token, token + 1) for table, token in tokens), strict=True)
                self._metadata[window].fill(blocks, lengths)
                continue
            self._contexts[window] = []
            for (entry, table), rows in zip(entries, batch.row_ranges(), strict=True):
                seen, length = table.context(entry.num_cached, entry.length)
                on_gpu = self._pinned(np.array(seen)).to(self.gpu.device, non_blocking=True)
                self._contexts[window].append((slice(rows.start, rows.stop), on_gpu, length))
        for decoder in self._decoders.values():
            decoder.plan()

    def attend_grouped(
        self,
        shape: GroupedShape,
        cache_id: CacheId,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        cache = self._store(shape, cache_id, keys, values)
        if self._decoders:
            return self._decoders[shape](queries, cache, out, sinks)
        for rows, blocks, length in self._contexts[shape.window]:
            keys, values = _gathered(cache, blocks, length).tensor_split([shape.key_width], dim=-1)
            self._backend.prefill(self.gpu, queries[rows], keys, values, out[rows], shape.scale, shape.window, sinks)

    def attend_latent(
        self,
        shape: LatentShape,
        cache_id: CacheId,
        queries: torch.Tensor,
        latents: torch.Tensor,
        up: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        """`up` is [heads, nope + value, rank]: each head's W_k, then its W_v."""
        cache = self._store(shape, cache_id, *latents.tensor_split([shape.rank], dim=-1))
        if self._decoders:
            return self._absorbed(shape, cache, queries, up, out)
        for rows, blocks, length in self._contexts[shape.window]:
            self._expanded(shape, _gathered(cache, blocks, length)[:, 0], queries[rows], up, out[rows])

    def _store(self, shape: Shape, cache_id: CacheId, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        cache = self._pools[shape.window].caches[cache_id]
        steps.store(self.gpu, keys, values, self._slots[shape.window], cache)
        return cache

    def _absorbed(
        self, shape: LatentShape, cache: torch.Tensor, queries: torch.Tensor, up: torch.Tensor, out: torch.Tensor
    ) -> None:
        nope = queries.shape[-1] - shape.rope
        absorbed = queries.new_empty((self.tokens, shape.heads, shape.row_width))
        torch.bmm(queries[..., :nope].transpose(0, 1), up[:, :nope], out=absorbed[..., : shape.rank].transpose(0, 1))
        absorbed[..., shape.rank :] = queries[..., nope:]
        attended = queries.new_empty((self.tokens, shape.heads, shape.rank))
        self._decoders[shape](absorbed, cache, attended)
        torch.bmm(attended.transpose(0, 1), up[:, nope:].mT, out=out.transpose(0, 1))

    def _expanded(
        self, shape: LatentShape, cached: torch.Tensor, queries: torch.Tensor, up: torch.Tensor, out: torch.Tensor
    ) -> None:
        latents, rotated = cached.tensor_split([shape.rank], dim=-1)
        step = max(1, _EXPANDED_VALUES // (len(cached) * up.shape[1]))
        for heads in (slice(first, first + step) for first in range(0, shape.heads, step)):
            expanded = (latents @ up[heads].flatten(0, 1).T).unflatten(1, (-1, up.shape[1]))
            keys, values = expanded.tensor_split([queries.shape[-1] - shape.rope], dim=-1)
            self._backend.prefill(
                self.gpu, queries[:, heads], keys, values, out[:, heads], shape.scale, shared_keys=rotated
            )

    def _empty(self, *widths: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty((self.tokens, *widths), dtype=dtype, device=self.gpu.device)

    def _pinned(self, numbers: NDArray[np.int64]) -> torch.Tensor:
        staged = self.gpu.host_zeros(numbers.shape, torch.int64)
        staged.numpy()[:] = numbers
        return staged


def _gathered(cache: torch.Tensor, blocks: torch.Tensor, length: int) -> torch.Tensor:
    return cache.index_select(0, blocks).flatten(0, 1)[:length]
