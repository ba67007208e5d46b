"""What differs between the supported versions of transformers, and what torch keeps private."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from ktransformers.errors import KTransformersError

_VERSION = tuple(int(part) for part in transformers.__version__.split(".")[:2])

# The name of the cache among the arguments and outputs of `forward` and `generate`.
CACHE_KEYWORD = "cache" if _VERSION >= (5, 24) else "past_key_values"
# Whether Mamba-2's scan is known to contract with `einsum`. Older ones form each product in full, and then sum it.
CONTRACTS_MAMBA_SCANS = _VERSION >= (5, 27)
# Whether the cache's layers for sparse attention are known to keep finished entries and tails, as native layers do.
HAS_COMPRESSED_CACHE = _VERSION >= (5, 27)
# The models whose norms ask for fp32 weights, but may then give fp32 results, which a bf16 linear layer refuses.
NORMS_DO_NOT_CAST_BACK = () if _VERSION >= (5, 27) else ("deepseek_v4",)
# The name of the module that makes LFM2-MoE's RoPE tables.
LFM2_MOE_ROTARY = "rotary_emb" if _VERSION >= (5, 26) else "pos_emb"


# The MoE models that the oldest supported version lacks, and a version that has them all.
NEWER_MODELS_VERSION = "5.27"
NEWER_MODELS = {
    *("bailing_hybrid", "beam", "dots3_note", "ergo", "flint", "hy_v4_vl", "inkling2", "inkling2_loop", "kolibri1"),
    *("kolibri1_1", "lara_mini", "minicpm5_moe", "mistral_large4", "muse_spark", "nemo_speechlm", "nemotron_h_omni"),
    *("pi05", "qwen4", "qwen4_moe", "unlimited_ocr"),
}


def require_model_type(model_type: str, source: object) -> None:
    """Raises if only a newer transformers has it."""
    if model_type not in transformers.CONFIG_MAPPING and model_type.removesuffix("_text") in NEWER_MODELS:
        raise KTransformersError(
            f"{source} is a {model_type} model, which transformers {transformers.__version__} lacks. Upgrade it with: "
            f'pip install "transformers=={NEWER_MODELS_VERSION}.*"'
        )


def cache_among(kwargs: dict[str, Any]) -> Any:
    """The cache among the keyword arguments of a `forward`, or None. Newer versions still take the old name."""
    cache = kwargs.get(CACHE_KEYWORD)
    return kwargs.get("past_key_values") if cache is None else cache


@contextmanager
def without_fallback_warnings() -> Iterator[None]:
    """For a trial of a stock recurrent module, which advises packages that a native layer has no use for."""
    logger = logging.getLogger("transformers.integrations.hub_kernels")

    def is_shown(record: logging.LogRecord) -> bool:
        return "falling back to its reference PyTorch implementation" not in record.getMessage()

    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def storage_users(tensor: torch.Tensor) -> int:
    """A count that each view of the tensor's memory raises by one."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
