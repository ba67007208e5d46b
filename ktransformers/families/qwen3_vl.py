"""The text model of Qwen3-VL, dense and MoE. It is Qwen3 with M-RoPE, whose three axes all count the tokens of text."""

from ktransformers.families.base import Values
from ktransformers.families.metadata import Metadata
from ktransformers.families.qwen import Qwen, dense_layers, routed_experts


class MultimodalRope(Qwen):
    @classmethod
    def rope_values(cls, metadata: Metadata, width: int) -> Values:
        rope = super().rope_values(metadata, width)
        if sections := metadata.listed("rope.dimension_sections", 3):  # of time, height and width
            rope |= {"mrope_section": sections[:3], "mrope_interleaved": True}
        return rope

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
