"""Kimi-Linear: most layers have Kimi Delta Attention (KDA), and the others MLA without RoPE."""

import math
from functools import partial

from ktransformers.families.base import StockModule, Values, mapped, refuse_other_values
from ktransformers.families.deepseek import MLAFamily, deepseek_v3_moe
from ktransformers.families.layers import Attention, LatentAttention, LayerBuilder, Moe
from ktransformers.families.linear_attention import DeltaInputs, DeltaNet
from ktransformers.families.metadata import Metadata
from ktransformers.families.routing import SIGMOID, grouped_experts, mlp_layer_types
from ktransformers.runtime.program import Decay, Slice
from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor

# Keys of the maker's config.json that transformers overlooks, with the values that it has built in. Kimi-K3's text
# model has the same `model_type`, and other values.
_BUILT_IN = {
    "attn_res_block_size": None,
    "gate_lower_bound": None,
    "mla_use_nope": True,
    "mla_use_output_gate": False,
    "moe_layer_freq": 1,
    "moe_router_activation_func": "sigmoid",
    "routed_expert_hidden_size": None,
    "use_full_rank_gate": False,
}


class KDAFamily(MLAFamily):
    """How GGUF describes a model with KDA in some layers and MLA in the others."""

    names = MLAFamily.names | {
        "self_attn.conv1d": "ssm_conv1d",
        "self_attn.forget_gate.A_log": "ssm_a",
        "self_attn.forget_gate.dt_bias": "ssm_dt.bias",
        "self_attn.forget_gate.f_a_proj": "ssm_f_a",
        "self_attn.forget_gate.f_b_proj": "ssm_f_b",
        "self_attn.b_proj": "ssm_beta",
        "self_attn.g_a_proj": "ssm_g_a",
        "self_attn.g_b_proj": "ssm_g_b",
        "self_attn.o_norm": "ssm_norm",
    }

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        kv_heads = metadata.counts("attention.head_count_kv")
        return super().config_values(metadata) | {
            "layer_types": ["full_attention" if count else "linear_attention" for count in kv_heads],
            "mlp_layer_types": mlp_layer_types(metadata),
            "intermediate_size": metadata.count("feed_forward_length"),
            "n_shared_experts": metadata.count("expert_shared_count"),
            "linear_num_heads": _kda_heads(metadata),
            "linear_head_dim": metadata.count("kda.head_dim"),
            "linear_conv_kernel_dim": metadata.count("ssm.conv_kernel"),
        }

    def read(self, block: str, name: str) -> LazyTensor:
        # The converter gives these axes of length 1, and the quantizer drops the leading ones.
        if name == "ssm_a":
            decays, shape = self.stored(block + name), self.shapes[block + name]
            fits = decays.rows * decays.columns == math.prod(shape)
            return mapped(decays, lambda decay: (-decay).log(), shape if fits else None)
        if name == "ssm_conv1d.weight":
            parts = (self.stored(f"{block}ssm_conv1d_{each}.weight") for each in "qkv")
            channels, _, kernel_size = self.shapes[block + name]
            convs = (views.Reshaped(part, (part.rows, 1, part.columns)) for part in parts)
            return views.Joined([self.checked(conv, (channels // 3, 1, kernel_size)) for conv in convs], dim=0)
        return super().read(block, name)


class KimiLinear(KDAFamily):
    model_type = "kimi_linear"
    architecture = "kimi-linear"

    @classmethod
    def attention(cls, layer: StockModule) -> Attention:
        is_latent = layer.block_type == "full_attention"
        return LatentAttention(layer.self_attn, pairing=None) if is_latent else kda(layer.self_attn)

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        return deepseek_v3_moe(block)

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        metadata.expect("kda.gate_lower_bound", 0)
        # The converter writes how many groups of experts are chosen, but not how many there are.
        if (key := "expert_group_count") not in metadata and metadata.count("expert_group_used_count", 1) > 1:
            raise metadata.invalid(key, "given where several groups are chosen. Put the model's config.json beside it")
        experts = grouped_experts(metadata, SIGMOID, normalizes=True)
        experts["num_local_experts"] = experts.pop("n_routed_experts")
        return super().config_values(metadata) | experts

    @classmethod
    def mend_config(cls, values: Values) -> Values:
        refuse_other_values(values | values.get("linear_attn_config", {}), _BUILT_IN)
        return {key: value for key, value in values.items() if key != "rope_scaling"}  # unused, and warned of


def kda(module: StockModule, lower_bound: float | None = None) -> DeltaNet:
    return DeltaNet(
        partial(_project, module),
        module.conv1d,
        module.activation,
        Decay(module.forget_gate.A_log, module.forget_gate.dt_bias, lower_bound),
        (module.num_heads, module.head_dim, module.head_dim),
        module.o_norm,
        module.o_proj,
    )


def _project(module: StockModule, build: LayerBuilder, x: Slice) -> DeltaInputs:
    """The forget gate and the output gate are of low rank, so each takes a second product."""
    queries, keys, values, beta, narrow_dt, narrow_gate = build.linears(
        x,
        queries=module.q_proj,
        keys=module.k_proj,
        values=module.v_proj,
        beta=module.b_proj,
        narrow_dt=module.forget_gate.f_a_proj,
        narrow_gate=module.g_a_proj,
    )
    [dt], [gate] = (
        build.linears(narrow_dt, dt=module.forget_gate.f_b_proj),
        build.linears(narrow_gate, gate=module.g_b_proj),
    )
    return DeltaInputs(queries.heads(module.head_dim), keys.heads(module.head_dim), values, dt, beta, gate)


def _kda_heads(metadata: Metadata) -> int:
    """No key counts them. llama.cpp takes them to be as many as MLA's, as they are in the released model."""
    betas = (tensor for name, tensor in metadata.file.tensors.items() if name.endswith(".ssm_beta.weight"))
    return next((beta.rows for beta in betas), metadata.count("attention.head_count"))
