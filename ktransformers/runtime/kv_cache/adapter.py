"""The native steps' cache, inside a stock DynamicCache.

A layer's `keys` and `values` are views of one buffer with room to spare, whose rows the native steps write. The layer
stays a stock one: cropping shortens the views, and whatever replaces them, such as a beam reorder, is noticed here.
"""

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ktransformers import compat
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
    dtype: type
    window: int = 0

    @property
    def width(self) -> int:
        return _padded(self.values.stop)

    @property
    def token_bytes(self) -> int:
        return self.heads * self.width * np.dtype(self.dtype).itemsize

    @classmethod
    def of_keys_and_values(cls, heads: int, width: int, dtype: type, window: int) -> "RowLayout":
        return cls(heads, slice(0, width), slice(_padded(width), _padded(width) + width), dtype, window)

    @classmethod
    def of_latents(cls, rank: int, rotated: int, dtype: type) -> "RowLayout":
        return cls(1, slice(0, rank), slice(rank, rank + rotated), dtype)


class Buffer:
    """[sequences, heads, tokens, row]: one page for each sequence, which starts at token `origin`."""

    def __init__(self, layer: Any, layout: RowLayout, sequences: int, cached: int, new: int) -> None:
        """Takes over the layer's tokens."""
        held = layer.keys.shape[2] if cached else 0
        self.origin, self.first, self.end = cached - held, cached - held, cached  # the layer holds [first, end)
        self.capacity = max(_LEAST_TOKENS, 2 * (held + new))  # pages that are never written cost no memory
        self.array = aligned_zeros((sequences, layout.heads, self.capacity, layout.width), layout.dtype)
        rows = torch.from_numpy(self.array)
        self._all = rows[..., layout.keys], rows[..., layout.values]
        self._owner: weakref.ref[object] = weakref.ref(layer)
        self._own_users = self._users()
        if cached:
            for view, stored in zip(self.views(), (layer.keys, layer.values), strict=True):
                check_shape(stored, view.shape)
                view.copy_(stored.detach())
            layer.keys, layer.values = self.views()  # frees the old ones before the next layer's are copied

    def views(self, end: int | None = None) -> list[torch.Tensor]:
        return [part.narrow(2, self.first - self.origin, (end or self.end) - self.first) for part in self._all]

    def has_room(self, sequences: int, end: int) -> bool:
        is_mostly_past = self.first - self.origin > 2 * (self.end - self.first + _LEAST_TOKENS)  # of a sliding window
        return len(self.array) == sequences and end - self.origin <= self.capacity and not is_mostly_past

    def is_behind(self, layer: Any, cached: int) -> bool:
        """Whether the layer's tensors are still views of this, past whose end nobody else looks."""
        is_own = self._owner() is layer
        if not is_own or not self.origin < cached <= self.end or cached - layer.keys.shape[2] < self.origin:
            return False
        if cached < self.end and self._users() > self._own_users + 2:  # it was cropped, and a snapshot may live on
            return False
        self.first = cached - layer.keys.shape[2]
        keys, values = self.views(cached)
        return layer.keys.is_set_to(keys) and layer.values.is_set_to(values)

    def commit(self, layer: Any, end: int, lazily: bool) -> None:
        """Makes the layer hold the tokens up to `end`, as its own `update` would have."""
        self.end = end
        if type(layer) is _Decoding and lazily:
            return
        if not layer.is_initialized:
            layer.lazy_initialization(*self._all)
        if layer.is_sliding:
            layer.cumulative_length = end
            if not getattr(layer, "record_past", False):
                self.first = max(self.first, end - layer.sliding_window + 1)
        layer._native_buffer = self
        if lazily and type(layer) is DynamicLayer:
            del layer.keys, layer.values
            layer.__class__ = _Decoding
        else:
            layer.keys, layer.values = self.views()

    def _users(self) -> int:
        return compat.storage_users(self._all[0])

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the layer makes its own


class LazyLayer(DynamicLayer):  # type: ignore[misc]
    """Stands in for a stock layer without its `keys` and `values`. Any use of those turns it back."""

    stock_type: ClassVar[type] = DynamicLayer

    def _tensors(self) -> Sequence[torch.Tensor]:
        raise NotImplementedError

    def _settle(self) -> None:
        keys, values = self._tensors()
        object.__setattr__(self, "__class__", self.stock_type)
        self.keys, self.values = keys, values

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values"):
            raise AttributeError(name)
        self._settle()
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._settle()
        setattr(self, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._settle()
        return self.__reduce_ex__(protocol)


class _Decoding(LazyLayer):
    """From token to token, when making the views would cost a few percent."""

    def get_seq_length(self) -> int:
        return self._native_buffer.end

    def _tensors(self) -> Sequence[torch.Tensor]:
        return self._native_buffer.views()


def _stock_type(layer: Any) -> type:
    return layer.stock_type if isinstance(layer, LazyLayer) else type(layer)


def is_plain(layer: Any) -> bool:
    """Whether a cache's layer just grows, and can be cropped."""
    return _stock_type(layer) is DynamicLayer


def is_sliding(layer: Any) -> bool:
    """Whether a cache's layer keeps a window of the last tokens, and nothing else."""
    return _stock_type(layer) is DynamicSlidingWindowLayer


def is_native(cache: Any, windows: Mapping[int, int]) -> bool:
    """Whether updating those layers of the cache would do no more than a Buffer does."""
    if not isinstance(cache, Cache) or type(cache).update is not Cache.update or cache.offloading:
        return False
    if max(windows) >= len(cache.layers) and cache.layer_class_to_replicate is not DynamicLayer:
        return False
    return all(
        is_plain(layer) or (is_sliding(layer) and layer.sliding_window == windows[index])
        for index, layer in enumerate(cache.layers)
        if index in windows
    )


def layers_of(kwargs: dict[str, Any], count: int) -> list[Any]:
    """At least so many, of the cache among a layer's arguments or else of one to throw away."""
    if (cache := compat.cache_among(kwargs)) is None:
        cache = DynamicCache()
    cache.layers.extend(DynamicLayer() for _ in range(count - len(cache.layers)))
    return cache.layers


def check_length(layer: Any, cached: int) -> None:
    if (length := layer.get_seq_length()) != cached:
        raise KTransformersError(
            f"the cache's layers hold {cached} and {length} tokens. It is another model's, or a call with it failed."
        )


def check_shape(stored: torch.Tensor, expected: Sequence[int]) -> None:
    if stored.shape != expected:
        raise KTransformersError(
            f"the cache is from another model or batch: it holds {list(stored.shape)}, "
            f"where {list(expected)} would fit."
        )


def reserve(layer: Any, layout: RowLayout, sequences: int, cached: int, new: int) -> Buffer:
    """A buffer with the layer's tokens, and room for more. The layer gets the new ones only in `commit`."""
    check_length(layer, cached)
    buffer: Buffer | None = vars(layer).get("_native_buffer")
    is_current = buffer is not None and (type(layer) is _Decoding or buffer.is_behind(layer, cached))
    if buffer is not None and is_current and buffer.has_room(sequences, cached + new):
        return buffer
    buffer = layer._native_buffer = None
    return Buffer(layer, layout, sequences, cached, new)


def aligned_zeros(shape: tuple[int, ...], dtype: type) -> Any:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)
