"""Rotary angles for the native steps: cos and sin, each [sequences or 1, tokens, at least the number of pairs]."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ktransformers.kernels.cpu import as_array

Angles = tuple[NDArray[np.float32], NDArray[np.float32]]

_FIXED_FREQUENCIES = {"default", "linear", "yarn", "llama3"}


def from_stock(position_embeddings: Any) -> Angles:
    """From the result of a stock rotary module. DeepSeek-V2's is complex."""
    is_complex = isinstance(position_embeddings, torch.Tensor)
    cos, sin = (position_embeddings.real, position_embeddings.imag) if is_complex else position_embeddings
    return as_array(cos), as_array(sin)


def compute(rotary: Any, hidden: torch.Tensor, position_ids: torch.Tensor) -> Angles:
    """What the stock module would give. For one token, its many small torch operations cost more than a layer."""
    if position_ids.ndim != 2 or rotary.rope_type not in _FIXED_FREQUENCIES:
        return from_stock(rotary(hidden, position_ids))
    turns = position_ids.numpy(force=True).astype(np.float32)[..., None] * rotary.inv_freq.numpy()
    scale = np.float32(rotary.attention_scaling)
    return np.cos(turns) * scale, np.sin(turns) * scale
