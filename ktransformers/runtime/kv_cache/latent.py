"""Appending to a stock cache without copying what it holds.

A layer's `keys` (the latents) and `values` (the rotated keys) become views of one buffer with room to spare. The layer
stays a stock one: cropping shortens the views, and whatever replaces them, such as a beam reorder, is noticed here.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from ktransformers.compat import storage_users
from ktransformers.kernels.cpu import needs_gradient

_SPARE_TOKENS = 256  # at least; an eighth of the length if that is more


@dataclass(frozen=True)
class _Backing:
    buffer: torch.Tensor
    owner: int  # the layer's id
    end: int  # of the tokens last written
    users: int  # of the buffer's memory, when only the layer looks at it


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
    if buffer is not None and stop <= buffer.shape[2]:
        users = layer._latent_backing.users
    else:
        buffer = latent.new_empty(len(latent), 1, stop + max(_SPARE_TOKENS, stop // 8), rank + key_rope.shape[-1])
        buffer[:, :, :start, :rank], buffer[:, :, :start, rank:] = layer.keys, layer.values
        users = storage_users(buffer) + 2
    layer._latent_backing = _Backing(buffer, id(layer), stop, users)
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
    backing: _Backing | None = getattr(layer, "_latent_backing", None)
    if backing is None or backing.owner != id(layer):
        return None
    buffer, length = backing.buffer, layer.get_seq_length()
    if buffer.is_inference() and not torch.is_inference_mode_enabled():
        return None
    if length < backing.end and storage_users(buffer) > backing.users:  # it was cropped, and a snapshot lives on
        return None
    keys, values = _views(buffer, length, rank)
    return buffer if layer.keys.is_set_to(keys) and layer.values.is_set_to(values) else None


def _views(buffer: torch.Tensor, length: int, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    return buffer[:, :, :length, :rank], buffer[:, :, :length, rank:]
