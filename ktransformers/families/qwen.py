"""Qwen2 and Qwen3, dense and MoE."""

from ktransformers.families.base import Family, StockModule, Values, mapped
from ktransformers.families.layers import Moe
from ktransformers.families.metadata import ATTENTION_BIASES, Metadata
from ktransformers.families.routing import expert_counts
from ktransformers.runtime.experts.backend import RouterConfig
from ktransformers.weights.tensor import LazyTensor


class Qwen(Family):
    """What every generation shares."""

    names = Family.names | {
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    }
    optional = ATTENTION_BIASES

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        config = RouterConfig(block.gate.top_k, normalizes=bool(getattr(block.gate, "norm_topk_prob", True)))
        shared = getattr(block, "shared_expert", None), getattr(block, "shared_expert_gate", None)
        return Moe(block.experts, block.gate, config, None, *shared)

    def read(self, block: str, name: str) -> LazyTensor:
        tensor = super().read(block, name)
        if name == "ffn_gate_inp_shexp.weight" and len(tensor.shape) == 1:
            return mapped(tensor, lambda row: row[None], (1, *tensor.shape))
        return tensor


class Qwen2(Qwen):
    model_type = "qwen2"
    architecture = "qwen2"

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        return super().config_values(metadata) | {"intermediate_size": metadata.count("feed_forward_length")}


class Qwen3(Qwen2):
    model_type = "qwen3"
    architecture = "qwen3"

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        return super().config_values(metadata) | {"attention_bias": metadata.has_attention_bias}


class Qwen2Moe(Qwen):
    model_type = "qwen2_moe"
    architecture = "qwen2moe"

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        return {
            **super().config_values(metadata),
            **routed_experts(metadata),
            **shared_expert(metadata),
            **dense_layers(metadata),
            "norm_topk_prob": metadata.flag("expert_weights_norm", False),
            "qkv_bias": metadata.has_attention_bias,
        }


class Qwen3Moe(Qwen):
    model_type = "qwen3_moe"
    architecture = "qwen3moe"

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        return {
            **super().config_values(metadata),
            **routed_experts(metadata),
            **dense_layers(metadata),
            "norm_topk_prob": metadata.flag("expert_weights_norm", True),
            "attention_bias": metadata.has_attention_bias,
        }


def multimodal_rope(metadata: Metadata) -> Values:
    """M-RoPE's part of the `rope_parameters`. Its sections are of time, height and width, which are all one in text."""
    sections = metadata.listed("rope.dimension_sections", 3)
    return {"mrope_section": sections[:3], "mrope_interleaved": True} if sections else {}


def routed_experts(metadata: Metadata) -> Values:
    values = expert_counts(metadata, "num_experts")
    early_width = metadata.count("feed_forward_length", 0) // values["num_experts_per_tok"]  # before it had a key
    return values | {"moe_intermediate_size": metadata.count("expert_feed_forward_length", early_width or None)}


def shared_expert(metadata: Metadata) -> Values:
    early_width = metadata.count("feed_forward_length", 0)
    return {"shared_expert_intermediate_size": metadata.count("expert_shared_feed_forward_length", early_width or None)}


def dense_layers(metadata: Metadata) -> Values:
    dense = [layer for layer in range(metadata.layers) if "ffn_up.weight" in metadata.blocks[layer]]
    return {"mlp_only_layers": dense, "intermediate_size": metadata.count("feed_forward_length", None if dense else 1)}
