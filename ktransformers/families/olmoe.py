"""OLMoE."""

from ktransformers.families.base import Family, Values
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
