"""Appending to a stock cache without copying what it holds.

A layer's `keys` (the latents) and `values` (the rotated keys) become views of one buffer with room to spare. The layer
stays a stock one: cropping shortens the views, and whatever replaces them, such as a beam reorder, is noticed here.
"""

from typing import Any

import torch
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from ktransformers.kernels.cpu import needs_gradient

_SPARE_TOKENS = 256  # at least; an eighth of the length if that is more


def append(
    cache: Cache, index: int, latent: torch.Tensor, key_rope: torch.Tensor, in_place: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`cache.update`, for tensors of [batch, 1, tokens, _]."""
    if not (in_place and _only_concatenates(cache, index, latent)):
        return cache.update(latent, key_rope, index)

    layer, rank = cache.layers[index], latent.shape[-1]
    start = layer.get_seq_length()
    stop = start + latent.shape[2]
    buffer = _buffer_behind(layer, rank)
    if buffer is None or buffer.shape[2] < stop:
        buffer = latent.new_empty(len(latent), 1, stop + max(_SPARE_TOKENS, stop // 8), rank + key_rope.shape[-1])
        buffer[:, :, :start, :rank], buffer[:, :, :start, rank:] = layer.keys, layer.values
        layer._latent_buffer = (id(layer), buffer)
    buffer[:, :, start:stop, :rank], buffer[:, :, start:stop, rank:] = latent, key_rope
    layer.keys, layer.values = _views(buffer, stop, rank)
    return layer.keys, layer.values


def _only_concatenates(cache: Cache, index: int, latent: torch.Tensor) -> bool:
    """Whether `cache.update` would do nothing else. It also sets up an empty layer, and rejects another batch size."""
    if type(cache).update is not Cache.update or cache.offloading or index >= len(cache.layers):
        return False
    layer = cache.layers[index]
    return (
        type(layer) is DynamicLayer
        and layer.get_seq_length() > 0
        and layer.keys.shape[:2] == latent.shape[:2]
        and not needs_gradient(layer.keys, layer.values)
    )


def _buffer_behind(layer: Any, rank: int) -> torch.Tensor | None:
    """The buffer that the layer's tensors are views of, if we may write to it. A copy of a layer gets its own."""
    owner, buffer = getattr(layer, "_latent_buffer", (None, None))
    if buffer is None or owner != id(layer) or (buffer.is_inference() and not torch.is_inference_mode_enabled()):
        return None
    keys, values = _views(buffer, layer.get_seq_length(), rank)
    return buffer if layer.keys.is_set_to(keys) and layer.values.is_set_to(values) else None


def _views(buffer: torch.Tensor, length: int, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    return buffer[:, :, :length, :rank], buffer[:, :, :length, rank:]
