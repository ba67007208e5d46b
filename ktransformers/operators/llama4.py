"""Llama 4's MoE block. The stock one copies every token for each expert, which for Maverick is 128 times."""

from abc import ABC

import torch

from ktransformers.operators.base_operator import BaseInjectedModule
from ktransformers.operators.experts import KTransformersExperts, class_path

__all__ = ["KLlama4Moe", "StockLlama4Moe"]


class StockLlama4Moe(ABC):  # noqa: B024
    """As a rule's `match.class`, this matches exactly the modules that KLlama4Moe can replace."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return class_path(other) == "transformers.models.llama4.modeling_llama4.Llama4TextMoe"


class KLlama4Moe(BaseInjectedModule):
    """Gives packed experts only the tokens that have chosen them. It leaves its children to the rules."""

    _replaces = StockLlama4Moe
    _replaces_in_words = "Llama4TextMoe"

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not (isinstance(self.experts, KTransformersExperts) and self.experts.is_packed):
            return self.orig_module(hidden_states)
        hidden = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(hidden)
        weights, ids = scores.topk(self.top_k)  # the other experts' scores are 0
        # The weight multiplies an expert's input, so each (token, expert) pair is a token of its own.
        pairs, ids = (hidden[:, None] * weights[..., None]).flatten(0, 1), ids.view(-1, 1)
        routed = self.experts(pairs, ids, torch.ones_like(ids, dtype=torch.float32))
        return self.shared_expert(hidden) + routed.unflatten(0, weights.shape).sum(1), logits
