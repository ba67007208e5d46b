"""GLM-5.3-Flash's cases, and its files as llama.cpp's converter writes them."""

import re
from types import SimpleNamespace

from tests.support import tiny
from tests.support.family_cases import kimi_linear
from tests.support.family_cases.deepseek_v32 import EXPERTS, INDEXER, MLA, indexer_keys, split_off_indexers
from tests.support.gguf_writer import Contents

_KDA, _MLA = "linear_attention", "full_attention"
_CASE = {
    **INDEXER,
    **MLA,
    **EXPERTS,
    "layer_types": [_KDA, _MLA, _KDA],
    "mlp_layer_types": ["dense", "dense", "sparse"],  # so that no state carries a routing near-tie to later tokens
    "index_kpool": 3,
    "index_topk": 9,
    "linear_head_dim": 32,
    "linear_conv_kernel_dim": 3,
    "linear_lower_bound": -3.5,
    "swiglu_limit": 0.8,
    "hc_sinkhorn_iters": 5,
    "hc_eps": 1e-3,
}
CASES = {
    "glm5_next_text": _CASE,
    "glm5_next_text-shared": _CASE | {"layer_types": [_KDA, _MLA, _MLA], "indexer_types": ["full", "full", "shared"]},
}

_MAKERS_KEYS = {
    "first_k_dense_replace": 2,
    "mla_use_nope": True,
    "scoring_func": "sigmoid",
    "linear_attn_config": {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 3, "gate_lower_bound": -3.5},
}


def save_as_published(model, folder):
    """Inside its multimodal model."""
    whole = tiny.multimodal("glm5_next", model.config)
    whole.model.language_model, whole.lm_head = model.model, model.lm_head
    whole.config.text_config.update(_MAKERS_KEYS)
    whole.save_pretrained(folder)


def contents(model, tokenizer_keys):
    """They are Kimi-Linear's, the indexers' and the hyper-connections'."""
    config, (indexers, others) = model.config, split_off_indexers(model)
    others = {re.sub(r"(attn|ffn)_hc\.(\w+)", r"hc_\1_\2.weight", name): tensor for name, tensor in others.items()}
    kinds = [_KDA if kind == _KDA else _MLA for kind in config.layer_types]
    as_kimi = SimpleNamespace(**vars(config) | {"layer_types": kinds, "num_experts": config.n_routed_experts})
    written = kimi_linear.contents(SimpleNamespace(config=as_kimi, state_dict=lambda: others), tokenizer_keys)
    keys = {
        "attention.value_length": config.kv_lora_rank,
        "attention.layer_norm_epsilon": 1e-6,
        "attention.indexer.kpool": config.index_kpool,
        "attention.indexer.kpool_select_tail": config.index_kpool_always_select_tail,
        "hyper_connection.count": config.hc_mult,
        "hyper_connection.sinkhorn_iterations": config.hc_sinkhorn_iters,
        "hyper_connection.epsilon": config.hc_eps,
        "expert_weights_norm": config.norm_topk_prob,
        "swiglu_clamp_exp": [config.swiglu_limit] * config.num_hidden_layers,
        "swiglu_clamp_shexp": [config.swiglu_limit] * config.num_hidden_layers,
    }
    if config.linear_lower_bound is not None:
        keys["kda.gate_lower_bound"] = config.linear_lower_bound
    return Contents("glm5-next", written.keys | indexer_keys(config) | keys, written.tensors | indexers)
