"""DeepSeek-V3.2's case, and its files as llama.cpp's converter writes them."""

import copy
import re
from types import SimpleNamespace

from tests.support import gguf_writer

# With so many heads, ReLU leaves no scores of zero that would tie at the cut. llama.cpp needs them 64 wide.
INDEXER = {"index_n_heads": 24, "index_head_dim": 64, "index_topk": 10}
# The stock norms of the latents ignore the config's epsilon, and llama.cpp's do not.
MLA = {"rms_norm_eps": 2e-6, "kv_lora_rank": 64, "v_head_dim": 24}
EXPERTS = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
EXPERTS |= {"n_shared_experts": 3, "routed_scaling_factor": 1.7}
_YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 64}
_YARN |= {"beta_fast": 6.0, "beta_slow": 2.0, "mscale": 1.0, "mscale_all_dim": 1.0}
CASES = {"deepseek_v32": INDEXER | MLA | EXPERTS | {"rope_parameters": _YARN}}
MAKERS_KEYS = {"deepseek_v32": {"scoring_func": "sigmoid"}}

_INDEXER_NAMES = {
    "wq_b.weight": "indexer.attn_q_b.weight",
    "wk.weight": "indexer.attn_k.weight",
    "weights_proj.weight": "indexer.proj.weight",
    "k_norm.weight": "indexer.k_norm.weight",
    "k_norm.bias": "indexer.k_norm.bias",
    "index_kpool_compress_ape": "indexer_compressor_ape.weight",
    "index_kpool_compress_gate": "indexer_compressor_gate.weight",
}


def contents(model, tokenizer_keys, architecture="deepseek32"):
    """They are V3's and the indexers'."""
    config, (indexers, others) = copy.copy(model.config), split_off_indexers(model)
    config.model_type = "deepseek_v3"
    written = gguf_writer.contents(SimpleNamespace(config=config, state_dict=lambda: others), tokenizer_keys)
    return gguf_writer.Contents(architecture, written.keys | indexer_keys(config), written.tensors | indexers)


def split_off_indexers(model):
    """Their tensors by GGUF's names, and the rest of the state dict."""
    indexers, others = {}, {}
    for name, tensor in model.state_dict().items():
        if parts := re.fullmatch(r"model\.layers\.(\d+)\.self_attn\.indexer\.(.*)", name):
            indexers[f"blk.{parts[1]}.{_INDEXER_NAMES[parts[2]]}"] = tensor
        else:
            others[name] = tensor
    return indexers, others


def indexer_keys(config):
    keys = {"head_count": config.index_n_heads, "key_length": config.index_head_dim, "top_k": config.index_topk}
    if hasattr(config, "indexer_types"):
        keys["types"] = [kind == "full" for kind in config.indexer_types]
    return {f"attention.indexer.{key}": value for key, value in keys.items()}
