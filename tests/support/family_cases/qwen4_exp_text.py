"""The text model of Qwen3.8-Flash-Next."""

import copy
import re
from types import SimpleNamespace

import gguf

from tests.support import gguf_writer

_LAYERS = ["linear_attention", "linear_attention", "full_attention"]
_ROPE = {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5}
WITHOUT_NGRAMS = {
    "layer_types": _LAYERS,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 3,
    "output_gate_type": "sigmoid",
    "head_dim": 32,
    "rms_norm_eps": 2e-6,
    "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
NGRAMS = {"ple_layer_ids": [2], "heads_per_ngram": 1, "ngram_vocab_size_base": 200, "split_ngram_parts": 4}
_OTHER_SIZES = {
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "ple_layer_ids": [1],
    "ngram_size": 5,
    "heads_per_ngram": 2,
    "ple_conv_kernel_size": 3,
    "hc_count": 3,
    "indexer_budget": 9,
    "indexer_compress_ratio": 3,
    "tie_word_embeddings": True,
}
CASES = {
    "qwen4_exp_text": WITHOUT_NGRAMS | NGRAMS | {"num_experts_per_tok": 3},
    "qwen4_exp_text-other-sizes": WITHOUT_NGRAMS | NGRAMS | _OTHER_SIZES,
}
# With a type that it knows, transformers would rename the layers' types, and the converter would write ratios of 0.
MAKERS_KEYS = {case: {"model_type": "unknown", "layer_types": values["layer_types"]} for case, values in CASES.items()}

_KEYS = {
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
}
_NGRAM_KEYS = {"ngram_size": "ngram_size", "heads_per_ngram": "heads_per_ngram", "conv_kernel": "ple_conv_kernel_size"}
_HASH_KEYS = {
    "ple.layer_multipliers": "layer_multipliers",
    "ple.head_offsets": "ngram_heads_offsets",
    "ple.head_vocab_sizes": "ngram_heads_vocab_sizes",
}
# They apply in turn, to the tensors that Qwen3.5 does not have.
_RENAMINGS = {
    r"^model\.layers": "blk",
    r".*ngram_embedding": "per_layer_token_embd",
    r"model\.hyper_connection_mixer\.": "output_hc_",
    r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_",
    r"(?<=_)(hc_(?=norm)|input_mix_weight_|block_)|_weight(?=\.)|self_attn\.|layer(?=norm)": "",
    r"ple\.([a-z1_]+?)(_proj)?\.": r"ple_\1.",
}


class Contents(gguf_writer.Contents):
    def writer_with_keys(self, path):
        writer = super().writer_with_keys(path)
        for key in _HASH_KEYS.keys() & self.keys.keys():
            if isinstance(self.keys[key], list) and type(self.keys[key][0]) is int:
                writer.kv_data[0][f"{self.architecture}.{key}"].sub_type = gguf.GGUFValueType.UINT64
        return writer


def contents(model, tokenizer_keys):
    """With separate tensors, where today's converter merges some."""
    config, state = copy.copy(model.config), model.state_dict()
    own = {name: state.pop(name) for name in list(state) if re.search(r"hyper_connection|\.ple\.|\.indexer\.", name)}
    config.model_type = "qwen3_5_moe_text"
    shared = gguf_writer.contents(SimpleNamespace(config=config, state_dict=lambda: state), tokenizer_keys)
    keys = shared.keys | {key: getattr(config, name) for key, name in _KEYS.items()}
    ratio = config.indexer_compress_ratio
    keys["attention.compress_ratios"] = [0 if kind == "linear_attention" else ratio for kind in config.layer_types]
    for layer in config.ple_layer_ids:
        hashes = model.model.layers[layer - 1].ple.ple_embedding
        keys |= {f"ple.{key}": getattr(config, name) for key, name in _NGRAM_KEYS.items()}
        keys |= {key: getattr(hashes, name).tolist() for key, name in _HASH_KEYS.items()}
        keys |= {"ple.layers": [layer - 1], "ple.eos_token_id": hashes.eos_token_id}
        keys["embedding_length_per_layer_input"] = hashes.ngram_embedding.embedding_dim
    tensors = shared.tensors
    for name, tensor in own.items():
        tensors |= _laid_out(name, tensor, config) if tensor.is_floating_point() else {}
    return Contents("qwen4exp", keys, tensors)


def _laid_out(name, tensor, config):
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    if "index_qk" in name:
        parts = tensor.tensor_split([-config.indexer_head_dim])
        return {name.replace("index_qk", letter): part for letter, part in zip("qk", parts, strict=True)}
    return {name: tensor + 1 if "norm" in name else tensor.squeeze(1)}
