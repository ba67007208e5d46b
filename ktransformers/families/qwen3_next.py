"""Qwen3-Next, where most layers have a gated delta net in place of attention."""

import numpy as np

from ktransformers.families.base import StockModule, Values, mapped
from ktransformers.families.layers import GroupedAttention
from ktransformers.families.metadata import Metadata
from ktransformers.families.qwen import Qwen, dense_layers, routed_experts, shared_expert
from ktransformers.runtime.kv_cache.spec import CacheSpec, StateSpec
from ktransformers.runtime.program import Unsupported
from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.views import Shuffled


class GatedDeltaNet(Qwen):
    """What Qwen3-Next and Qwen3.5 share."""

    rotates_part_of_head = True
    norm_offset = 1
    names = Qwen.names | {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    }

    @classmethod
    def attention(cls, layer: StockModule) -> GroupedAttention:
        if not hasattr(layer, "self_attn"):
            raise Unsupported("there are no native steps for linear attention")
        module = layer.self_attn
        return GroupedAttention(module, has_output_gate=True, q_norm=module.q_norm, k_norm=module.k_norm)

    @classmethod
    def cache_spec(cls, layer: StockModule) -> CacheSpec:
        if hasattr(layer, "self_attn"):
            return super().cache_spec(layer)
        net, weight = layer.linear_attn, layer.linear_attn.conv1d.weight
        conv = StateSpec((net.conv_dim, net.conv_kernel_size), weight.dtype, weight.device)
        recurrent = StateSpec((net.num_v_heads, net.head_k_dim, net.head_v_dim), device=weight.device)
        return CacheSpec(states=(conv, recurrent))

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        key_heads, value_heads = metadata.count("ssm.group_count"), metadata.count("ssm.time_step_rank")
        if value_heads % key_heads:
            raise metadata.invalid("ssm.time_step_rank", f"a multiple of the {key_heads} key heads")
        if (inner := metadata.count("ssm.inner_size")) % value_heads:
            raise metadata.invalid("ssm.inner_size", f"a multiple of the {value_heads} value heads")
        if (recurrent := metadata.listed("attention.recurrent_layers", metadata.layers)) is None:
            period = metadata.count("full_attention_interval", 4)
            recurrent = [(layer + 1) % period for layer in range(metadata.layers)]
        return super().config_values(metadata) | {
            "layer_types": ["linear_attention" if recurrent[i] else "full_attention" for i in range(metadata.layers)],
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": value_heads,
            "linear_key_head_dim": metadata.count("ssm.state_size"),
            "linear_value_head_dim": inner // value_heads,
            "linear_conv_kernel_dim": metadata.count("ssm.conv_kernel"),
            "attention_bias": metadata.has_attention_bias,
        }

    def read(self, block: str, name: str) -> LazyTensor:
        tensor = super().read(block, name)
        if name == "ssm_a":
            return mapped(tensor, lambda decay: (-decay).log())
        if name == "ssm_conv1d.weight":
            return views.Reshaped(tensor, (tensor.rows, 1, tensor.columns))
        if name.endswith("_norm.weight") and name != "ssm_norm.weight":
            return mapped(tensor, lambda scale: scale - 1)  # the model's norms add 1
        return tensor


class Qwen3Next(GatedDeltaNet):
    model_type = "qwen3_next"
    architecture = "qwen3next"
    names = GatedDeltaNet.names | {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"}

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        return {
            **super().config_values(metadata),
            **routed_experts(metadata),
            **shared_expert(metadata),
            **dense_layers(metadata),
            "norm_topk_prob": metadata.flag("expert_weights_norm", True),
        }

    def read(self, block: str, name: str) -> LazyTensor:
        if name != "ssm_in.weight" or block + name in self.file.tensors:
            return super().read(block, name)
        # All but early files hold every query, then every key, value and gate. The model has them key head by key head.
        config = self.config
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = config.linear_num_value_heads * config.linear_value_head_dim
        qkv = self.stored(f"{block}attn_qkv.weight", (2 * keys + values, config.hidden_size))
        gate = self.stored(f"{block}attn_gate.weight", (values, config.hidden_size))
        kinds = np.split(np.arange(qkv.rows + gate.rows), [keys, 2 * keys, 2 * keys + values])
        by_head = np.hstack([rows.reshape(config.linear_num_key_heads, -1) for rows in kinds])
        return Shuffled([qkv, gate], by_head.ravel())
