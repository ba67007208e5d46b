"""Rotary angles for the native steps: cos and sin, each [sequences or 1, tokens, at least the number of pairs]."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedConfig

from ktransformers.kernels.cpu import as_array

Angles = tuple[NDArray[np.float32], NDArray[np.float32]]

_FIXED_FREQUENCIES = {"default", "linear", "yarn", "llama3"}
_RESTARTING = {"phi3", "phi4_multimodal", "phimoe"}  # see their `prepare_inputs_for_generation`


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


def context_limit(config: PreTrainedConfig) -> float:
    """The number of positions. A config that scales its rotary angles need not have raised max_position_embeddings."""
    config = config.get_text_config()
    limit, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    ropes = [value for value in rope.values() if isinstance(value, dict)] or [rope]  # some have one a layer type
    if not isinstance(limit, int) or limit <= 0 or any(each.get("rope_type") == "dynamic" for each in ropes):
        return math.inf
    return max(
        limit, *(int(each.get("original_max_position_embeddings", limit) * (each.get("factor") or 1)) for each in ropes)
    )


def fixed_length(config: PreTrainedConfig) -> float:
    """In a call that reaches past this length, every position's angles depend on how far it reaches."""
    config = config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    lengths = [math.inf]
    for rope in [value for value in parameters.values() if isinstance(value, dict)] or [parameters]:  # by layer type
        kind = rope.get("rope_type", "default")
        if kind == "dynamic":
            lengths.append(config.max_position_embeddings)
        if kind == "longrope" or (kind != "default" and "long_mscale" in rope):  # PhiMoE's scale switches with any type
            lengths.append(rope["original_max_position_embeddings"])
    return min(lengths)


def restart_length(config: PreTrainedConfig) -> int | None:
    """When an answer reaches this length, stock `generate` discards the cache and reads all tokens again."""
    original = getattr(config, "original_max_position_embeddings", None)
    return original + 1 if original and config.model_type in _RESTARTING and fixed_length(config) < math.inf else None


def reset_dynamic(rotary: Any) -> None:
    """The stock module keeps the frequencies of the longest call so far. It may have a set for each layer type."""
    for name, length in list(vars(rotary).items()):
        if name.endswith("max_seq_len_cached") and length > rotary.original_max_seq_len:
            layer_type = name.removesuffix("max_seq_len_cached")
            setattr(rotary, name, rotary.original_max_seq_len)
            setattr(rotary, f"{layer_type}inv_freq", getattr(rotary, f"{layer_type}original_inv_freq"))


def is_dynamic(module: torch.nn.Module) -> bool:
    kinds = vars(module).get("rope_type")
    return "dynamic" in (kinds.values() if isinstance(kinds, dict) else [kinds])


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
