"""Step-3.5 and the text model of Step-3.7. Its sliding layers have more heads, and each head's result has a gate."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from ktransformers.families.base import Family, StockModule, Values, mapped, refuse_other_values
from ktransformers.families.layers import GroupedAttention, LayerBuilder, Moe
from ktransformers.families.metadata import FULL, SLIDING, Metadata, rope_parameters, rope_theta, rotary_factor
from ktransformers.families.routing import SIGMOID, expert_counts
from ktransformers.runtime.experts.backend import Gating, RouterConfig, mlp_gating
from ktransformers.runtime.program import Slice
from ktransformers.weights.tensor import FileTensor, LazyTensor

# Keys of the maker's config that transformers ignores, with the values that it has built in.
_BUILT_IN = {"moe_router_activation": "sigmoid", "norm_expert_weight": True, "zero_centered": True, "sink": False}


class Step3(Family):
    model_type = "step3p5"
    architecture = "step35"
    aliases = ("step3p7",)
    norm_offset = 1
    names = Family.names | {"self_attn.g_proj": "attn_gate"}
    optional = ("exp_probs_b.bias",)

    @classmethod
    def attention(cls, layer: StockModule) -> GroupedAttention:
        module = layer.self_attn
        return GroupedAttention(
            module,
            gate_proj=module.g_proj,
            q_norm=module.q_norm,
            k_norm=module.k_norm,
            layer_type=layer.attention_type,
            window=cls.window(module),
        )

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        config = RouterConfig(block.gate.top_k, "sigmoid", scale=block.routed_scaling_factor)
        bias, shared = block.gate.e_score_correction_bias, block.shared_experts
        return Moe(block.experts, block.gate, config, bias, shared, shared_gating=_clamped_gating(shared))

    @classmethod
    def compose_mlp(cls, build: LayerBuilder, block: StockModule, x: Slice) -> list[Slice]:
        if hasattr(block, "experts"):
            return build.moe(cls.moe(block), x)
        return [build.mlp(block, x, gating=_clamped_gating(block))]

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        metadata.expect("expert_weights_norm", True)
        values = super().config_values(metadata) | expert_counts(metadata, "n_routed_experts", SIGMOID)
        if values["pad_token_id"] is None:  # which the config does not take
            del values["pad_token_id"]
        if values["rope_parameters"][FULL]["rope_type"] == "longrope":  # whose check reads the heads, to no effect
            values["allow_global_per_layer_attribute_access"] = True
        has_router = ("ffn_gate_inp.weight" in metadata.blocks[layer] for layer in range(metadata.layers))
        return values | {
            "mlp_layer_types": ["sparse" if each else "dense" for each in has_router],
            "intermediate_size": metadata.count("feed_forward_length"),
            "moe_intermediate_size": metadata.count("expert_feed_forward_length"),
            "share_expert_dim": metadata.count("expert_shared_feed_forward_length"),
            "moe_router_scaling_factor": metadata.number("expert_weights_scale", 1.0),
            "swiglu_limits": _limits(metadata, "swiglu_clamp_exp", "swiglu_limits"),
            "swiglu_limits_shared": _limits(metadata, "swiglu_clamp_shexp", "swiglu_limits_shared"),
        }

    @classmethod
    def attention_values(cls, metadata: Metadata) -> Values:
        heads = metadata.by_layer_type(key := "attention.head_count", metadata.counts(key))
        if not all(heads.values()):
            raise metadata.invalid(key, "positive numbers")
        kv_heads = metadata.count(key := "attention.head_count_kv")
        if any(count % kv_heads for count in heads.values()):
            raise metadata.invalid(key, "a divisor of each layer's heads")
        width = metadata.count("attention.key_length")
        metadata.expect("attention.value_length", width)
        return {
            "num_attention_heads": heads.get(FULL) or heads[SLIDING],
            "num_sliding_attention_heads": heads.get(SLIDING),
            "num_key_value_heads": kv_heads,
            "head_dim": width,
            "attention_bias": metadata.has_attention_bias,
            "layer_types": metadata.layer_types,
            "sliding_window": metadata.count("attention.sliding_window"),
            "rope_parameters": cls.rope_values(metadata, width),
        }

    @classmethod
    def rope_values(cls, metadata: Metadata, width: int) -> Values:
        """As in llama.cpp, the full layers rotate half as much as the file says, and only they are scaled."""
        metadata.expect("rope.scaling.apply_mask", 1)
        whole = metadata.count("rope.dimension_count", width, most=width)
        rotated = {FULL: whole // 2, SLIDING: metadata.count("rope.dimension_count_swa", whole, most=width)}
        if (key := "rope.dimension_count_per_layer") in metadata:  # the first converter's, as is the list of bases
            rotated |= metadata.by_layer_type(key, metadata.counts(key))
        if not all(count % 2 == 0 and 0 < count <= width for count in rotated.values()):
            raise metadata.invalid(key if key in metadata else "rope.dimension_count", "an even part of each head")
        thetas = {FULL: rope_theta(metadata), SLIDING: rope_theta(metadata, "rope.freq_base_swa")}
        if (key := "rope.freq_base_per_layer") in metadata:
            listed = metadata.by_layer_type(key, metadata.numbers(key, 0.0))
            if min(listed.values()) <= 1 or listed.get(FULL, thetas[FULL]) != thetas[FULL]:
                raise metadata.invalid(key, "more than 1, and rope.freq_base in the full layers")
            thetas |= listed
        ropes = {
            FULL: rope_parameters(metadata, rotated[FULL], padded_to=max(rotated.values())),
            SLIDING: {"rope_type": "default", "rope_theta": thetas[SLIDING]},
        }
        return {kind: ropes[kind] | {"partial_rotary_factor": rotary_factor(rotated[kind], width)} for kind in ropes}

    @classmethod
    def mend_config(cls, values: Values) -> Values:
        refuse_other_values(values, _BUILT_IN)
        if not all(values.get("use_rope_layers") or ()):
            raise ValueError("use_rope_layers leaves some layers without RoPE, which transformers cannot express.")
        if values.get("rope_scaling") and values.get("yarn_only_types", [FULL]) != [FULL]:
            raise ValueError(f"yarn_only_types must be {[FULL]}, which are the layers that transformers scales.")
        return values

    @classmethod
    def read_safetensors(
        cls, stored: Mapping[str, FileTensor], quantization: Mapping[str, Any] | None, config: PreTrainedConfig
    ) -> Mapping[str, LazyTensor]:
        """compressed-tensors saves a linear layer for each expert, under a name that transformers does not rename."""
        tensors = super().read_safetensors(stored, quantization, config)
        return {name.replace(".moe.experts.", ".mlp.experts."): tensor for name, tensor in tensors.items()}

    def read(self, block: str, name: str) -> LazyTensor:
        tensor = super().read(block, name)
        return mapped(tensor, lambda weight: weight - 1) if name.endswith("norm.weight") else tensor


def _clamped_gating(mlp: StockModule) -> Gating | None:
    gating, limit = mlp_gating(mlp.act_fn, has_gate=True), math.inf if mlp.limit is None else mlp.limit
    return gating and replace(gating, activated_limit=limit, up_limit=limit)


def _limits(metadata: Metadata, key: str, first_converters_key: str) -> list[float]:
    """Of each layer's SwiGLU, where 0 is none."""
    return metadata.numbers(key if key in metadata else first_converters_key, 0.0)
