"""Qwen3-Next, where most layers have a gated delta net in place of attention."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch

from ktransformers.families.base import StockModule, Values, mapped
from ktransformers.families.layers import Attention, GroupedAttention, LayerBuilder
from ktransformers.families.linear_attention import DeltaInputs, DeltaNet, split
from ktransformers.families.metadata import Metadata
from ktransformers.families.qwen import Qwen, dense_layers, routed_experts, shared_expert
from ktransformers.runtime.program import Decay, Slice
from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.views import Shuffled


@dataclass
class _Part:
    """Some of a linear layer's rows."""

    weight: torch.Tensor


def split_qkv(net: StockModule, qkv: Slice) -> tuple[Slice, Slice, Slice]:
    """Of a projection that gives every query, then every key, and then every value."""
    queries, keys, values = split(qkv, net.key_dim, net.key_dim, net.value_dim)
    return queries.heads(net.head_k_dim), keys.heads(net.head_k_dim), values


class GatedDeltaNet(Qwen):
    """What Qwen3-Next and Qwen3.5 share."""

    rotates_part_of_head = True
    norm_offset = 1
    attention_names = ("self_attn", "linear_attn")
    names = Qwen.names | {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    }
    mtp_names: ClassVar = {
        "layer": "mtp.layers.0",
        "enorm": "mtp.pre_fc_norm_embedding",
        "hnorm": "mtp.pre_fc_norm_hidden",
        "eh_proj": "mtp.fc",
        "norm": "mtp.norm",
        "embed_tokens": "mtp.embed_tokens",
    }

    @classmethod
    def attention(cls, layer: StockModule) -> Attention:
        if hasattr(layer, "self_attn"):
            module = layer.self_attn
            return GroupedAttention(module, has_output_gate=True, q_norm=module.q_norm, k_norm=module.k_norm)
        net = layer.linear_attn
        return DeltaNet(
            partial(cls.project, net),
            net.conv1d,
            net.activation,
            Decay(net.A_log, net.dt_bias),
            (net.num_v_heads, net.head_k_dim, net.head_v_dim),
            net.norm,
            net.out_proj,
        )

    @classmethod
    def project(cls, net: StockModule, build: LayerBuilder, x: Slice) -> DeltaInputs:
        """Qwen3-Next's two projections give all that belongs to one key head, and then the next one's."""
        value_heads = net.num_v_heads // net.num_k_heads
        weight = net.in_proj_qkvz.weight
        if hasattr(weight, "mixed_parts") and (parts := weight.mixed_parts()):  # a GGUF's attn_qkv and attn_gate
            first, second = map(_Part, parts)
            qkv, gate, ba = build.linears(x, qkv=first, z=second, ba=net.in_proj_ba)
            queries, keys, values = split_qkv(net, qkv)
        else:
            qkvz, ba = build.linears(x, qkvz=net.in_proj_qkvz, ba=net.in_proj_ba)
            widths = *[net.head_k_dim] * 2, *[value_heads * net.head_v_dim] * 2
            queries, keys, values, gate = split(qkvz.heads(sum(widths)), *widths)
        beta, dt = split(ba.heads(2 * value_heads), value_heads, value_heads)
        return DeltaInputs(queries, keys, values, dt, beta, gate)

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

    @classmethod
    def mend_config(cls, values: Values) -> Values:
        if (gate := values.get("output_gate_type")) not in (None, "silu", "swish"):  # which transformers overlooks
            raise ValueError(f"output_gate_type is {gate!r}, which the model in transformers cannot express.")
        return values

    def read(self, block: str, name: str) -> LazyTensor:
        tensor = super().read(block, name)
        if name == "ssm_a":
            return mapped(tensor, lambda decay: (-decay).log())
        if name == "ssm_conv1d.weight":
            return views.Reshaped(tensor, (tensor.rows, 1, tensor.columns))
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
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
