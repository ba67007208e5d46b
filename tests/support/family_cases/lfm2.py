"""The dense LFM2's cases, and the files of both LFM2 families as llama.cpp's converter writes them."""

import re

import gguf

from tests.support.gguf_writer import Contents

UNUSUAL = {
    "layer_types": ["conv", "full_attention", "conv"],
    "conv_L_cache": 4,
    "norm_eps": 0.1,  # which damps the convolutions: they multiply three projections, and so triple any rounding
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
}
# Its MLPs are 128 wide: two thirds of 140, times 1.2, and rounded up.
_ADJUSTED = {"intermediate_size": 140, "block_ffn_dim_multiplier": 1.2, "block_multiple_of": 32}
CASES = {"lfm2": UNUSUAL | _ADJUSTED | {"tie_word_embeddings": False}}

_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.embedding_norm": "token_embd_norm",
    "lm_head": "output",
    "operator_norm": "attn_norm",
    "self_attn.out_proj": "attn_output",
    r"self_attn.(\w)_layernorm": r"attn_\1_norm",
    r"self_attn.(\w)_proj": r"attn_\1",
    r"(\d).conv": r"\1.shortconv",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    r"feed_forward.experts.(\w+)_proj": r"ffn_\1_exps.weight",
    "model.layers": "blk",
}


def contents(model, tokenizer_keys):
    config, tensors = model.config, {}
    for name, tensor in model.state_dict().items():
        for pattern, replacement in _NAMES.items():
            name = re.sub(pattern, replacement, name)
        if "gate_up" in name:
            tensors[name.replace("gate_up", "gate")], tensors[name.replace("gate_up", "up")] = tensor.chunk(2, dim=1)
        elif name != "output.weight" or not config.tie_word_embeddings:
            tensors[name] = tensor[:, 0] if name.endswith("shortconv.conv.weight") else tensor
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types],
        "attention.layer_norm_rms_epsilon": config.norm_eps,
        "rope.freq_base": config.rope_parameters["rope_theta"],
        "shortconv.l_cache": config.conv_L_cache,
        "tokenizer.ggml.bos_token_id": config.bos_token_id,
        "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.ggml.padding_token_id": config.pad_token_id,
    }
    if config.model_type == "lfm2":
        keys["feed_forward_length"] = len(tensors["blk.0.ffn_up.weight"])
        return Contents("lfm2", keys | tokenizer_keys, tensors)
    keys |= {
        "feed_forward_length": config.intermediate_size,
        "leading_dense_block_count": config.num_dense_layers,
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
    }
    return Contents("lfm2moe", keys | tokenizer_keys, tensors)
