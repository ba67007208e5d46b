"""Gemma-4: the MoE and the dense model. tests/families/test_gemma4.py has the small ones, which are not native."""

import re

import gguf
import torch

from tests.support.gguf_writer import Contents

_FULL, _SLIDING = "full_attention", "sliding_attention"
_DENSE = {
    "rms_norm_eps": 0.02,
    "layer_types": [_SLIDING, _SLIDING, _FULL],
    "sliding_window": 5,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": False,
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.375, "rope_theta": 300.0},
        _SLIDING: {"rope_type": "default", "rope_theta": 20.0},
    },
}
CASES = {
    "gemma4_text": _DENSE | {"enable_moe_block": True, "top_k_experts": 3},
    "gemma4_text-dense": _DENSE | {"num_experts": None, "top_k_experts": None, "tie_word_embeddings": False},
}
LLAMA_CPP_TOLERANCES = dict.fromkeys(CASES, 5e-3)  # its GELU is a table of fp16 values

# The model's names that gguf-py's table lacks.
_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "layer_scalar": "layer_output_scale.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "pre_feedforward_layernorm.weight": "ffn_norm.weight",
}


def contents(model, tokenizer_keys):
    config, layers = model.config, model.model.layers
    own = [config.per_layer_config[index] for index in range(len(layers))]
    slides = [kind == _SLIDING for kind in config.layer_types]
    keys = {
        "block_count": len(layers),
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "feed_forward_length": [layer.mlp.intermediate_size for layer in layers],
        "final_logit_softcapping": config.final_logit_softcapping,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [each.num_key_value_heads for each in own],
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": slides,
        "rope.freq_base": config.rope_parameters[_FULL]["rope_theta"],
        "rope.freq_base_swa": config.rope_parameters[_SLIDING]["rope_theta"],
        "tokenizer.ggml.bos_token_id": config.bos_token_id,
        "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.ggml.padding_token_id": config.pad_token_id,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: own[-1].head_dim, f"{key}_swa": own[slides.index(True)].head_dim}
    if config.enable_moe_block:
        keys |= {"expert_count": config.num_experts, "expert_used_count": config.top_k_experts}
        keys["expert_feed_forward_length"] = config.moe_intermediate_size

    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, len(layers))
    tensors = {"rope_freqs.weight": torch.where(model.model.rotary_emb.full_attention_inv_freq > 0, 1, 1e30)}
    for name, tensor in model.state_dict().items():
        if (parts := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)) and parts[2] in _NAMES:
            tensors[f"blk.{parts[1]}.{_NAMES[parts[2]]}"] = tensor
        elif name != "lm_head.weight" or not config.tie_word_embeddings:
            tensors[table.get_name(name, (".weight", ".bias"))] = tensor
    return Contents("gemma4", keys | tokenizer_keys, tensors)
