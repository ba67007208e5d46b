"""Kimi-Linear's cases, and its files as llama.cpp's converter writes them."""

import re

import gguf

from tests.support.gguf_writer import Contents

CASES = {
    "kimi_linear": {
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "mlp_layer_types": ["dense", "dense", "sparse"],  # so that no state carries a routing near-tie to later tokens
        "linear_head_dim": 32,
        "linear_conv_kernel_dim": 3,
        "q_lora_rank": None,
        "kv_lora_rank": 64,
        "v_head_dim": 24,
        "num_experts": 12,
        "num_experts_per_token": 3,
        "num_expert_group": 3,
        "topk_group": 2,
        "num_shared_experts": 3,
        "routed_scaling_factor": 1.7,
        "rms_norm_eps": 2e-6,  # the stock norms of latents, queries and keys ignore it, and llama.cpp's do not
    }
}
# transformers saves a dense MLP under the name of a MoE block, which the converter does not know.
AS_RELEASED = {"kimi_linear": {"num_expert_group": 1, "topk_group": 1, "mlp_layer_types": ["sparse"] * 3}}
MAKERS_KEYS = {
    "kimi_linear": {
        "first_k_dense_replace": 0,
        "moe_router_activation_func": "sigmoid",
        "linear_attn_config": {"kda_layers": [1, 3], "full_attn_layers": [2]}
        | {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 3},
    }
}

_NAMES = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.o_norm": "ssm_norm",
    "self_attn.b_proj": "ssm_beta",
    "self_attn.conv1d": "ssm_conv1d",
    "self_attn.forget_gate.A_log": "ssm_a",
    "self_attn.forget_gate.dt_bias": "ssm_dt.bias",
    r"self_attn.(?:forget_gate.)?([fg]_[ab])_proj": r"ssm_\1",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    r"self_attn.(\w+)_layernorm": r"attn_\1_norm",
    r"self_attn.(\w+)_proj": r"attn_\1",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.gate.weight": "ffn_gate_inp.weight",
    r"mlp.experts.(\w+)_proj": r"ffn_\1_exps.weight",
    r"mlp.shared_experts.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp.(\w+)_proj": r"ffn_\1",
    "model.layers": "blk",
}


def contents(model, tokenizer_keys):
    tensors = {}
    for name, tensor in model.state_dict().items():
        for pattern, replacement in _NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors |= _laid_out(name, tensor, model.config)
    return Contents("kimi-linear", _keys(model.config) | tokenizer_keys, tensors)


def _keys(config):
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [int(kind == "full_attention") for kind in config.layer_types],
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.key_length_mla": config.qk_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "rope.dimension_count": config.qk_rope_head_dim,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "kda.head_dim": config.linear_head_dim,
        "leading_dense_block_count": config.mlp_layer_types.count("dense"),
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_group_used_count": config.topk_group,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_count": config.n_shared_experts,
        "expert_weights_scale": config.routed_scaling_factor,
        # The converter leaves these two out, whatever they are.
        "expert_group_count": config.n_group if config.n_group > 1 else None,
        "expert_weights_norm": None if config.norm_topk_prob else False,
        "tokenizer.ggml.bos_token_id": config.bos_token_id,
        "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.ggml.padding_token_id": config.pad_token_id,
    }
    return {key: value for key, value in keys.items() if value is not None}


def _laid_out(name, tensor, config):
    """The tensors that the file holds for one of the model's."""
    if "ssm_a" in name:
        return {name: -tensor.exp()}
    if "ssm_conv1d" in name:
        parts = zip("qkv", tensor[None].chunk(3, dim=1), strict=True)
        return {name.replace("conv1d", f"conv1d_{letter}"): part for letter, part in parts}
    if "attn_kv_b" in name:
        heads = tensor.unflatten(0, (config.num_attention_heads, -1))
        keys, values = heads.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
        return {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
    if "gate_up" in name:
        gate, up = tensor.chunk(2, dim=1)
        return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
    return {name: tensor}
