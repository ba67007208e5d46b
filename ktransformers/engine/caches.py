"""What may be done with a model's stock cache between two calls."""

from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from ktransformers.compat import CACHE_KEYWORD
from ktransformers.errors import KTransformersError
from ktransformers.runtime import rope
from ktransformers.runtime.kv_cache.adapter import is_plain
from ktransformers.runtime.ragged import cache_keyword

# Recurrent models that can take several tokens into a warm cache. Stock Mamba-1 layers silently forget their state.
RESUMABLE_RECURRENT = {
    *(
        "bailing_hybrid",
        "bamba",
        "falcon_h1",
        "granitemoehybrid",
        "inkling_text",
        "inkling2_loop_text",
        "inkling2_text",
    ),
    *("kimi_linear", "lara_mini", "lfm2", "lfm2_moe", "lfm3", "mamba2", "nemotron_h", "olmo_hybrid", "qwen3_next"),
    *("qwen3_5_moe_text", "qwen3_5_text", "qwen4_exp_text", "qwen4_moe_text", "qwen4_text", "zamba2", "zaya"),
}
_NOT_RESUMABLE = {"moshi", "prophetnet"}  # with several tokens after a cache, one may mask none and the other raises
STATE_IN_MODULES = "it keeps a sequence's state in its modules, where it would pass from one request to another"
_NEEDS_ALL_TOKENS = "it needs all of a sequence's tokens again for each new one"
# Their `forward` takes a cache, but cannot go on from it alone.
_OBSTACLES = {"recurrent_gemma": STATE_IN_MODULES, "cpmant": _NEEDS_ALL_TOKENS, "xlm": _NEEDS_ALL_TOKENS}


def check_servable(model: PreTrainedModel) -> None:
    """As far as that can be told without weights."""
    if obstacle := _OBSTACLES.get(model.config.model_type):
        raise unservable(model.config, obstacle)
    if cache_keyword(model) is None:
        raise unservable(model.config, "it takes no cache of a kind that the engine knows")
    # Some decoders have the setting and ignore it.
    is_encoder = getattr(model.config, "is_decoder", None) is False
    if is_encoder and any(vars(module).get("is_decoder") is False for module in model.modules()):
        raise unservable(model.config, "it is an encoder (is_decoder is false in its config), which keeps no cache")


def unservable(config: PreTrainedConfig, reason: str) -> KTransformersError:
    return KTransformersError(f"chat and serve cannot run this {config.model_type} model: {reason.rstrip('.')}.")


def can_resume(model: PreTrainedModel) -> bool:
    """Whether the model takes a prompt in pieces. If not, each is read whole, into a cache of the model's own."""
    config = model.config.get_text_config()
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return False
    if not model._supports_default_dynamic_cache() or config.model_type in _NOT_RESUMABLE:
        return False
    is_recurrent = any(hasattr(layer, "recurrent_states") for layer in DynamicCache(config=model.config).layers)
    return not is_recurrent or config.model_type in RESUMABLE_RECURRENT


def longest_chunked(model: PreTrainedModel) -> float:
    """A longer prompt is read in one pass, and a longer sequence is of no use to another."""
    return rope.fixed_length(model.config) if can_resume(model) else 0


def can_crop(cache: Any) -> bool:
    """Sliding windows and recurrent states cannot go back."""
    return all(map(is_plain, cache.layers))


def feed(model: PreTrainedModel, cache: Any, ids: torch.Tensor) -> None:
    """Adds tokens to the cache, without computing their logits."""
    model.base_model(ids, use_cache=True, **{CACHE_KEYWORD: cache})
