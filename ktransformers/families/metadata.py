"""A GGUF file's hyperparameters, checked as they are read, and the config values that they stand for."""

import math
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ktransformers.errors import KTransformersError
from ktransformers.weights.gguf_file import GGUFModel
from ktransformers.weights.tensor import FileTensor
from ktransformers.weights.types import F32

ATTENTION_BIASES: tuple[str, ...] = ("attn_q.bias", "attn_k.bias", "attn_v.bias", "attn_output.bias")
FULL, SLIDING = "full_attention", "sliding_attention"  # transformers' types of layers

_LARGEST_COUNT = 1 << 24
_MOST_MTP = 64
_BLOCK = re.compile(r"blk\.(\d+)\.(.*)")
_Value = TypeVar("_Value")

# Keys that change what a model computes, with the values that leave it as it is. Only some families can follow them.
_FEATURES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (True,),
    "attention.scale": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_group_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "hidden_activation": ("silu", "swish", "swiglu"),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
}


class Metadata:
    """Keys are given without the architecture's prefix. One with no default is required."""

    def __init__(self, file: GGUFModel) -> None:
        self.file = file
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self._full(key) in self.file.metadata

    def count(self, key: str, default: int | None = None, *, most: int = _LARGEST_COUNT) -> int:
        """With a default, a stored 0 means the same as no key, as it does in llama.cpp."""
        least = 1 if default is None else 0
        wanted = f"a whole number from {least} to {most:,}"
        count = self._get(key, default, wanted, lambda value: type(value) is int and least <= value <= most)
        return count or default or 0

    def number(self, key: str, default: float | None = None) -> float:
        def is_valid(value: Any) -> bool:
            return _is_magnitude(value) and (value > 0 or default is not None)

        return _as_written(self._get(key, default, "a positive number", is_valid) or default)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, "true or false", lambda value: value in (True, False)))

    def choice(self, key: str, choices: tuple[Any, ...], default: Any) -> Any:
        return self._get(key, default, f"one of {', '.join(map(repr, choices))}", lambda value: value in choices)

    def listed(self, key: str, least: int) -> list[int] | None:
        """None if the key holds no list."""
        if not isinstance(values := self.file.metadata.get(self._full(key)), list):
            return None
        if len(values) < least or not all(isinstance(value, int) and value >= 0 for value in values):
            raise self.invalid(key, f"at least {least} whole numbers")
        return values

    def counts(self, key: str) -> list[int]:
        """One for each layer, from a list or from one number. A list may go on through the MTP blocks."""
        return (self.listed(key, self.layers) or [self.count(key)] * self.layers)[: self.layers]

    def numbers(self, key: str, default: float) -> list[float]:
        """Likewise."""
        if not isinstance(values := self.file.metadata.get(self._full(key)), list):
            return [self.number(key, default)] * self.layers
        self._read.add(key)
        if len(values) < self.layers or not all(map(_is_magnitude, values)):
            raise self.invalid(key, f"at least {self.layers} numbers that are not negative")
        return [_as_written(value) for value in values[: self.layers]]

    @cached_property
    def layer_types(self) -> list[str]:
        """Of a model whose files list the layers that have a sliding window."""
        if (slides := self.listed(key := "attention.sliding_window_pattern", self.layers)) is None:
            raise self.invalid(key, "a list with a number for each layer")
        return [SLIDING if each else FULL for each in slides[: self.layers]]

    def by_layer_type(self, key: str, values: list[_Value]) -> dict[str, _Value]:
        """`values` are the key's, for each layer. The stock model has only one for each type of layer."""
        found = dict(zip(self.layer_types, values, strict=True))
        if [found[kind] for kind in self.layer_types] != values:
            raise self.inexpressible(key)
        return found

    def token_id(self, kind: str) -> int | None:
        token = self.file.metadata.get(key := f"tokenizer.ggml.{kind}_token_id")
        if token is not None and type(token) is not int:
            raise KTransformersError(f"{self.file}: {key} is {token!r:.60}, and must be a whole number.")
        return token if token is not None and 0 <= token < self.vocabulary else None  # old files say -1 for none

    def has_tensor(self, name: str) -> bool:
        """In any block, or outside them."""
        return name in self.file.tensors or any(name in names for names in self.blocks.values())

    @property
    def has_attention_bias(self) -> bool:
        return any(map(self.has_tensor, (*ATTENTION_BIASES, "attn_qkv.bias")))

    @cached_property
    def blocks(self) -> dict[int, set[str]]:
        """The names of each block's tensors."""
        blocks: dict[int, set[str]] = {}
        for parts in filter(None, map(_BLOCK.fullmatch, self.file.tensors)):
            blocks.setdefault(int(parts[1]), set()).add(parts[2])
        return blocks

    @cached_property
    def mtp_blocks(self) -> set[int]:
        """Multi-token prediction follows the model's own layers. Files differ in whether they count and store it."""
        blocks = {block for block, names in self.blocks.items() if any(name.startswith("nextn.") for name in names)}
        if "nextn_predict_layers" not in self:
            return blocks
        count = self.count("block_count")
        counted = set(range(count - self.count("nextn_predict_layers", 0, most=min(count - 1, _MOST_MTP)), count))
        if self.file.architecture == "deepseek4":  # some of its files have the key, and yet count only the model's
            counted -= self.blocks.keys()
        return blocks | counted

    @cached_property
    def layers(self) -> int:
        count = self.count("block_count")
        layers = min([count, *self.mtp_blocks])
        if layers and self.blocks and self.blocks.keys() <= self.mtp_blocks:
            raise KTransformersError(
                f"{self.file} holds only an MTP head. Keep it beside the model's own file, and name only that one."
            )
        if (empty := next((block for block in range(layers or 1) if block not in self.blocks), None)) is not None:
            raise KTransformersError(f"{self.file} has no tensor of blk.{empty}, though its block_count is {count}.")
        return layers

    @cached_property
    def vocabulary(self) -> int:
        if (embedding := self.file.tensors.get("token_embd.weight")) is None:
            raise KTransformersError(f"{self.file} lacks the tensor token_embd.weight.")
        return embedding.rows

    def invalid(self, key: str, wanted: str) -> KTransformersError:
        value = self.file.metadata.get(self._full(key))
        found = "missing" if value is None else f"{value!r:.60}"
        return KTransformersError(f"{self.file}: {self._full(key)} is {found}, and must be {wanted}.")

    def inexpressible(self, key: str) -> KTransformersError:
        value = self.file.metadata.get(self._full(key))
        return KTransformersError(
            f"{self.file}: {self._full(key)} is {value!r:.60}, which the model in transformers cannot express."
        )

    def expect(self, key: str, *values: object) -> None:
        """For what the stock model has built in. The key may be absent."""
        stored = self.file.metadata.get(self._full(key), values[0])
        if any(value not in values for value in (stored if isinstance(stored, list) else [stored])):
            raise self.inexpressible(key)

    def refuse_unread_features(self) -> None:
        for key, neutral in _FEATURES.items():
            if key not in self._read:
                self.expect(key, *neutral)

    def refuse_rotated_weights(self) -> None:
        """Such weights look like any others, but need their inputs rotated too."""
        if "prism.hadamard.version" in self.file.metadata:
            raise KTransformersError(f"{self.file} has Hadamard-rotated weights (prism.hadamard), which cannot be run.")

    def _full(self, key: str) -> str:
        return f"{self.file.architecture}.{key}"

    def _get(self, key: str, default: Any, wanted: str, is_valid: Callable[[Any], bool]) -> Any:
        self._read.add(key)
        if default is not None and key not in self:
            return default
        value = self.file.require(self._full(key))
        if isinstance(value, list) and value:  # one for each layer
            if any(each != value[0] for each in value):
                raise self.inexpressible(key)
            value = value[0]
        if not is_valid(value):
            raise self.invalid(key, wanted)
        return value


def _is_magnitude(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _as_written(value: Any) -> float:
    """The shortest decimal that rounds to the stored fp32 is what the maker wrote."""
    return float(str(np.float32(value)))


FREQUENCY_DIVISORS = "rope_freqs.weight"

_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def rope_parameters(
    metadata: Metadata, rotated: int, padded_to: int | None = None, default_type: str = "linear"
) -> dict[str, Any]:
    """`rotated` is how many of a head's dimensions turn. Some files have divisors for more, of which they use those."""
    theta = rope_theta(metadata)
    kind = metadata.choice("rope.scaling.type", ("none", "linear", "yarn"), default_type)
    factor = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 1.0))
    is_scaled = kind != "none" and factor != 1

    scaling: dict[str, Any] = {"rope_type": "default"}
    if metadata.has_tensor(FREQUENCY_DIVISORS):
        if is_scaled:
            raise metadata.invalid("rope.scaling.factor", f"1 in a file with {FREQUENCY_DIVISORS}")
        divisors = frequency_divisors(metadata, (padded_to or rotated) // 2)[: rotated // 2]
        scaling = _from_divisors(divisors, theta, context_length(metadata))
    elif is_scaled:
        scaling = {"rope_type": kind, "factor": factor} | (_yarn(metadata, factor) if kind == "yarn" else {})
    return scaling | {"rope_theta": theta}


def rope_theta(metadata: Metadata, key: str = "rope.freq_base") -> float:
    if (theta := metadata.number(key, 10000.0)) <= 1:
        raise metadata.invalid(key, "more than 1")
    return theta


def rotary_factor(rotated: int, width: int) -> float:
    """The `partial_rotary_factor`, which transformers multiplies by the head's width, and rounds down."""
    share = rotated / width
    return share if int(share * width) == rotated else (rotated + 0.5) / width


def context_length(metadata: Metadata) -> int:
    return metadata.count("context_length", most=2**31)


def _yarn(metadata: Metadata, factor: float) -> dict[str, Any]:
    original = metadata.count("rope.scaling.original_context_length", context_length(metadata), most=2**31)
    values: dict[str, Any] = {
        "original_max_position_embeddings": original,
        "beta_fast": metadata.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": metadata.number("rope.scaling.yarn_beta_slow", 1.0),
    }
    if "rope.scaling.yarn_truncate" in metadata:
        values["truncate"] = metadata.flag("rope.scaling.yarn_truncate", True)
    if magnitude := metadata.number("rope.scaling.yarn_attn_factor", 0.0):
        # The key also holds some makers' `attn_factor`, a multiplier whose one use is to cancel YaRN's own.
        cancels = math.isclose(magnitude * (1 + 0.1 * math.log(factor)), 1, rel_tol=1e-4)
        values["attention_factor"] = 1.0 if cancels else magnitude
    return values


def frequency_divisors(metadata: Metadata, count: int) -> NDArray[np.float32]:
    tensor = metadata.file.tensors.get(FREQUENCY_DIVISORS)
    if isinstance(tensor, FileTensor) and tensor.type == F32 and tensor.shape == (count,):
        divisors = tensor.peek().numpy()
        if np.isfinite(divisors).all() and (divisors > 0).all():
            return divisors
    raise KTransformersError(f"{metadata.file}: {FREQUENCY_DIVISORS} must hold {count} positive F32 numbers.")


def _from_divisors(divisors: NDArray[np.float32], theta: float, context: int) -> dict[str, Any]:
    """Files keep only the result of Llama 3's formula: what each frequency is divided by."""
    factor = float(divisors.max())
    frequencies = theta ** -(np.arange(len(divisors)) / len(divisors))
    for ramp in (_LLAMA3, _fitted_ramp(divisors, frequencies, context)):
        low, high, original = ramp.values()
        kept = np.clip((original * frequencies / (2 * math.pi) - low) / (high - low), 0, 1)
        if np.allclose(divisors, 1 / ((1 - kept) / factor + kept), rtol=1e-4):
            return {"rope_type": "llama3", "factor": factor, **ramp}
    # LongRoPE is the stock type that takes any divisors.
    return {
        "rope_type": "longrope",
        "short_factor": divisors.tolist(),
        "long_factor": divisors.tolist(),
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": context,
    }


def _fitted_ramp(divisors: NDArray[np.float32], frequencies: NDArray[np.float64], context: int) -> dict[str, float]:
    """Llama 3's formula keeps a share of each frequency, which rises from 0 to 1 along a line. This finds the line."""
    factor = float(divisors.max())
    if factor <= 1 or len(divisors) < 2:
        return _LLAMA3
    original = max(1, int(context / factor))  # any length would do, since the ramp's ends are given in its terms
    turns = original * frequencies / (2 * math.pi)
    kept = (factor / divisors.astype(np.float64) - 1) / (factor - 1)
    on_ramp, steepest = np.flatnonzero(abs(kept - 0.5) < 0.4999), np.argmax(np.diff(kept) / np.diff(turns))
    first, last = on_ramp[[0, -1]] if len(on_ramp) > 1 else (steepest, steepest + 1)
    if kept[first] <= kept[last]:
        return _LLAMA3
    length = (turns[first] - turns[last]) / (kept[first] - kept[last])
    low = turns[last] - kept[last] * length
    return dict(zip(_LLAMA3, (float(low), float(low + length), original), strict=True))
