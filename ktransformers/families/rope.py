"""transformers' `rope_parameters`, from a GGUF file."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ktransformers.errors import KTransformersError
from ktransformers.families.metadata import Metadata
from ktransformers.weights.types import F32

FREQUENCY_DIVISORS = "rope_freqs.weight"

_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def rope_parameters(metadata: Metadata, rotated: int) -> dict[str, Any]:
    """`rotated` is how many of a head's dimensions turn."""
    if (theta := metadata.number("rope.freq_base", 10000.0)) <= 1:
        raise metadata.invalid("rope.freq_base", "more than 1")
    kind = metadata.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    factor = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 1.0))
    is_scaled = kind != "none" and factor != 1

    scaling: dict[str, Any] = {"rope_type": "default"}
    if metadata.has_tensor(FREQUENCY_DIVISORS):
        if is_scaled:
            raise metadata.invalid("rope.scaling.factor", f"1 in a file with {FREQUENCY_DIVISORS}")
        scaling = _from_divisors(_read_divisors(metadata, rotated // 2), theta, context_length(metadata))
    elif is_scaled:
        scaling = {"rope_type": kind, "factor": factor} | (_yarn(metadata, factor) if kind == "yarn" else {})
    return scaling | {"rope_theta": theta}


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


def _read_divisors(metadata: Metadata, count: int) -> NDArray[np.float32]:
    tensor = metadata.file.tensors.get(FREQUENCY_DIVISORS)
    if tensor is not None and tensor.type == F32 and tensor.shape == (count,):
        divisors = tensor.peek().numpy()
        if np.isfinite(divisors).all() and (divisors > 0).all():
            return divisors
    raise KTransformersError(f"{metadata.file}: {FREQUENCY_DIVISORS} must hold {count} positive F32 numbers.")


def _from_divisors(divisors: NDArray[np.float32], theta: float, context: int) -> dict[str, Any]:
    """Files keep only the result of Llama 3's formula: what each frequency is divided by."""
    factor = float(divisors.max())
    frequencies = theta ** -(np.arange(len(divisors)) / len(divisors))
    low, high, original = _LLAMA3.values()
    kept = np.clip((original * frequencies / (2 * math.pi) - low) / (high - low), 0, 1)
    if np.allclose(divisors, 1 / ((1 - kept) / factor + kept), rtol=1e-4):
        return {"rope_type": "llama3", "factor": factor, **_LLAMA3}
    # LongRoPE is the stock type that takes any divisors.
    return {
        "rope_type": "longrope",
        "short_factor": divisors.tolist(),
        "long_factor": divisors.tolist(),
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": context,
    }
