"""The text model of Qwen3-VL, dense and MoE. It is Qwen3 with M-RoPE, whose three axes all count the tokens of text."""

from ktransformers.families.base import Values
from ktransformers.families.metadata import Metadata
from ktransformers.families.qwen import Qwen, dense_layers, multimodal_rope, routed_experts


class MultimodalRope(Qwen):
    @classmethod
    def rope_values(cls, metadata: Metadata, width: int) -> Values:
        return super().rope_values(metadata, width) | multimodal_rope(metadata)

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        return super().config_values(metadata) | {"attention_bias": metadata.has_attention_bias}


class Qwen3Vl(MultimodalRope):
    model_type = "qwen3_vl_text"
    architecture = "qwen3vl"

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        return super().config_values(metadata) | {"intermediate_size": metadata.count("feed_forward_length")}


class Qwen3VlMoe(MultimodalRope):
    """llama.cpp writes the thinker of Qwen3-Omni as this too."""

    model_type = "qwen3_vl_moe_text"
    architecture = "qwen3vlmoe"

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        metadata.expect("expert_weights_norm", True)
        return super().config_values(metadata) | routed_experts(metadata) | dense_layers(metadata)
