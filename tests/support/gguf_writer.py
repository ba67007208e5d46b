"""Writes a stock model as llama.cpp's converter would. It shares nothing with the reader, and llama.cpp checks it."""

import re
from dataclasses import dataclass

import gguf
import torch

ARCHITECTURES = {
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "glm4_moe": "glm4moe",
    "glm4_moe_lite": "deepseek2",
    "gpt_oss": "gpt-oss",
    "granitemoe": "granitemoe",
    "llama": "llama",
    "mimo_v2_flash": "mimo2",
    "minimax_m2": "minimax-m2",
    "mistral": "llama",
    "mixtral": "llama",
    "olmoe": "olmoe",
    "qwen2": "qwen2",
    "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
}

# GGUF's keys, with the names that configs may have for them.
KEYS = {
    "block_count": ["num_hidden_layers"],
    "context_length": ["max_position_embeddings"],
    "embedding_length": ["hidden_size"],
    "feed_forward_length": ["intermediate_size"],
    "vocab_size": ["vocab_size"],
    "attention.head_count": ["num_attention_heads"],
    "attention.head_count_kv": ["num_key_value_heads"],
    "attention.key_length": ["head_dim"],
    "attention.value_length": ["head_dim"],
    "attention.layer_norm_rms_epsilon": ["rms_norm_eps"],
    "attention.sliding_window": ["sliding_window"],
    "attention.q_lora_rank": ["q_lora_rank"],
    "attention.kv_lora_rank": ["kv_lora_rank"],
    "attention.scale": ["attention_multiplier"],
    "attention.value_scale": ["attention_value_scale"],
    "attention.clamp_kqv": ["clip_qkv"],
    "embedding_scale": ["embedding_multiplier"],
    "residual_scale": ["residual_multiplier"],
    "logit_scale": ["logits_scaling"],
    "leading_dense_block_count": ["first_k_dense_replace"],
    "expert_count": ["num_local_experts", "num_experts", "n_routed_experts"],
    "expert_used_count": ["num_experts_per_tok"],
    "expert_feed_forward_length": ["moe_intermediate_size"],
    "expert_shared_feed_forward_length": ["shared_expert_intermediate_size"],
    "expert_shared_count": ["n_shared_experts"],
    "expert_group_count": ["n_group"],
    "expert_group_used_count": ["topk_group"],
    "expert_weights_scale": ["routed_scaling_factor"],
    "ssm.conv_kernel": ["linear_conv_kernel_dim"],
    "ssm.state_size": ["linear_key_head_dim"],
    "ssm.group_count": ["linear_num_key_heads"],
    "ssm.time_step_rank": ["linear_num_value_heads"],
}
ROPE_KEYS = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_truncate": "truncate",
}

# The model's names that gguf-py's table lacks, or gives to another tensor.
_NAMES = {
    r"\.experts\.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    r"\.experts\.down_proj_bias": "ffn_down_exps.bias",
    r"\.experts\.gate_up_proj": "ffn_gate_up_exps.weight",
    r"\.experts\.down_proj": "ffn_down_exps.weight",
    r"block_sparse_moe\.router\.weight": "ffn_gate_inp.weight",
    r"\.mlp\.gate\.weight": "ffn_gate_inp.weight",
    r"\.mlp\.gate_proj\.weight": "ffn_gate.weight",
    r"\.mlp\.up_proj\.weight": "ffn_up.weight",
    r"\.mlp\.down_proj\.weight": "ffn_down.weight",
    r"e_score_correction_bias": "exp_probs_b.bias",
    r"dt_bias": "ssm_dt.bias",
    r"sinks": "attn_sinks.weight",
}


@dataclass
class Contents:
    """What a file will hold. Tests change it to make other converters' layouts, and damaged files."""

    architecture: str
    keys: dict  # without the architecture's prefix, unless they have a prefix of their own
    tensors: dict

    def writer_with_keys(self, path):
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in self.keys.items():
            name = (
                key if key.startswith(("tokenizer.", "general.", "prism.", "split.")) else f"{self.architecture}.{key}"
            )
            is_count = type(value) is int and value >= 0
            writer.add_key_value(
                name, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
        return writer

    def write(self, path):
        writer = self.writer_with_keys(path)
        for name, tensor in self.tensors.items():
            if isinstance(tensor, tuple):  # a type's name, and rows of its blocks
                writer.add_tensor(name, tensor[1], raw_dtype=gguf.GGMLQuantizationType[tensor[0]])
            elif tensor.dtype == torch.bfloat16 and tensor.ndim > 1 and "gate_inp" not in name:
                data = tensor.contiguous().view(torch.uint8).numpy()
                writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.BF16)
            else:
                writer.add_tensor(name, tensor.float().contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def contents(model, tokenizer_keys):
    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    ids = {"bos": config.bos_token_id, "eos": config.eos_token_id, "padding": config.pad_token_id}
    keys = _keys(config, architecture) | {f"tokenizer.ggml.{kind}_token_id": token for kind, token in ids.items()}
    tensors = {}
    for block, name, tensor in _renamed(model, architecture):
        tensors |= {block + part: data for part, data in _laid_out(name, tensor, config, architecture).items()}
    if config.rope_parameters.get("rope_type") == "llama3":
        width = config.head_dim
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq
    return Contents(architecture, keys | tokenizer_keys, tensors)


def byte_level_keys(tokens, merges, control, pre):
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [
            int(gguf.TokenType.CONTROL if index in control else gguf.TokenType.NORMAL) for index in range(len(tokens))
        ],
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.add_bos_token": False,
    }


def _keys(config, architecture):
    values, rope = config.to_dict(), config.rope_parameters.get("full_attention", config.rope_parameters)
    keys = {key: values[name] for key, names in KEYS.items() for name in names if values.get(name)}
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    keys["rope.dimension_count"] = int(width * rope.get("partial_rotary_factor", 1))
    keys["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
        keys |= {f"rope.scaling.{key}": rope[name] for key, name in ROPE_KEYS.items() if name in rope}
    if "norm_topk_prob" in values:
        keys["expert_weights_norm"] = config.norm_topk_prob
    if config.model_type in ("deepseek_v3", "glm4_moe", "glm4_moe_lite", "mimo_v2_flash", "minimax_m2"):
        keys["expert_gating_func"] = int(gguf.ExpertGatingFuncType.SIGMOID)

    if architecture in ("gpt-oss", "minimax-m2"):
        keys["expert_feed_forward_length"] = config.intermediate_size
    if architecture == "gpt-oss":
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config.layer_types]
    if architecture == "mimo2":
        pattern = [int(kind == "sliding_attention") for kind in config.layer_types]
        keys |= {
            "attention.sliding_window_pattern": pattern,
            "attention.head_count_kv": [config.num_key_value_heads * (1 + slides) for slides in pattern],
            "attention.value_length": config.v_head_dim,
            "rope.freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
        }
    if architecture == "deepseek2":
        keys |= {
            "attention.head_count_kv": 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_head_dim,
            "attention.value_length_mla": config.v_head_dim,
        }
        if "mscale_all_dim" in rope:
            keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope["mscale_all_dim"]
    if "mlp_layer_types" in values and architecture != "mimo2":
        keys["leading_dense_block_count"] = config.mlp_layer_types.count("dense")
    if "ssm.state_size" in keys:
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in config.layer_types]
    if "mrope_section" in rope:
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    return keys


def _renamed(model, architecture):
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    for source, tensor in model.state_dict().items():
        if source != "lm_head.weight" or not model.config.tie_word_embeddings:
            layer = re.match(r"model\.layers\.(\d+)", source)
            block = f"blk.{layer[1]}." if layer else ""
            name = next((name for pattern, name in _NAMES.items() if re.search(f"{pattern}$", source)), None)
            yield block, name or table.get_name(source, (".weight", ".bias")).removeprefix(block), tensor


def _laid_out(name, tensor, config, architecture):
    """The tensors that the file holds for one of the model's."""
    if architecture == "gpt-oss" and name.endswith("_exps.weight"):
        tensor = tensor.mT
    if name.startswith("ffn_gate_up_exps"):
        gate, up = (tensor[:, 0::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, dim=1)
        return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
    if name == "ffn_gate_inp_shexp.weight":
        return {name: tensor[0]}
    if name == "attn_kv_b.weight":
        heads = tensor.unflatten(0, (config.num_attention_heads, -1))
        keys, values = heads.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
        return {"attn_k_b.weight": keys.mT, "attn_v_b.weight": values}
    if architecture in ("llama", "granitemoe") and name.startswith(("attn_q.", "attn_k.")):
        heads = config.num_attention_heads if name.startswith("attn_q.") else config.num_key_value_heads
        return {name: tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)}  # adjacent rows turn together
    if hasattr(config, "linear_num_key_heads"):
        return _delta_net(name, _tiled(name, tensor, config) if architecture != "qwen3next" else tensor, config)
    return {name: tensor}


def _delta_net(name, tensor, config):
    if name == "ssm_a":
        return {name: -tensor.exp()}
    if name == "ssm_conv1d.weight":
        return {name: tensor[:, 0]}
    if name.endswith("norm.weight") and not name.startswith("ssm"):
        return {name: tensor + 1}
    if name == "ssm_in.weight":
        heads = tensor.unflatten(0, (config.linear_num_key_heads, -1))
        value_rows = heads.shape[1] // 2 - config.linear_key_head_dim
        q, k, v, z = (
            part.flatten(0, 1) for part in heads.split([config.linear_key_head_dim] * 2 + [value_rows] * 2, 1)
        )
        return {"attn_qkv.weight": torch.cat([q, k, v]), "attn_gate.weight": z}
    return {name: tensor}


def _tiled(name, tensor, config):
    """Qwen3.5's value heads, reordered so that their key heads cycle."""
    stem, heads = name.partition(".")[0], (config.linear_num_key_heads, -1)
    if stem == "ssm_out":
        return tensor.unflatten(1, (*heads, config.linear_value_head_dim)).transpose(1, 2).flatten(1)
    if stem in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        width = config.linear_value_head_dim if stem in ("attn_qkv", "attn_gate", "ssm_conv1d") else 1
        start = len(tensor) - config.linear_num_value_heads * width
        return torch.cat([tensor[:start], tensor[start:].unflatten(0, (*heads, width)).transpose(0, 1).flatten(0, 2)])
    return tensor
