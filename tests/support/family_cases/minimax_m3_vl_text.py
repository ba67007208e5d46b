"""MiniMax-M3's text model. Its first layer has a dense MLP and full attention."""

import json
import re

from safetensors.torch import save_file

from tests.support.gguf_writer import Contents

_CASE = {
    "rms_norm_eps": 0.02,
    "head_dim": 32,
    "rotary_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5},
    "sparse_attention_config": {"sparse_attention_freq": [0, 1, 1]},
    "index_n_heads": 2,
    "index_head_dim": 48,
    "index_block_size": 4,
    "index_topk_blocks": 3,
    "index_local_blocks": 1,
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "intermediate_size": 32,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.7,
}
CASES = {"minimax_m3_vl_text": _CASE}
LLAMA_CPP_OPTIONS = {"minimax_m3_vl_text": {"flash_attn": True}}  # without it, llama.cpp attends to all tokens
LLAMA_CPP_TOLERANCES = {"minimax_m3_vl_text": 3e-3}  # its flash attention computes in fp16

# The model's names to MiniMax's.
_MAKERS_NAMES = {
    r"^": "language_model.",
    r"indexer\.": "index_",
    r"mlp\.gate\.e_score": "block_sparse_moe.e_score",
    r"mlp\.(gate\.|experts|shared)": r"block_sparse_moe.\1",
}
# To GGUF's, once the gate and up projections are apart.
_GGUF_NAMES = {
    r"^model\.layers": "blk",
    r"^model\.embed_tokens": "token_embd",
    r"^model\.norm": "output_norm",
    r"^lm_head": "output",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn\.indexer": "indexer",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(\w)(_proj)?": r"attn_\1",
    r"mlp\.gate\.e_score_correction_bias": "exp_probs_b.bias",
    r"mlp\.gate\.": "ffn_gate_inp.",
    r"mlp\.experts\.(\w+)_proj": r"ffn_\1_exps.weight",
    r"mlp\.shared_experts\.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp\.(\w+)_proj": r"ffn_\1",
}
_EXPERT_MATRICES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def _apart(model, names):
    """They are views of the model's."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        if "gate_up" in name:
            tensors[name.replace("gate_up", "gate")], tensors[name.replace("gate_up", "up")] = tensor.chunk(2, dim=-2)
        else:
            tensors[name] = tensor
    for pattern, replacement in names.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def _is_sparse(config):
    return [kind != "full_attention" for kind in config.layer_types]


def makers_tensors(model):
    tensors = {}
    for name, tensor in _apart(model, _MAKERS_NAMES).items():
        stem, _, kind = name.rpartition(".")
        if tensor.ndim == 3:
            tensors |= {f"{stem}.{index}.{_EXPERT_MATRICES[kind]}.weight": one for index, one in enumerate(tensor)}
        else:
            tensors[name] = tensor
    return tensors


def makers_config(config):
    """Its text config has no `model_type`."""
    ours = ("model_type", "layer_types", "mlp_layer_types", "rope_parameters", "index_")
    sparse = [int(each) for each in _is_sparse(config)]
    text = {key: value for key, value in config.to_diff_dict().items() if not key.startswith(ours)} | {
        "architectures": ["MiniMaxM3SparseForCausalLM"],
        "hidden_act": "swigluoai",
        "scoring_func": "sigmoid",
        "n_shared_experts": 1,
        "num_nextn_predict_layers": 1,
        "rope_theta": config.rope_parameters["rope_theta"],
        "partial_rotary_factor": config.rope_parameters["partial_rotary_factor"],
        "moe_layer_freq": [int(kind == "sparse") for kind in config.mlp_layer_types],
        "sparse_attention_config": {
            "sparse_attention_freq": sparse,
            "sparse_disable_index_value": sparse,
            "sparse_num_index_heads": config.index_n_heads,
            "sparse_index_dim": config.index_head_dim,
            "sparse_block_size": config.index_block_size,
            "sparse_topk_blocks": config.index_topk_blocks,
            "sparse_local_block": config.index_local_blocks,
            "sparse_init_block": 0,
            "sparse_score_type": "max",
        },
    }
    whole = {"model_type": "minimax_m3_vl", "architectures": ["MiniMaxM3SparseForConditionalGeneration"]}
    return whole | {"text_config": text, "vision_config": {"model_type": "clip_vision_model"}}


def save_as_published(model, folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(makers_config(model.config)))
    save_file({name: tensor.clone() for name, tensor in makers_tensors(model).items()}, folder / "model.safetensors")


def contents(model, tokenizer_keys):
    config = model.config
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.dense_intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.indexer.head_count": config.index_n_heads,
        "attention.indexer.key_length": config.index_head_dim,
        "attention.indexer.top_k": config.index_topk_blocks,
        "attention.indexer.block_size": config.index_block_size,
        "attention.indexer.local_blocks": config.index_local_blocks,
        "attention.indexer.types": _is_sparse(config),
        "rope.dimension_count": int(config.head_dim * config.rope_parameters["partial_rotary_factor"]),
        "rope.freq_base": config.rope_parameters["rope_theta"],
        "leading_dense_block_count": config.mlp_layer_types.count("dense"),
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.intermediate_size,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": True,
        "tokenizer.ggml.bos_token_id": config.bos_token_id,
        "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.ggml.padding_token_id": config.pad_token_id,
    }
    tensors = _apart(model, _GGUF_NAMES)
    tensors = {name: tensor + 1 if name.endswith("norm.weight") else tensor for name, tensor in tensors.items()}
    return Contents("minimax-m3", keys | tokenizer_keys, tensors)
