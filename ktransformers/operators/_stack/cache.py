"""The native steps' cache, inside a stock DynamicCache.

A layer's `keys` and `values` are views of one buffer with room to spare, whose rows the native steps write. The layer
stays a stock one: cropping shortens the views, and whatever replaces them, such as a beam reorder, is noticed here.
"""

import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import Cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ktransformers.errors import KTransformersError

_LEAST_TOKENS = 256
_CACHE_LINE = 64


def _padded(width: int) -> int:
    return -(-width // 16) * 16


@dataclass(frozen=True)
class RowLayout:
    """Where a token's `keys` and `values` lie in its row, as csrc/stack/attention.h has it."""

    heads: int
    keys: slice
    values: slice
    window: int = 0

    @classmethod
    def of_keys_and_values(cls, heads: int, width: int, window: int) -> "RowLayout":
        return cls(heads, slice(0, width), slice(_padded(width), _padded(width) + width), window)

    @classmethod
    def of_latents(cls, rank: int, rotated: int) -> "RowLayout":
        return cls(1, slice(0, rank), slice(rank, rank + rotated))


class Buffer:
    """[sequences, heads, tokens, row]: one page for each sequence, which starts at token `origin`."""

    def __init__(self, layer: Any, layout: RowLayout, dtype: type, sequences: int, cached: int, new: int) -> None:
        held = layer.keys.shape[2] if cached else 0
        self.origin, self.first, self.end = cached - held, cached - held, cached
        # Pages that are never written cost no memory.
        self.capacity = max(_LEAST_TOKENS, 2 * (held + new))
        self.array = _zeros((sequences, layout.heads, self.capacity, _padded(layout.values.stop)), dtype)
        rows = torch.from_numpy(self.array)
        self._all_keys, self._all_values = rows[..., layout.keys], rows[..., layout.values]
        self._owner: weakref.ref[object] = weakref.ref(layer)
        self.keys, self.values = self._views(self.first, cached)
        if cached:
            if (layer.keys.shape, layer.values.shape) != (self.keys.shape, self.values.shape):
                raise KTransformersError(
                    f"the cache is from another model or batch: its keys are {list(layer.keys.shape)} and its values "
                    f"{list(layer.values.shape)}, where {list(self.keys.shape)} and {list(self.values.shape)} would fit."
                )
            self.keys.copy_(layer.keys.detach())
            self.values.copy_(layer.values.detach())

    def can_extend(self, layer: Any, sequences: int, cached: int, new: int) -> bool:
        """Whether the layer's tensors are still views of this, and it is of the right size."""
        is_own = self._owner() is layer
        if not is_own or len(self.array) != sequences or not self.origin < cached <= self.end:
            return False
        if layer.keys is not self.keys or layer.values is not self.values:
            self.first = cached - layer.keys.shape[2]
            keys, values = self._views(max(self.first, self.origin), cached)
            if not (layer.keys.is_set_to(keys) and layer.values.is_set_to(values)):
                return False
        is_mostly_past = self.first - self.origin > 2 * (cached - self.first + _LEAST_TOKENS)  # of a sliding window
        return cached + new - self.origin <= self.capacity and not is_mostly_past

    def commit(self, layer: Any, end: int) -> None:
        """Makes the layer hold the tokens up to `end`, as its own `update` would have."""
        if not layer.is_initialized:
            layer.lazy_initialization(self.keys, self.values)
        if layer.is_sliding:
            layer.cumulative_length = end
            if not getattr(layer, "record_past", False):
                self.first = max(self.first, end - layer.sliding_window + 1)
        self.end = end
        layer.keys, layer.values = self.keys, self.values = self._views(self.first, end)
        layer._native_buffer = self

    def _views(self, first: int, end: int) -> tuple[torch.Tensor, torch.Tensor]:
        start, length = first - self.origin, end - first
        return self._all_keys.narrow(2, start, length), self._all_values.narrow(2, start, length)

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the layer makes its own


def is_native(cache: Any, index: int, window: int) -> bool:
    """Whether updating that layer of the cache would do no more than a Buffer does."""
    if not isinstance(cache, Cache) or type(cache).update is not Cache.update or cache.offloading:
        return False
    if index >= len(cache.layers):
        return cache.layer_class_to_replicate is DynamicLayer
    layer = cache.layers[index]
    return type(layer) is DynamicLayer or (type(layer) is DynamicSlidingWindowLayer and layer.sliding_window == window)


def reserve(layer: Any, layout: RowLayout, dtype: type, sequences: int, cached: int, new: int) -> Buffer:
    """A buffer with the layer's tokens, and room for more. The layer itself changes only in `commit`."""
    buffer: Buffer | None = vars(layer).get("_native_buffer")
    is_untouched = buffer is not None and buffer.keys is layer.keys and buffer.end == cached
    if not is_untouched and (length := layer.get_seq_length()) != cached:
        raise KTransformersError(
            f"the cache's layers hold {cached} and {length} tokens. It is from another model, or from a call that failed."
        )
    if buffer is not None and buffer.can_extend(layer, sequences, cached, new):
        return buffer
    return Buffer(layer, layout, dtype, sequences, cached, new)


def _zeros(shape: tuple[int, ...], dtype: type) -> Any:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)
