"""DeepSeek-V4, with one layer of each kind. Only more than 128 tokens reach the last kind's compressed entries."""

import json
import re

import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import _convert_moe_packed_tensors

from tests.support.gguf_writer import Contents

_YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "beta_fast": 32.0, "beta_slow": 1.0}
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_CASE = {
    "max_position_embeddings": 512,
    "rms_norm_eps": 0.02,
    "num_key_value_heads": 1,
    "head_dim": 96,  # llama.cpp crashes if it is as wide as the indexer's
    "qk_rope_head_dim": 16,
    "rope_theta": 300.0,
    "compress_rope_theta": 900.0,
    "rope_parameters": _YARN | {"rope_type": "yarn"},
    "sliding_window": 5,
    "layer_types": list(_RATIOS),
    "index_n_heads": 32,
    "index_head_dim": 64,
    "index_topk": 3,
    "o_groups": 2,
    "o_lora_rank": 48,
    "hc_sinkhorn_iters": 7,
    "hc_eps": 0.01,
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.7,
    "swiglu_limit": 1.2,
    "num_nextn_predict_layers": 0,
}
CASES = {"deepseek_v4": _CASE}
CONVERTED_RULES = "reference"  # the converter takes only MXFP4 experts, for which the kernels round their inputs

# The model's names to DeepSeek's.
_MAKERS_NAMES = {
    r"^model\.": "",
    r"^embed_tokens": "embed",
    r"^lm_head": "head",
    r"^hc_head\.hc_": "hc_head_",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn": "attn",
    r"mlp": "ffn",
    r"sinks": "attn_sink",
    r"compressor\.indexer\.(scorer\.)?(q_b_proj|weights_proj)": r"indexer.\2",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    r"position_bias": "ape",
    r"q_a_norm": "q_norm",
    r"\.(q_a|q_b|o_a|o_b|kv)_proj": r".w\1",
    r"e_score_correction_bias": "bias",
    r"shared_experts\.gate_proj": "shared_experts.w1",
    r"shared_experts\.down_proj": "shared_experts.w2",
    r"shared_experts\.up_proj": "shared_experts.w3",
}
# DeepSeek's names to GGUF's, which all get a final ".weight" but for the bias.
_GGUF_NAMES = {
    r"\.weight$": "",
    r"^layers": "blk",
    r"^embed": "token_embd",
    r"^norm": "output_norm",
    r"^head": "output",
    r"^hc_head": "output_hc",
    r"attn\.indexer\.compressor\.w?": "indexer_compressor_",
    r"attn\.compressor\.w?": "attn_compressor_",
    r"attn\.indexer\.wq_b": "indexer.attn_q_b",
    r"attn\.indexer\.weights_proj": "indexer.proj",
    r"attn\.attn_sink": "attn_sinks",
    r"attn\.(q|kv)_norm": r"attn_\1_a_norm",
    r"attn\.wo_": "attn_output_",
    r"attn\.w": "attn_",
    r"ffn\.gate\.tid2eid": "ffn_gate_tid2eid",
    r"ffn\.gate$": "ffn_gate_inp",
    r"shared_experts": "shexp",
    r"experts": "exps",
    r"ffn\.(\w+)\.w1": r"ffn_gate_\1",
    r"ffn\.(\w+)\.w2": r"ffn_down_\1",
    r"ffn\.(\w+)\.w3": r"ffn_up_\1",
    r"$": ".weight",
    r"ffn\.gate\.bias\.weight": "exp_probs_b.bias",
}


def prepare(model):
    for layer in model.model.layers:
        if layer.mlp.is_hash:
            table = layer.mlp.gate.tid2eid
            table.copy_(torch.rand(len(table), model.config.n_routed_experts).argsort()[:, : table.shape[1]])


def _renamed(name, table):
    for pattern, replacement in table.items():
        name = re.sub(pattern, replacement, name, count=1)
    return name


def _stacked(state):
    """Under the maker's names, but with all of a layer's experts in one tensor. They are views of the model's."""
    tensors = {}
    for name, tensor in state.items():
        stem, _, kind = name.rpartition(".")
        if kind == "gate_up_proj":
            tensors[f"{stem}.w1.weight"], tensors[f"{stem}.w3.weight"] = tensor.chunk(2, dim=1)
        else:
            tensors[f"{stem}.w2.weight" if kind == "down_proj" else name] = tensor
    return {_renamed(name, _MAKERS_NAMES): tensor for name, tensor in tensors.items()}


def makers_tensors(state):
    tensors = {}
    for name, tensor in _stacked(state).items():
        if tensor.ndim == 3:
            tensors |= {name.replace("experts", f"experts.{index}"): one for index, one in enumerate(tensor)}
        else:
            tensors[name] = tensor
    return tensors


def gguf_tensors(state):
    tensors = {_renamed(name, _GGUF_NAMES): tensor for name, tensor in _stacked(state).items()}
    return {name: each if each.is_floating_point() else ("I32", each.int().numpy()) for name, each in tensors.items()}


def makers_config(config):
    ours = ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor")
    return {key: value for key, value in config.to_diff_dict().items() if key not in ours} | {
        "architectures": ["DeepseekV4ForCausalLM"],
        "compress_ratios": [*(_RATIOS[kind] for kind in config.layer_types), 0],  # the last is the MTP layer's
        "num_hash_layers": config.mlp_layer_types.count("hash_moe"),
        "rope_scaling": _YARN,
    }


def to_mxfp4(tensors):
    """Random codes for the routed experts. The model gets what transformers says that they stand for."""
    for name in [name for name in tensors if ".experts." in name]:
        rows, columns = tensors[name].shape
        codes = torch.randint(256, (1, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, codes.shape[:-1], dtype=torch.uint8)
        tensors[name].copy_(_convert_moe_packed_tensors(codes, scales)[0].T)
        tensors[name] = codes.view(rows, -1).view(torch.int8)
        tensors[name.replace("weight", "scale")] = scales[0].view(torch.float8_e8m0fnu)


def save_as_published(model, folder):
    tensors = makers_tensors(model.state_dict())
    to_mxfp4(tensors)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(makers_config(model.config)))
    save_file(tensors, folder / "model.safetensors")


def contents(model, tokenizer_keys):
    config = model.config
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "embedding_length_out": config.hidden_size * config.hc_mult,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": 1,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.output_group_count": config.o_groups,
        "attention.output_lora_rank": config.o_lora_rank,
        "attention.sliding_window": config.sliding_window,
        "attention.compress_ratios": [_RATIOS[kind] for kind in config.layer_types],
        "attention.compress_rope_freq_base": float(config.compress_rope_theta),
        "attention.indexer.head_count": config.index_n_heads,
        "attention.indexer.key_length": config.index_head_dim,
        "attention.indexer.top_k": config.index_topk,
        "rope.dimension_count": config.qk_rope_head_dim,
        "rope.freq_base": float(config.rope_parameters["main"]["rope_theta"]),
        "hyper_connection.count": config.hc_mult,
        "hyper_connection.sinkhorn_iterations": config.hc_sinkhorn_iters,
        "hyper_connection.epsilon": config.hc_eps,
        "hash_layer_count": config.mlp_layer_types.count("hash_moe"),
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_count": 1,
        "expert_gating_func": {"sigmoid": 2, "sqrtsoftplus": 4}[config.scoring_func],
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": True,
        "swiglu_clamp_exp": [config.swiglu_limit] * config.num_hidden_layers,
        "swiglu_clamp_shexp": [config.swiglu_limit] * config.num_hidden_layers,
        "tokenizer.ggml.bos_token_id": config.bos_token_id,
        "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.ggml.padding_token_id": config.pad_token_id,
    }
    if (rope := config.rope_parameters["compress"])["rope_type"] == "yarn":
        keys |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": float(rope["factor"]),
            "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
            "rope.scaling.yarn_beta_fast": float(rope["beta_fast"]),
            "rope.scaling.yarn_beta_slow": float(rope["beta_slow"]),
        }
    return Contents("deepseek4", keys | tokenizer_keys, gguf_tensors(model.state_dict()))
