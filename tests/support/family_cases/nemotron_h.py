"""Nemotron-H."""

import re

import gguf

from tests.support.gguf_writer import Contents

KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}


def layers(pattern):
    return {"layers_block_type": [KINDS[letter] for letter in pattern], "num_hidden_layers": len(pattern)}


_SIZES = {
    "layer_norm_epsilon": 0.02,
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 48,
    "conv_kernel": 3,
    "chunk_size": 16,
    "time_step_min": 1e-30,  # which the stock model of transformers 5.17 would clamp a prompt's time steps to
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 160,
    "routed_scaling_factor": 1.7,
    "n_group": 1,
}
CASES = {
    "nemotron_h": _SIZES | layers("ME*E") | {"moe_latent_size": 32},
    "nemotron_h-groups": _SIZES
    | layers("*EMM")
    | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "norm_topk_prob": False},
}
AS_RELEASED = {case: {"vocab_size": 304} for case in CASES}  # the converter pads it to a multiple of 8

# The model's names that gguf-py's table has in another form.
_RENAMED = {
    r"^model\.": "backbone.",
    r"backbone(.*)mixer\.experts\.(\w+)": r"model\1mlp.experts.\2.weight",
    r"dt_bias": "dt.bias",
    r"correction_bias": "correction.bias",
}


def contents(model, tokenizer_keys):
    config = model.config
    is_moe = "moe" in config.layers_block_type
    architecture = gguf.MODEL_ARCH.NEMOTRON_H_MOE if is_moe else gguf.MODEL_ARCH.NEMOTRON_H
    table, tensors = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), {}
    for source, tensor in model.state_dict().items():
        for pattern, replacement in _RENAMED.items():
            source = re.sub(pattern, replacement, source)
        name = table.get_name(source, (".weight", ".bias"))
        tensors[name] = _laid_out(name, tensor, config)
    keys = _keys(config) | (_expert_keys(config) if is_moe else {}) | tokenizer_keys
    return Contents(gguf.MODEL_ARCH_NAMES[architecture], keys, tensors)


def _keys(config):
    kinds, widths = config.layers_block_type, {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
    return {
        "block_count": len(kinds),
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": [widths.get(kind, 0) for kind in kinds],
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [config.num_key_value_heads * (kind == "full_attention") for kind in kinds],
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_epsilon": config.layer_norm_epsilon,
        "ssm.conv_kernel": config.conv_kernel,
        "ssm.state_size": config.ssm_state_size,
        "ssm.group_count": config.n_groups,
        "ssm.inner_size": config.mamba_num_heads * config.mamba_head_dim,
        "ssm.time_step_rank": config.mamba_num_heads,
        "tokenizer.ggml.bos_token_id": config.bos_token_id,
        "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.ggml.padding_token_id": config.pad_token_id,
    }


def _expert_keys(config):
    return {
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.moe_shared_expert_intermediate_size,
        "expert_weights_norm": config.norm_topk_prob,
        "expert_weights_scale": config.routed_scaling_factor,
    } | ({"moe_latent_size": config.moe_latent_size} if config.moe_latent_size else {})


def _laid_out(name, tensor, config):
    match name.split(".", 2)[-1]:
        case "ssm_a":
            return -tensor.exp()[:, None]
        case "ssm_d":
            return tensor[:, None]
        case "ssm_norm.weight":
            return tensor.view(config.n_groups, -1)
        case "ssm_conv1d.weight":
            return tensor[:, 0]
        case "attn_q.weight" | "attn_k.weight":
            return tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    return tensor
