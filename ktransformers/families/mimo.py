"""Xiaomi's MiMo-V2. Its sliding layers have sinks, twice the KV heads of its full layers, and their own RoPE base."""

from ktransformers.errors import warn
from ktransformers.families.base import Family, StockModule, Values
from ktransformers.families.deepseek import deepseek_v3_moe
from ktransformers.families.layers import GroupedAttention, Moe
from ktransformers.families.metadata import Metadata
from ktransformers.families.routing import SIGMOID, grouped_experts

_FULL, _SLIDING = "full_attention", "sliding_attention"
_FLASH = {"hidden_size": 4096, "num_attention_heads": 64, "n_routed_experts": 256}


class MiMoV2(Family):
    model_type = "mimo_v2_flash"
    architecture = "mimo2"
    rotates_part_of_head = True
    names = Family.names | {"self_attn.sinks": "attn_sinks.weight"}

    @classmethod
    def attention(cls, layer: StockModule) -> GroupedAttention:
        module = layer.self_attn
        return GroupedAttention(
            module,
            value_scale=module.v_scale,
            layer_type=module.layer_type,
            window=cls.window(module),
            sinks=module.sinks,
        )

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        return deepseek_v3_moe(block)

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        values = super().config_values(metadata) | grouped_experts(metadata, SIGMOID, normalizes=True)
        scale = metadata.number(key := "attention.value_scale", 1.0)
        if key not in metadata and _FLASH.items() <= values.items():  # the first converter dropped it
            scale = 0.707
            warn(f"{metadata.file} has no mimo2.{key}. Its sizes are MiMo-V2-Flash's, so it is taken as {scale}.")
        has_router = ("ffn_gate_inp.weight" in metadata.blocks[layer] for layer in range(metadata.layers))
        return values | {
            "attention_value_scale": scale,
            "intermediate_size": metadata.count("feed_forward_length"),
            "mlp_layer_types": ["sparse" if each else "dense" for each in has_router],
        }

    @classmethod
    def attention_values(cls, metadata: Metadata) -> Values:
        layers, heads = metadata.layers, metadata.count("attention.head_count")
        if (pattern := metadata.listed(key := "attention.sliding_window_pattern", layers)) is None:
            raise metadata.invalid(key, "a list with a number for each layer")
        slides = pattern[:layers]  # the lists go on through the MTP blocks
        stored = metadata.listed(key := "attention.head_count_kv", layers) or [metadata.count(key)] * layers
        kv_heads = stored[0] // 2 if slides[0] else stored[0]
        if stored[:layers] != [2 * kv_heads if each else kv_heads for each in slides]:
            raise metadata.inexpressible(key)
        if not all(count and heads % count == 0 for count in stored[:layers]):
            raise metadata.invalid(key, f"divisors of the {heads} heads")
        if (key := "rope.dimension_count_swa") in metadata:
            raise metadata.invalid(key, "absent, since all layers rotate the same part of a head")
        if (theta := metadata.number(key := "rope.freq_base_swa", 10000.0)) <= 1:
            raise metadata.invalid(key, "more than 1")
        width = metadata.count("attention.key_length")
        full = cls.rope_values(metadata, width)  # as in llama.cpp, only the full layers are scaled
        sliding = {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": full["partial_rotary_factor"]}
        return {
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": width,
            "v_head_dim": metadata.count("attention.value_length"),
            "attention_bias": metadata.has_attention_bias,
            "sliding_window": metadata.count("attention.sliding_window"),
            "layer_types": [_SLIDING if each else _FULL for each in slides],
            "rope_parameters": {_FULL: full, _SLIDING: sliding},
        }

    @classmethod
    def mend_config(cls, values: Values) -> Values:
        """transformers overlooks the maker's names for these, and would take MiMo-V2-Flash's values."""
        if values.get("rope_scaling"):
            raise ValueError("rope_scaling does not say which layers it scales. Use rope_parameters for each type.")
        mended: Values = {}
        if "layernorm_epsilon" in values:
            mended["rms_norm_eps"] = values["layernorm_epsilon"]
        if "hybrid_layer_pattern" in values:
            mended["layer_types"] = [_SLIDING if each else _FULL for each in values["hybrid_layer_pattern"]]
        if "moe_layer_freq" in values:
            mended["mlp_layer_types"] = ["sparse" if each else "dense" for each in values["moe_layer_freq"]]
        if values.keys() >= {"rope_theta", "swa_rope_theta", "partial_rotary_factor"}:
            rope = {"rope_type": "default", "partial_rotary_factor": values["partial_rotary_factor"]}
            thetas = {_FULL: values["rope_theta"], _SLIDING: values["swa_rope_theta"]}
            mended["rope_parameters"] = {kind: rope | {"rope_theta": theta} for kind, theta in thetas.items()}
        # Even a null rope_scaling would replace the rope_parameters.
        return mended | {name: value for name, value in values.items() if name != "rope_scaling"}
