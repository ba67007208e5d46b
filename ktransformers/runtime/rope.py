"""RoPE: the tables that native layers rotate by, and the lengths at which a model's tables change."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedConfig

from ktransformers.kernels.cpu import as_array, native

_FIXED_FREQUENCIES = {"default", "linear", "yarn", "llama3", "proportional"}
_INTERLEAVING = {"deepseek_v4"}  # in the versions of transformers that have `recomposition_frequencies`
_RESTARTING = {"phi3", "phi4_multimodal", "phimoe"}  # see their `prepare_inputs_for_generation`


class Tables:
    """The cos and sin of one forward pass. Most models have one pair, and some a pair for each type of layer."""

    def __init__(self) -> None:
        self._by_layer_type: dict[str | None, Any] = {}

    def record(
        self, rotary: Any, is_quick: bool, hidden: torch.Tensor, position_ids: torch.Tensor, *args: str, **kwargs: str
    ) -> Any:
        """Stands in for the decoder's rotary module. The quick way suits only native layers."""
        layer_type = next(iter([*args, *kwargs.values()]), None)
        new = hidden.shape[1]
        has_past = position_ids.shape[-1] > new  # as Qwen3.8 has them in transformers 5.17
        if is_quick:
            tables = own = _compute(rotary, hidden, position_ids[..., -new:] if has_past else position_ids, layer_type)
        else:
            tables = rotary(hidden, position_ids, *args, **kwargs)
            own = [each[:, -new:] for each in tables] if has_past else tables
            if _repeats_each_column(rotary):
                own = [each[..., ::2] for each in own]
        self._by_layer_type[layer_type] = own
        return tables

    def side_by_side(self, columns: Mapping[str | None, range], sequences: int) -> list[torch.Tensor]:
        """cos and sin as [rows, at least all the columns]. Those of each layer type lie in its columns."""
        parts = [_cos_and_sin(self._by_layer_type[layer_type]) for layer_type in columns]
        if len(parts) > 1:
            cut = ([each[..., : len(own)] for each in part] for part, own in zip(parts, columns.values(), strict=True))
            parts = [[torch.cat(tables, dim=-1) for tables in zip(*cut, strict=True)]]
        return [(each if len(each) == sequences else each.expand(sequences, -1, -1)).flatten(0, 1) for each in parts[0]]

    def as_arrays(self, columns: Mapping[str | None, range], sequences: int) -> list[NDArray[np.float32]]:
        """The same for the CPU. The usual case avoids torch, whose small operations add up for a token."""
        first = self._by_layer_type[next(iter(columns))]
        if len(columns) == 1 and isinstance(first[0], np.ndarray) and len(first[0]) == sequences:
            return [each.reshape(-1, each.shape[-1]) for each in first]
        return [as_array(each.cpu()) for each in self.side_by_side(columns, sequences)]


def inverse_frequencies(rotary: Any, layer_type: str | None) -> torch.Tensor:
    return getattr(rotary, f"{layer_type}_inv_freq" if layer_type else "inv_freq")


def attention_scaling(rotary: Any, layer_type: str | None) -> float:
    return getattr(rotary, f"{layer_type}_attention_scaling" if layer_type else "attention_scaling")


def is_fixed(rotary: Any, layer_type: str | None) -> bool:
    """Whether its tables follow from those two alone, at any length."""
    return (rotary.rope_type[layer_type] if layer_type else rotary.rope_type) in _FIXED_FREQUENCIES


def both_ways(rotary: Any, layer_type: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    """For the self-check: a few positions' tables, as the extension makes them and as the module does."""
    positions = torch.tensor([[1, 7, 300]], device="cpu")
    hidden = torch.empty(1, 3, 0, dtype=torch.float32, device="cpu")
    ours = torch.stack(_cos_and_sin(_compute(rotary, hidden, positions, layer_type)))
    if hasattr(rotary, "mrope_section"):  # it takes time, height and width
        positions = positions.expand(3, -1, -1)
    stock = torch.stack(_cos_and_sin(rotary(hidden, positions, *filter(None, [layer_type]))))
    return ours, stock[..., ::2] if _repeats_each_column(rotary) else stock[..., : ours.shape[-1]]


def context_limit(config: PreTrainedConfig) -> float:
    """The number of positions. A config that scales its RoPE need not have raised max_position_embeddings."""
    config = config.get_text_config()
    limit, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    ropes = [value for value in rope.values() if isinstance(value, dict)] or [rope]  # some have one a layer type
    if not isinstance(limit, int) or limit <= 0 or any(each.get("rope_type") == "dynamic" for each in ropes):
        return math.inf
    return max(
        limit, *(int(each.get("original_max_position_embeddings", limit) * (each.get("factor") or 1)) for each in ropes)
    )


def fixed_length(config: PreTrainedConfig) -> float:
    """In a call that reaches past this length, every position's RoPE depends on how far it reaches."""
    config = config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    lengths = [math.inf]
    for rope in [value for value in parameters.values() if isinstance(value, dict)] or [parameters]:  # by layer type
        kind = rope.get("rope_type", "default")
        if kind == "dynamic":
            lengths.append(config.max_position_embeddings)
        switches = kind == "longrope" and rope.get("short_factor") != rope.get("long_factor")
        if switches or (kind != "default" and "long_mscale" in rope):  # PhiMoE's scale switches with any type
            lengths.append(rope["original_max_position_embeddings"])
    return min(lengths)


def restart_length(config: PreTrainedConfig) -> int | None:
    """When an answer reaches this length, stock `generate` discards the cache and prefills all tokens again."""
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


def _compute(rotary: Any, hidden: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None) -> Any:
    """What the stock module would give, in fp32. For one token, its many small operations cost more than a layer."""
    # For text, M-RoPE's time, height and width are one. Comparing them on a GPU would make the host wait.
    is_text = position_ids.ndim == 3 and (
        position_ids.stride(0) == 0 or (position_ids.is_cpu and bool((position_ids == position_ids[0]).all()))
    )
    if not (position_ids.ndim == 2 or is_text) or not is_fixed(rotary, layer_type):
        tables = rotary(hidden[..., :0].float(), position_ids, *filter(None, [layer_type]))
        return [each[..., ::2] for each in tables] if _repeats_each_column(rotary) else tables
    position_ids = position_ids[0] if is_text else position_ids
    frequencies, factor = inverse_frequencies(rotary, layer_type), attention_scaling(rotary, layer_type)
    if not frequencies.is_cpu:
        turns = position_ids.to(frequencies.device)[..., None] * frequencies
        return (turns.cos(), turns.sin()) if factor == 1 else (turns.cos() * factor, turns.sin() * factor)
    return native.rope_tables(as_array(position_ids), as_array(frequencies), factor)


def _repeats_each_column(rotary: Any) -> bool:
    """Most modules give each pair's column once, and perhaps all of them again. Ours need them in that order."""
    return getattr(getattr(rotary, "config", None), "model_type", None) in _INTERLEAVING and hasattr(
        rotary, "recomposition_frequencies"
    )


def _cos_and_sin(tables: Any) -> list[torch.Tensor]:
    if isinstance(tables, torch.Tensor):  # DeepSeek-V2's is complex
        return [tables.real, tables.imag]
    return [torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in tables]
