"""The GPU's cache: a pool of pages that the model owns, lent to stock caches."""

import gc
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ktransformers.errors import KTransformersError
from ktransformers.kernels.gpu.attention import BLOCK_SIZE, Shape
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.runtime.kv_cache.adapter import LazyLayer, check_length, check_shape

MORE_ROOM = (
    "Let go of caches that you no longer need, or load the model with a larger max_context or fewer gpu_experts."
)


class PagePool:
    """A page has the same number in every layer."""

    def __init__(self, gpu: Gpu, shapes: Mapping[int, Shape], tokens: int) -> None:
        self.gpu, self.shapes = gpu, shapes
        self.size = 0
        self.layers: dict[int, torch.Tensor] = {}  # [pages, BLOCK_SIZE, kv heads, row]
        self._free: list[int] = []
        self._grow(-(-tokens // BLOCK_SIZE))

    def take(self, count: int) -> list[int]:
        if count > len(self._free):
            gc.collect()  # a dead cache in a cycle may hold some
        if (missing := count - len(self._free)) > 0:
            try:
                self._grow(self.size + max(missing, self.size // 8))  # each growth costs a capture
            except KTransformersError:
                self._grow(self.size + missing)
        return [self._free.pop() for _ in range(count)]

    def give_back(self, tables: list[list[int]]) -> None:
        self._free.extend(page for table in tables for page in reversed(table))

    @torch.inference_mode(False)
    def _grow(self, size: int) -> None:
        try:
            self._resize(size)
        except torch.OutOfMemoryError:
            self._resize(self.size)  # gives back what the first layers took
            raise KTransformersError(
                f"the cache on {self.gpu.device} cannot grow from {self.size * BLOCK_SIZE:,} to "
                f"{size * BLOCK_SIZE:,} tokens. {MORE_ROOM}"
            ) from None
        self._free[:0] = reversed(range(self.size, size))
        self.size = size

    def _resize(self, size: int) -> None:
        for index, shape in self.shapes.items():
            if len(self.layers.get(index, ())) != size:
                dimensions = size, BLOCK_SIZE, shape.kv_heads, shape.row_width
                pages = torch.zeros(dimensions, dtype=torch.bfloat16, device=self.gpu.device)
                if self.size:
                    pages[: self.size] = self.layers[index][: self.size]
                self.layers[index] = pages


class Tables:
    """Each sequence's pages, which leave out its padding."""

    def __init__(self, tables: list[list[int]], padding: Sequence[int]) -> None:
        self.tables, self.padding = tables, padding

    def slots(self, sequence: int, start: int, stop: int) -> NDArray[np.int64]:
        """The rows of those tokens, among all the pages' rows."""
        first, last = start - self.padding[sequence], stop - self.padding[sequence]
        skipped, places = first // BLOCK_SIZE, np.arange(first, last)
        pages = np.array(self.tables[sequence][skipped : -(-last // BLOCK_SIZE)], np.int64)
        return pages[places // BLOCK_SIZE - skipped] * BLOCK_SIZE + places % BLOCK_SIZE


class GpuPages:
    """Some of a pool's pages, numbered from 0 for an owner that shares them out itself."""

    def __init__(self, pool: PagePool, count: int) -> None:
        self._pool, self._numbers = pool, pool.take(count)
        weakref.finalize(self, pool.give_back, [self._numbers])

    def tables(self, pages: Sequence[list[int]]) -> Tables:
        return Tables([[self._numbers[page] for page in table] for table in pages], [0] * len(pages))

    def copy(self, source: int, target: int) -> None:
        for pages in self._pool.layers.values():
            pages[self._numbers[target]] = pages[self._numbers[source]]


class Lease(Tables):
    """One cache's pages, until none of its layers refers to this."""

    def __init__(self, pool: PagePool, padding: Sequence[int]) -> None:
        super().__init__([[] for _ in padding], padding)
        self.pool = pool
        weakref.finalize(self, pool.give_back, self.tables)

    def extend_to(self, end: int) -> None:
        for table, padding in zip(self.tables, self.padding, strict=True):
            table += self.pool.take(-(-(end - padding) // BLOCK_SIZE) - len(table))

    def read(self, index: int, start: int, stop: int) -> Sequence[torch.Tensor]:
        """A layer's `keys` and `values` as a stock cache has them. Padding is zero."""
        rows, shape = self.pool.layers[index].flatten(0, 1), self.pool.shapes[index]
        found = rows.new_zeros((len(self.tables), stop - start, *rows.shape[1:]))
        for sequence, first, slots in self._real_tokens(start, stop):
            found[sequence, first:] = rows[slots]
        return found.transpose(1, 2).tensor_split([shape.value_width], dim=-1)

    def write(self, index: int, start: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        rows = self.pool.layers[index].flatten(0, 1)
        joined = torch.cat([keys.detach(), values.detach()], dim=-1).transpose(1, 2).to(rows.device, rows.dtype)
        for sequence, first, slots in self._real_tokens(start, start + keys.shape[2]):
            rows.index_copy_(0, slots, joined[sequence, first:])

    def _real_tokens(self, start: int, stop: int) -> list[tuple[int, int, torch.Tensor]]:
        firsts, device = [max(start, padding) for padding in self.padding], self.pool.gpu.device
        return [
            (sequence, first - start, torch.from_numpy(self.slots(sequence, first, stop)).to(device))
            for sequence, first in enumerate(firsts)
            if first < stop
        ]


class _Paged(LazyLayer):
    """A stock layer whose tokens are in pages. Whoever asks for its tensors gets a copy, and it leaves the lease."""

    _lease: Lease
    _index: int
    _held: range

    def get_seq_length(self) -> int:
        return self._held.stop

    @property
    def paged_bytes(self) -> int:
        return len(self._lease.tables) * len(self._held) * self._lease.pool.layers[self._index][0, 0].nbytes

    def _tensors(self) -> Sequence[torch.Tensor]:
        tensors = self._lease.read(self._index, self._held.start, self._held.stop)
        del self._lease, self._index, self._held
        return tensors


class _PagedLayer(_Paged):
    def crop(self, tokens_to_remove: int) -> None:
        if -self._held.stop < tokens_to_remove < 0:  # the pages stay where they are
            object.__setattr__(self, "_held", range(self._held.stop + tokens_to_remove))
        elif tokens_to_remove:
            DynamicLayer.crop(self, tokens_to_remove)


class _PagedSlidingLayer(_Paged, DynamicSlidingWindowLayer):  # type: ignore[misc]
    stock_type = DynamicSlidingWindowLayer


def reserve(
    pool: PagePool, layers: Sequence[Any], indices: range, padding: Sequence[int], cached: int, new: int
) -> Lease:
    """The cache's lease, with the tokens of those layers and room for more. The layers get these only in `commit`."""
    leases = (layer._lease for layer in layers if isinstance(layer, _Paged))
    lease = next((each for each in leases if each.pool is pool and each.padding == padding), None)
    strays = [index for index in indices if lease is None or vars(layers[index]).get("_lease") is not lease]
    for index in indices:
        check_length(layers[index], cached)
    for index in strays if cached else ():
        layer, shape = layers[index], pool.shapes[index]
        leading = len(padding), shape.kv_heads, layer.keys.shape[2]
        check_shape(layer.keys, (*leading, shape.value_width))
        check_shape(layer.values, (*leading, shape.row_width - shape.value_width))

    lease = lease or Lease(pool, padding)
    lease.extend_to(cached + new)
    for index in strays if cached else ():
        first = cached - layers[index].keys.shape[2]
        lease.write(index, first, layers[index].keys, layers[index].values)
        _lend(lease, layers[index], index, range(first, cached))
    return lease


def commit(lease: Lease, layers: Sequence[Any], indices: range, end: int) -> None:
    """Makes the layers hold the tokens up to `end`, as their own `update` would have."""
    for index in indices:
        layer = layers[index]
        if not isinstance(layer, _Paged):
            _lend(lease, layer, index, range(0))
        state, first = vars(layer), layer._held.start
        if layer.is_sliding:
            state["cumulative_length"] = end
            if not state.get("record_past"):
                first = max(first, end - state["sliding_window"] + 1)
        state["_held"] = range(first, end)


def _lend(lease: Lease, layer: Any, index: int, held: range) -> None:
    if not layer.is_initialized:
        layer.lazy_initialization(*[lease.pool.layers[index]] * 2)
    del layer.keys, layer.values
    layer._lease, layer._index, layer._held = lease, index, held
    layer.__class__ = _PagedSlidingLayer if layer.is_sliding else _PagedLayer
