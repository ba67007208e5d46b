"""OLMoE."""

from ktransformers.families.base import Family, StockModule, Values
from ktransformers.families.layers import GroupedAttention
from ktransformers.families.metadata import Metadata
from ktransformers.families.routing import expert_counts


class Olmoe(Family):
    model_type = "olmoe"
    architecture = "olmoe"

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        return {
            **super().config_values(metadata),
            **expert_counts(metadata, "num_experts"),
            "intermediate_size": metadata.count("feed_forward_length"),
            "norm_topk_prob": metadata.flag("expert_weights_norm", False),
            "attention_bias": metadata.has_attention_bias,
            "clip_qkv": metadata.number("attention.clamp_kqv", 0.0) or None,
        }

    @classmethod
    def attention(cls, layer: StockModule) -> GroupedAttention:
        module = layer.self_attn
        return GroupedAttention(module, q_norm=module.q_norm, k_norm=module.k_norm, clip_qkv=module.config.clip_qkv)
