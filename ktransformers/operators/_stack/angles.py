"""Rotary angles for the native steps: cos and sin, each [sequences or 1, tokens, at least the number of pairs]."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ktransformers.kernels.cpu import as_array

Angles = tuple[NDArray[np.float32], NDArray[np.float32]]

_FIXED_FREQUENCIES = {"default", "linear", "yarn", "llama3"}


def as_tensors(position_embeddings: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """From the result of `compute`, or of a stock rotary module. DeepSeek-V2's is complex."""
    if isinstance(position_embeddings, torch.Tensor):
        return position_embeddings.real, position_embeddings.imag
    cos, sin = (torch.from_numpy(part) if isinstance(part, np.ndarray) else part for part in position_embeddings)
    return cos, sin


def as_arrays(position_embeddings: Any) -> Angles:
    if isinstance(position_embeddings[0], np.ndarray):
        return position_embeddings
    cos, sin = as_tensors(position_embeddings)
    return as_array(cos.cpu()), as_array(sin.cpu())


def are_fixed(rotary: Any) -> bool:
    """If not, a position's angles depend on the longest sequence of the call."""
    return rotary.rope_type not in ("dynamic", "longrope")


def compute(rotary: Any, hidden: torch.Tensor, position_ids: torch.Tensor) -> Any:
    """What the stock module would give, in fp32. For one token, its many small operations cost more than a layer."""
    if position_ids.ndim != 2 or rotary.rope_type not in _FIXED_FREQUENCIES:
        return rotary(hidden[..., :0].float(), position_ids)
    if not rotary.inv_freq.is_cpu:
        turns = position_ids.to(rotary.inv_freq.device)[..., None] * rotary.inv_freq
        factor = rotary.attention_scaling
        return (turns.cos(), turns.sin()) if factor == 1 else (turns.cos() * factor, turns.sin() * factor)
    angles = position_ids.numpy(force=True).astype(np.float32)[..., None] * rotary.inv_freq.numpy()
    scale = np.float32(rotary.attention_scaling)
    return np.cos(angles) * scale, np.sin(angles) * scale
