"""How many tokens a model takes: in all, and in one pass."""

import math

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ktransformers.families.routing import active_experts, expert_count
from ktransformers.kernels.devices import CPU
from ktransformers.runtime.rope import context_limit

_TOKENS_FOR_AN_EXPERT = 64  # of a chunk. With fewer, reading the weights takes longer than using them.


def context_length(model: PreTrainedModel) -> int | None:
    limit = context_limit(model.config)
    return int(limit) if math.isfinite(limit) else None


def default_chunk_size(config: PreTrainedConfig, device: torch.device) -> int:
    """The tokens of a long prompt to feed at a time. A GPU has the experts streamed to it once for each chunk."""
    if device != CPU:
        return 8192
    tokens = _TOKENS_FOR_AN_EXPERT * (expert_count(config) or 1) // (active_experts(config) or 1)
    return min(max(tokens, 512), 2048)
