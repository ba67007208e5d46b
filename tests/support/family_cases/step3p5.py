"""Step-3.5, whose sliding layers have more heads than its full ones."""

import gguf
import torch
from safetensors.torch import save_file

from tests.support.gguf_writer import Contents

_FULL, _SLIDING = "full_attention", "sliding_attention"
_LAYERS = [_FULL, _SLIDING, _SLIDING]
_LLAMA3 = {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 8.0}
_LLAMA3 |= {"original_max_position_embeddings": 64}
_PLAIN = {
    _FULL: {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5},
    _SLIDING: {"rope_type": "default", "rope_theta": 20.0, "partial_rotary_factor": 1.0},
}
_CASE = {
    "rms_norm_eps": 0.02,
    "head_dim": 32,
    "num_sliding_attention_heads": 6,
    "layer_types": _LAYERS,
    "sliding_window": 5,
    "rope_parameters": _PLAIN | {_FULL: _PLAIN[_FULL] | _LLAMA3},
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "num_experts_per_tok": 3,
    "share_expert_dim": 160,
    "moe_router_scaling_factor": 1.7,
    "swiglu_limits": [0.0, 0.0, 0.8],
    "swiglu_limits_shared": [0.0, 1.1, 0.0],
}
CASES = {"step3p5": _CASE}

# The config in the maker's form. Its lists go on through an MTP layer.
MAKERS_CONFIG = {
    "architectures": ["Step3p5ForCausalLM"],
    "num_nextn_predict_layers": 1,
    "layer_types": [*_LAYERS, _SLIDING],
    "rope_theta": [300.0, 20.0, 20.0, 20.0],
    "partial_rotary_factors": [0.5, 1.0, 1.0, 1.0],
    "rope_scaling": _LLAMA3,
    "yarn_only_types": [_FULL],
    "use_rope_layers": [],
    "num_attention_groups": 2,
    "attention_other_setting": {"attention_type": _SLIDING, "num_attention_heads": 6, "num_attention_groups": 2},
    "moe_layers_enum": "1,2",
    "moe_num_experts": 8,
    "moe_top_k": 3,
    "moe_router_activation": "sigmoid",
    "norm_expert_weight": True,
    "swiglu_limits": [0.0, 0.0, 0.8, 0.0],
    "swiglu_limits_shared": [0.0, 1.1, 0.0, 0.0],
}
# As Step-3.7 has it. With a type that transformers knows, the converter would have it rewrite the config.
MAKERS_KEYS = {
    "step3p5": {
        "model_type": "step35",
        "rope_parameters": None,
        "text_config": MAKERS_CONFIG | {"rope_parameters": _LLAMA3},
    }
}
_MAKERS_NAMES = {
    "mlp.gate.e_score_correction_bias": "moe.router_bias",
    "mlp.gate.weight": "moe.gate.weight",
    "mlp.experts.down_proj": "moe.down_proj.weight",
    "mlp.shared_experts": "share_expert",
}


def makers_tensors(model):
    tensors = {}
    for name, tensor in model.state_dict().items():
        for ours, theirs in _MAKERS_NAMES.items():
            name = name.replace(ours, theirs)
        if (layer := name.removesuffix("mlp.experts.gate_up_proj")) != name:
            gate, up = (half.contiguous() for half in tensor.chunk(2, dim=1))
            tensors |= {f"{layer}moe.gate_proj.weight": gate, f"{layer}moe.up_proj.weight": up}
        else:
            tensors[name] = tensor
    return tensors


def save_as_published(model, folder):
    model.config.save_pretrained(folder)
    save_file(makers_tensors(model), folder / "model.safetensors")


def contents(model, tokenizer_keys):
    config, layers = model.config, model.model.layers
    keys = {
        "block_count": len(layers),
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": [layer.self_attn.num_heads for layer in layers],
        "attention.head_count_kv": [config.num_key_value_heads] * len(layers),
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [kind == _SLIDING for kind in config.layer_types],
        "rope.freq_base": config.rope_parameters[_FULL]["rope_theta"],
        "rope.freq_base_swa": config.rope_parameters[_SLIDING]["rope_theta"],
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.share_expert_dim,
        "expert_weights_scale": config.moe_router_scaling_factor,
        "expert_weights_norm": True,
        "swiglu_clamp_exp": config.swiglu_limits,
        "swiglu_clamp_shexp": config.swiglu_limits_shared,
        "tokenizer.ggml.bos_token_id": config.bos_token_id,
        "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.ggml.padding_token_id": config.pad_token_id,
    }
    frequencies = model.model.rotary_emb.full_attention_inv_freq
    divisors = keys["rope.freq_base"] ** -(torch.arange(len(frequencies)) / len(frequencies)) / frequencies
    tensors = {"rope_freqs.weight": torch.cat([divisors, torch.ones(config.head_dim // 2 - len(divisors))])}
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.STEP35, len(layers))
    for name, tensor in makers_tensors(model).items():
        stored = table.get_name(f"{name}.bias" if name.endswith("router_bias") else name, (".weight", ".bias"))
        tensors[stored] = tensor + 1 if name.endswith("norm.weight") else tensor
    return Contents("step35", keys | tokenizer_keys, tensors)
