"""Multi-head latent attention (MLA), on a cache of latents that is never expanded whole."""

import sys
from abc import ABC
from typing import Any, Literal

import torch
from torch import nn

from ktransformers import compat
from ktransformers.errors import KTransformersError
from ktransformers.kernels.cpu import needs_gradient
from ktransformers.kernels.devices import CPU
from ktransformers.operators._mla import DenseUpProjection, LatentAttention, PackedUpProjection, split_by_head
from ktransformers.operators.base_operator import BaseInjectedModule, OperatorPlan, PlanRequest
from ktransformers.runtime import masks
from ktransformers.runtime.kv_cache.adapter import append_latents
from ktransformers.runtime.watch import any_hook, hooks_of

__all__ = ["KDeepseekV2Attention", "StockMLA"]

# By model. These compute the same thing; other models add an indexer, a gate or a scale.
_STOCK_CLASSES = {
    "deepseek_v2": "DeepseekV2Attention",
    "deepseek_v3": "DeepseekV3Attention",
    "glm4_moe_lite": "Glm4MoeLiteAttention",
    "axk1": "AXK1Attention",
    "youtu": "YoutuAttention",
}
_STOCK_PATHS = {f"transformers.models.{model}.modeling_{model}.{name}" for model, name in _STOCK_CLASSES.items()}


class StockMLA(ABC):  # noqa: B024
    """As a rule's `match.class`, this matches exactly the modules that KDeepseekV2Attention can replace."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return f"{other.__module__}.{other.__qualname__}" in _STOCK_PATHS  # by name, so that no model is imported


class KDeepseekV2Attention(BaseInjectedModule):
    """Replaces any `StockMLA`. It holds `kv_b_proj` itself, by head, and leaves its other children to the rules."""

    is_causal_without_mask = True

    def __init__(self, *args: Any, absorb_for_prefill: Literal[True, False] = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.absorb_for_prefill = absorb_for_prefill
        self.packed_kv_b: PackedUpProjection | None = None

    def load(self) -> None:
        if self.generate_device == str(CPU) and not isinstance(self.kv_b_proj, BaseInjectedModule):
            self.packed_kv_b = PackedUpProjection(self.key, self.orig_module, self.gguf_loader)
            del self.kv_b_proj.weight
            self.kv_b_proj.weight = self.packed_kv_b.weight
        super().load()

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Any]:
        if args or self._needs_stock_forward(kwargs):
            return self.orig_module(hidden_states, *args, **masks.with_dense_mask(kwargs, hidden_states.device))

        stock: Any = self.orig_module
        cache = compat.cache_among(kwargs)
        query, query_rope, latent, key_rope = self._project(hidden_states, kwargs["position_embeddings"])
        mask = masks.tiled(kwargs.get("attention_mask"), query, cache, stock.layer_idx)
        if cache is not None:
            if needs_gradient(query, latent, key_rope):  # autograd must not keep views of what we would overwrite
                latent, key_rope = cache.update(latent, key_rope, stock.layer_idx)
            else:
                latent, key_rope = append_latents(cache, stock.layer_idx, latent, key_rope)

        weights = self.packed_kv_b or DenseUpProjection(stock.kv_b_proj.weight, stock.num_heads, stock.qk_nope_head_dim)
        attention = LatentAttention(query, query_rope, latent, key_rope, mask, weights, stock.scaling)
        absorb = self.absorb_for_prefill or attention.is_cheaper_absorbed(stock.v_head_dim)
        return stock.o_proj(attention.absorbed() if absorb else attention.expanded()), None

    def extra_repr(self) -> str:
        return f"on {self.generate_device}"

    def _project(self, hidden: torch.Tensor, rotation: Any) -> tuple[torch.Tensor, ...]:
        """The query, its rotated part, the latent and the key's rotated part, as [batch, heads or 1, tokens, _]."""
        stock: Any = self.orig_module
        if stock.q_lora_rank is None:
            query = stock.q_proj(hidden)
        else:
            query = stock.q_b_proj(stock.q_a_layernorm(stock.q_a_proj(hidden)))
        query = query.unflatten(-1, (stock.num_heads, -1)).transpose(1, 2)
        query, query_rope = query.tensor_split([stock.qk_nope_head_dim], dim=-1)
        latent, key_rope = stock.kv_a_proj_with_mqa(hidden).tensor_split([stock.kv_lora_rank], dim=-1)
        query_rope, key_rope = _rotate(stock, query_rope, key_rope[:, None], rotation)
        return query, query_rope, stock.kv_a_layernorm(latent)[:, None], key_rope

    def _needs_stock_forward(self, kwargs: dict[str, Any]) -> bool:
        """Whether the call asks for something that the tiles never form, or for another kind of attention."""
        stock: Any = self.orig_module
        up = stock.kv_b_proj
        return (
            kwargs.get("output_attentions", stock.config.output_attentions)
            or not masks.is_plainly_causal(stock.config, kwargs)
            or (stock.training and stock.attention_dropout > 0)
            or type(up) is not nn.Linear  # a user's operator, or an adapter
            or (self.packed_kv_b is not None and up.weight is not self.packed_kv_b.weight)
            or any_hook(hooks_of(stock) + hooks_of(up))
        )

    @classmethod
    def _plan(cls, request: PlanRequest) -> OperatorPlan:
        if not isinstance(request.module, StockMLA):
            raise KTransformersError(
                f"{cls.__name__} cannot replace {request.key}, a {type(request.module).__name__}. "
                f"It replaces {', '.join(_STOCK_CLASSES.values())}."
            )
        packed = {}
        if request.device == CPU:
            keys, values, _ = split_by_head(request.key, request.module, request.checkpoint)
            packed["weight"] = [keys, values]
        children = {"kv_b_proj": OperatorPlan(request.device, "absorbed", packed)}
        return OperatorPlan(request.device, children=children, is_native=True)


def _rotate(stock: Any, query: torch.Tensor, key: torch.Tensor, rotation: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """With the model's own functions, so that the cache holds just what the stock module would put there."""
    modeling = sys.modules[type(stock).__module__]
    if isinstance(rotation, torch.Tensor):  # DeepSeek-V2's complex numbers
        return modeling.apply_rotary_emb(query, key, rotation.to(query.device))
    if stock.config.rope_interleave:
        return modeling.apply_rotary_pos_emb_interleave(query, key, *rotation)
    return modeling.apply_rotary_pos_emb(query, key, *rotation)
