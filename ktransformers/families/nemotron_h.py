"""NVIDIA's Nemotron-H, Nemotron Nano v2 and Nemotron 3. A layer is one of Mamba-2, attention, an MLP and a MoE block.

Attention has no RoPE, and the MLPs and experts have no gate.
"""

import math
from dataclasses import replace
from typing import ClassVar

import torch

from ktransformers.families.base import StockModule, Values, mapped
from ktransformers.families.deepseek import deepseek_v3_moe
from ktransformers.families.layers import Attention, GroupedAttention, LayerBuilder, Moe
from ktransformers.families.linear_attention import Mamba2
from ktransformers.families.llama import AdjacentPairs
from ktransformers.families.metadata import Metadata, context_length
from ktransformers.families.routing import SIGMOID, grouped_experts
from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor

_MAMBA, _ATTENTION, _MLP, _MOE = "linear_attention", "full_attention", "mlp", "moe"
_KV_HEADS, _WIDTH = "attention.head_count_kv", "feed_forward_length"
_MLP_BIASES = ("ffn_up.bias", "ffn_down.bias", "ffn_up_shexp.bias", "ffn_down_shexp.bias")


class NemotronH(AdjacentPairs):
    """The converter reorders the rows of queries and keys as it does for Llama, though nothing rotates them."""

    model_type = "nemotron_h"
    architecture = "nemotron_h_moe"
    other_architectures = ("nemotron_h",)
    aliases = ("NemotronH_Nano_Omni_Reasoning_V3",)
    input_norm = "norm"
    final_norm = "norm_f"
    optional = _MLP_BIASES
    names: ClassVar[dict[str, str]] = {
        "embeddings": "token_embd",
        "norm_f": "output_norm",
        "lm_head": "output",
        "norm": "attn_norm",
        "mixer.in_proj": "ssm_in",
        "mixer.conv1d": "ssm_conv1d",
        "mixer.dt_bias": "ssm_dt.bias",
        "mixer.A_log": "ssm_a",
        "mixer.D": "ssm_d",
        "mixer.norm": "ssm_norm",
        "mixer.out_proj": "ssm_out",
        "mixer.q_proj": "attn_q",
        "mixer.k_proj": "attn_k",
        "mixer.v_proj": "attn_v",
        "mixer.o_proj": "attn_output",
        "mixer.up_proj": "ffn_up",
        "mixer.down_proj": "ffn_down",
        "mixer.gate": "ffn_gate_inp",
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
        "mixer.experts.up_proj": "ffn_up_exps.weight",
        "mixer.experts.down_proj": "ffn_down_exps.weight",
        "mixer.shared_experts.up_proj": "ffn_up_shexp",
        "mixer.shared_experts.down_proj": "ffn_down_shexp",
    }

    @classmethod
    def attention_name(cls, layer: StockModule) -> str | None:
        return "mixer" if layer.block_type in (_MAMBA, _ATTENTION) else None

    @classmethod
    def attention(cls, layer: StockModule) -> Attention:
        return Mamba2(layer.mixer) if layer.block_type == _MAMBA else GroupedAttention(layer.mixer)

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        latent = None if block.config.moe_latent_size is None else (block.fc1_latent_proj, block.fc2_latent_proj)
        return replace(deepseek_v3_moe(block), latent_projections=latent)

    @classmethod
    def compose_layer(cls, build: LayerBuilder, layer: StockModule) -> None:
        x = build.norm(layer.norm)
        if cls.attention_name(layer):
            build.add(build.attention(cls.attention(layer), x))
        else:
            build.add(*cls.compose_mlp(build, layer.mixer, x))

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        kv_heads, widths = metadata.counts(_KV_HEADS), metadata.counts(_WIDTH)
        feed_forward = [_MOE if "ffn_gate_inp.weight" in metadata.blocks[i] else _MLP for i in range(metadata.layers)]
        kinds = [
            kind if width else _ATTENTION if heads else _MAMBA
            for kind, width, heads in zip(feed_forward, widths, kv_heads, strict=True)
        ]

        def shared_by(kind: str, key: str, counts: list[int]) -> int:
            """The stock config has one number for all layers of a kind."""
            found = {count for each, count in zip(kinds, counts, strict=True) if each == kind}
            if len(found) > 1:
                raise metadata.inexpressible(key)
            return max(found, default=1)

        hidden, heads = metadata.count("embedding_length"), metadata.count("attention.head_count")
        if heads % (key_heads := shared_by(_ATTENTION, _KV_HEADS, kv_heads)):
            raise metadata.invalid(_KV_HEADS, f"0 or a divisor of the {heads} heads")
        metadata.expect("attention.value_length", head_dim := metadata.count("attention.key_length", hidden // heads))
        epsilon = metadata.number("attention.layer_norm_rms_epsilon", 0.0)
        return {
            "vocab_size": metadata.vocabulary,
            "hidden_size": hidden,
            "layers_block_type": kinds,
            "max_position_embeddings": context_length(metadata),
            "layer_norm_epsilon": epsilon or metadata.number("attention.layer_norm_epsilon"),
            "bos_token_id": metadata.token_id("bos"),
            "eos_token_id": metadata.token_id("eos"),
            "pad_token_id": metadata.token_id("padding"),
            "num_attention_heads": heads,
            "num_key_value_heads": key_heads,
            "head_dim": head_dim,
            "intermediate_size": shared_by(_MLP, _WIDTH, widths),
            "mlp_bias": any(map(metadata.has_tensor, _MLP_BIASES)),
            **_mamba_values(metadata),
            **(_moe_values(metadata) if _MOE in kinds else {}),
        }

    @classmethod
    def mend_config(cls, values: Values) -> Values:
        if values.get("block_configs"):
            raise ValueError("block_configs gives each layer its own experts, which transformers cannot express.")
        if kinds := values.get("layers_block_type"):  # transformers saves no count of layers, and always one of experts
            values = values | {"num_hidden_layers": len(kinds)}
            if _MOE not in kinds:
                values.pop("n_routed_experts", None)
        # The first Nemotron-H models have their own name for the width of a head.
        head_dim = {"head_dim": values["attention_head_dim"]} if "attention_head_dim" in values else {}
        return head_dim | values

    @classmethod
    def mend_modules(cls, decoder: StockModule) -> None:
        """`time_step_min` is for initializing weights, but transformers 5.17 clamps a prompt's time steps to it."""
        for module in decoder.modules():
            if vars(module).get("time_step_limit") == (decoder.config.time_step_min, math.inf):
                module.time_step_limit = 0.0, math.inf

    def read(self, block: str, name: str) -> LazyTensor:
        if name == "output.weight" and name not in self.file.tensors:
            return self.stored("token_embd.weight")  # the stock model cannot tie them
        groups, shape = self.config.n_groups, self.shapes[block + name]
        if name == "ssm_a":
            return mapped(self.stored(block + name, (*shape, 1)), lambda decay: (-decay).log(), shape)
        if name == "ssm_d":
            return mapped(self.stored(block + name, (*shape, 1)), torch.flatten, shape)
        # llama.cpp's quantizer drops the axis of the groups if there is only one.
        if name == "ssm_norm.weight" and (groups > 1 or self.stored(block + name).shape != shape):
            return mapped(self.stored(block + name, (groups, shape[0] // groups)), torch.flatten, shape)
        if name == "ssm_conv1d.weight":
            return views.Reshaped(self.stored(block + name, (shape[0], shape[-1])), shape)
        return super().read(block, name)


def _mamba_values(metadata: Metadata) -> Values:
    heads, groups = metadata.count("ssm.time_step_rank"), metadata.count("ssm.group_count")
    if heads % groups:
        raise metadata.invalid("ssm.time_step_rank", f"a multiple of the {groups} groups")
    if (inner := metadata.count("ssm.inner_size")) % heads:
        raise metadata.invalid("ssm.inner_size", f"a multiple of the {heads} heads")
    return {
        "mamba_num_heads": heads,
        "mamba_head_dim": inner // heads,
        "n_groups": groups,
        "ssm_state_size": metadata.count("ssm.state_size"),
        "conv_kernel": metadata.count("ssm.conv_kernel"),
        "use_conv_bias": metadata.has_tensor("ssm_conv1d.bias"),
        "use_bias": metadata.has_tensor("ssm_in.bias"),
    }


def _moe_values(metadata: Metadata) -> Values:
    return grouped_experts(metadata, SIGMOID, normalizes=False) | {
        "moe_shared_expert_intermediate_size": metadata.count("expert_shared_feed_forward_length"),
        "moe_latent_size": metadata.count("moe_latent_size", 0) or None,
    }
