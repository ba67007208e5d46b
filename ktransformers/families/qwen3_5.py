"""The text model of Qwen3.5, dense and MoE."""

import numpy as np

from ktransformers.families.base import StockModule, Values, swapped_axes, take_rows
from ktransformers.families.layers import LayerBuilder
from ktransformers.families.linear_attention import DeltaInputs
from ktransformers.families.metadata import Metadata
from ktransformers.families.qwen import multimodal_rope, routed_experts, shared_expert
from ktransformers.families.qwen3_next import GatedDeltaNet, split_qkv
from ktransformers.runtime.program import Slice
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.views import RowIndex, TakenColumns

_ROW_A_HEAD = ("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight")
_ENDS_WITH_VALUES = ("attn_qkv.weight", "attn_gate.weight", "ssm_conv1d.weight")


class TiledValueHeads(GatedDeltaNet):
    """In files, value head i goes with key head i % key heads. In the model, those of one key head are adjacent."""

    names = GatedDeltaNet.names | {
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
    }
    fused = GatedDeltaNet.fused | {
        "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
        "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
    }

    @classmethod
    def project(cls, net: StockModule, build: LayerBuilder, x: Slice) -> DeltaInputs:
        qkv, gate, beta, dt = build.linears(x, qkv=net.in_proj_qkv, z=net.in_proj_z, b=net.in_proj_b, a=net.in_proj_a)
        return DeltaInputs(*split_qkv(net, qkv), dt, beta, gate)

    @classmethod
    def rope_values(cls, metadata: Metadata, width: int) -> Values:
        return super().rope_values(metadata, width) | multimodal_rope(metadata)

    def read(self, block: str, name: str) -> LazyTensor:
        tensor = super().read(block, name)
        if name not in (*_ROW_A_HEAD, *_ENDS_WITH_VALUES, "ssm_out.weight"):
            return tensor
        tensor = self.checked(tensor, self.shapes[block + name])
        order = self._grouped(1 if name in _ROW_A_HEAD else self.config.linear_value_head_dim)
        if name == "ssm_out.weight":
            return TakenColumns(tensor, order)
        start = tensor.shape[0] - len(order)
        return take_rows(tensor, np.concatenate([np.arange(start), start + order]))

    def _grouped(self, head_width: int) -> RowIndex:
        key_heads = self.config.linear_num_key_heads
        return swapped_axes(1, self.config.linear_num_value_heads // key_heads, key_heads, head_width)


class Qwen35(TiledValueHeads):
    model_type = "qwen3_5_text"
    architecture = "qwen35"
    aliases = ("qwen3_5",)

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        return super().config_values(metadata) | {"intermediate_size": metadata.count("feed_forward_length")}


class Qwen35Moe(TiledValueHeads):
    model_type = "qwen3_5_moe_text"
    architecture = "qwen35moe"
    aliases = ("qwen3_5_moe",)

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        metadata.expect("expert_weights_norm", True)
        return super().config_values(metadata) | routed_experts(metadata) | shared_expert(metadata)
