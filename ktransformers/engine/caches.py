"""What may be done with a model's stock cache between two calls."""

from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from ktransformers.compat import CACHE_KEYWORD
from ktransformers.operators._stack.cache import is_plain

# Recurrent models that can take several tokens into a warm cache. Stock Mamba layers silently forget their state.
_RESUMABLE_RECURRENT = {"qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"}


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
