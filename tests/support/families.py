"""A tiny model of each GGUF family, with an unusual value for everything that its metadata carries."""

import copy
from functools import cache

import pytest
from tokenizers import pre_tokenizers

from tests.support import family_cases, gguf_writer, tiny

_COMMON = {
    "num_hidden_layers": 3,
    "max_position_embeddings": 256,
    "bos_token_id": 5,
    "eos_token_id": 7,
    "pad_token_id": 3,
}
_PLAIN = {"rope_type": "default", "rope_theta": 300.0}
_LLAMA_STYLE = {"rms_norm_eps": 0.02, "rope_parameters": _PLAIN}  # that epsilon is large enough to show in the logits
_LINEAR = _PLAIN | {"rope_type": "linear", "factor": 2.5}
YARN = _PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
YARN |= {"beta_fast": 6.0, "beta_slow": 2.0}
_LLAMA3 = _PLAIN | {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

_TOP_3 = {"num_experts_per_tok": 3}
_SHARED = _TOP_3 | {"n_shared_experts": 3, "routed_scaling_factor": 1.7}
_GROUPS = _SHARED | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2}
# The stock norms of the latents ignore the config's epsilon, and llama.cpp's do not.
_MLA = {"rms_norm_eps": 2e-6, "kv_lora_rank": 64, "v_head_dim": 24}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 3,
    "head_dim": 32,
    "rms_norm_eps": 2e-6,  # as above, for the norms of queries and keys
}
_HALF = {"partial_rotary_factor": 0.5}
_LOW_BASE = _PLAIN | _HALF | {"rope_theta": 20.0}
_QWEN35 = _DELTA_NET | {"rope_parameters": _PLAIN | _HALF | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}}

# The name is the model type, and after a hyphen the variant.
CASES = {
    "deepseek_v2": _MLA
    | _SHARED
    | {"n_group": 1, "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v3": _MLA | _GROUPS | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "deepseek_v3-unnormed": _MLA | _SHARED | {"n_group": 1, "norm_topk_prob": False, "tie_word_embeddings": True},
    # llama.cpp knows V2-Lite, which has no latent for queries, by its depth.
    "deepseek_v2-lite": _MLA | {"n_group": 1, "q_lora_rank": None, "num_hidden_layers": 27},
    "glm4_moe": _GROUPS
    | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True, "first_k_dense_replace": 2}
    | {"rope_parameters": YARN | {"partial_rotary_factor": 0.25}},
    "glm4_moe-air": {"head_dim": 32, "norm_topk_prob": False, "rope_parameters": _PLAIN | _HALF},
    "glm4_moe_lite": _MLA | _GROUPS | {"mlp_layer_types": ["dense", "dense", "sparse"]},
    "gpt_oss": _TOP_3
    | {"head_dim": 32, "sliding_window": 5, "rope_parameters": YARN | {"truncate": True}}
    | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]},
    "granitemoe": _TOP_3
    | {"attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0}
    | {"attention_bias": True, "tie_word_embeddings": True},
    "llama": {"head_dim": 32, "attention_bias": True, "mlp_bias": True, "rope_parameters": _LINEAR},
    "llama-3": {
        "tie_word_embeddings": True,
        "max_position_embeddings": 16384,
        "rope_parameters": _LLAMA3 | {"rope_theta": 5e4, "original_max_position_embeddings": 8192},
    },
    "llama-other-divisors": {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 32}},
    "mimo_v2_flash": _TOP_3
    | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "mlp_layer_types": ["dense", "dense", "sparse"]}
    | {"head_dim": 48, "num_key_value_heads": 1, "attention_value_scale": 0.6, "sliding_window": 5}
    | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    | {"rope_parameters": {"full_attention": _PLAIN | _HALF, "sliding_attention": _LOW_BASE}},
    "minimax_m2": _TOP_3 | {"head_dim": 32, "rope_parameters": _PLAIN | {"partial_rotary_factor": 0.75}},
    "mistral": {"head_dim": 32, "sliding_window": 100},
    "mixtral": _TOP_3 | {"head_dim": 32, "rope_parameters": YARN},
    "olmoe": _TOP_3 | {"num_key_value_heads": 4},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": YARN},
    "qwen2_moe": _TOP_3 | {"shared_expert_intermediate_size": 160},
    "qwen3": {"head_dim": 32, "rope_parameters": _LINEAR},
    "qwen3_5_moe_text": _QWEN35 | _TOP_3,
    "qwen3_5_text": _QWEN35 | {"tie_word_embeddings": True},
    "qwen3_moe": _TOP_3 | {"head_dim": 32, "norm_topk_prob": True, "rope_parameters": YARN},
    "qwen3_next": _DELTA_NET | _TOP_3 | {"rope_parameters": _PLAIN | _HALF},
} | family_cases.joined("CASES")


def cases(default=()):
    """One of each family, as test parameters. All but the `default` ones are marked `full`."""
    return [pytest.param(case, marks=() if case in default else pytest.mark.full) for case in CASES if "-" not in case]


def config(case, **overrides):
    model_type = case.partition("-")[0]
    values = _COMMON | ({} if model_type in family_cases.OWN else _LLAMA_STYLE) | CASES[case] | overrides
    return tiny.config(model_type, **copy.deepcopy(values))


@cache
def stock(case):
    return tiny.stock(config(case))


def contents(model):
    """With a vocabulary that is just enough for llama.cpp and `load`."""
    tokens = [f"<|{number}|>" for number in range(8)] + sorted(pre_tokenizers.ByteLevel.alphabet()) + ["ab"]
    tokens += [f"<{number}>" for number in range(len(tokens), tiny.VOCABULARY)]
    pre = "glm4" if model.config.model_type.startswith("glm") else "qwen2"
    writer = family_cases.OWN.get(model.config.model_type, gguf_writer)
    return writer.contents(model, gguf_writer.byte_level_keys(tokens, ["a b"], range(8), pre))
