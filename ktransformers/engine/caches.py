"""What may be done with a model's stock cache between two calls."""

import math
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from ktransformers.compat import CACHE_KEYWORD
from ktransformers.families.routing import EXPERT_COUNT_NAMES
from ktransformers.kernels.devices import CPU
from ktransformers.operators._stack.cache import is_plain
from ktransformers.optimize.input_check import context_limit

# Recurrent models that can take several tokens into a warm cache. Stock Mamba layers silently forget their state.
_RESUMABLE_RECURRENT = {"qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"}
_TOKENS_FOR_AN_EXPERT = 64  # of a chunk. With fewer, reading the weights takes longer than using them.


def context_length(model: PreTrainedModel) -> int | None:
    limit = context_limit(model.config)
    return int(limit) if math.isfinite(limit) else None


def default_chunk_size(config: PreTrainedConfig, device: torch.device) -> int:
    """The tokens of a long prompt to feed at a time. A GPU has the experts streamed to it once for each chunk."""
    if device != CPU:
        return 8192
    config = config.get_text_config()
    counts = (getattr(config, name, None) for name in EXPERT_COUNT_NAMES)
    experts, chosen = next(filter(None, counts), 1), getattr(config, "num_experts_per_tok", None) or 1
    return min(max(_TOKENS_FOR_AN_EXPERT * experts // chosen, 512), 2048)


def can_resume(model: PreTrainedModel) -> bool:
    """Whether the model takes a prompt in pieces. If not, each is read whole, into a cache of the model's own."""
    if not model._supports_default_dynamic_cache():
        return False
    is_recurrent = any(hasattr(layer, "recurrent_states") for layer in DynamicCache(config=model.config).layers)
    return not is_recurrent or model.config.model_type in _RESUMABLE_RECURRENT


def can_crop(cache: Any) -> bool:
    """Sliding windows and recurrent states cannot go back."""
    return all(map(is_plain, cache.layers))


def feed(model: PreTrainedModel, cache: Any, ids: torch.Tensor) -> None:
    """Adds tokens to the cache, without computing their logits."""
    model.base_model(ids, use_cache=True, **{CACHE_KEYWORD: cache})
