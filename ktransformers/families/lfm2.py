"""Liquid AI's LFM2 and LFM2.5, dense and MoE. Most layers have a gated short convolution in place of attention."""

from ktransformers import compat
from ktransformers.families.base import Family, StockModule, Values
from ktransformers.families.layers import Attention, GroupedAttention, LayerBuilder, Moe
from ktransformers.families.linear_attention import ShortConv
from ktransformers.families.metadata import Metadata
from ktransformers.families.routing import SIGMOID, expert_counts
from ktransformers.runtime.experts.backend import Gating, RouterConfig
from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor


class Lfm2Family(Family):
    """What the dense and the MoE models share."""

    attention_names = ("self_attn", "conv")
    input_norm = "operator_norm"
    final_norm = "embedding_norm"
    names = Family.names | {
        "embedding_norm": "token_embd_norm",
        "operator_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "self_attn.out_proj": "attn_output",
        "conv.in_proj": "shortconv.in_proj",
        "conv.conv": "shortconv.conv",
        "conv.out_proj": "shortconv.out_proj",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert_bias": "exp_probs_b.bias",
        "feed_forward.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "feed_forward.experts.down_proj": "ffn_down_exps.weight",
    }

    @classmethod
    def attention(cls, layer: StockModule) -> Attention:
        if not layer.is_attention_layer:
            return ShortConv(layer.conv.in_proj, layer.conv.conv, layer.conv.out_proj)
        module = layer.self_attn
        return GroupedAttention(module, q_norm=module.q_layernorm, k_norm=module.k_layernorm, o_proj=module.out_proj)

    @classmethod
    def compose_layer(cls, build: LayerBuilder, layer: StockModule) -> None:
        build.add(build.attention(cls.attention(layer), build.norm(layer.operator_norm)))
        block, x = layer.feed_forward, build.norm(layer.ffn_norm)
        if hasattr(block, "experts"):
            build.add(*build.moe(cls.moe(block), x))
        else:
            build.add(build.feed_forward(x, block.w1, block.w3, block.w2, Gating()))

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        values = super().config_values(metadata)
        values["norm_eps"] = values.pop("rms_norm_eps")
        return values | {
            "intermediate_size": metadata.count("feed_forward_length"),
            "conv_L_cache": metadata.count("shortconv.l_cache"),
            "conv_bias": metadata.has_tensor("shortconv.conv.bias"),
        }

    @classmethod
    def attention_values(cls, metadata: Metadata) -> Values:
        metadata.expect("attention.sliding_window", 0)
        heads, stored = metadata.count("attention.head_count"), metadata.counts(key := "attention.head_count_kv")
        kv_heads = max(stored) or heads
        metadata.expect(key, kv_heads, 0)
        if heads % kv_heads:
            raise metadata.invalid(key, f"0 or a divisor of the {heads} heads")
        width = metadata.count("attention.key_length", metadata.count("embedding_length") // heads)
        metadata.expect("attention.value_length", width)
        return {
            "layer_types": ["full_attention" if count else "conv" for count in stored],
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": width,
            "rope_parameters": cls.rope_values(metadata, width),
        }

    def read(self, block: str, name: str) -> LazyTensor:
        tensor = super().read(block, name)
        return views.Reshaped(tensor, (tensor.rows, 1, tensor.columns)) if name == "shortconv.conv.weight" else tensor


class Lfm2(Lfm2Family):
    model_type = "lfm2"
    architecture = "lfm2"

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        return super().config_values(metadata) | {"block_auto_adjust_ff_dim": False}  # the converter has done that


class Lfm2Moe(Lfm2Family):
    model_type = "lfm2_moe"
    architecture = "lfm2moe"
    rotary = compat.LFM2_MOE_ROTARY

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        gate = block.gate
        config = RouterConfig(gate.top_k, "sigmoid", bool(gate.norm_topk_prob), gate.routed_scaling_factor)
        return Moe(block.experts, gate, config, block.expert_bias if block.use_expert_bias else None)

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        return {
            **super().config_values(metadata),
            **expert_counts(metadata, "num_experts", SIGMOID),
            "num_dense_layers": metadata.count("leading_dense_block_count", 0),
            "moe_intermediate_size": metadata.count("expert_feed_forward_length"),
            "use_expert_bias": metadata.has_tensor("exp_probs_b.bias"),
            # The converter writes neither of these. The defaults are the released models'.
            "norm_topk_prob": metadata.flag("expert_weights_norm", True),
            "routed_scaling_factor": metadata.number("expert_weights_scale", 1.0),
        }
