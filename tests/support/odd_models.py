"""Tiny configs of models that name their sizes in other ways than `tiny` knows."""

import pytest
from transformers import CONFIG_MAPPING

from tests.support import tiny

# A config takes those that it has.
SIZES = {
    **dict.fromkeys(["n_embd", "d_model", "emb_dim", "lru_width", "attention_hidden_size", "embedding_size"], 64),
    **dict.fromkeys(["n_layer", "n_layers", "num_decoder_layers", "num_encoder_layers"], 2),
    **dict.fromkeys(["n_head", "n_heads", "num_decoder_attention_heads"], 4),
    **dict.fromkeys(["d_inner", "dim_ff", "ffn_dim", "decoder_ffn_dim", "moe_shared_expert_intermediate_size"], 96),
    **dict.fromkeys(["mamba_d_head", "mamba_head_dim", "mamba_d_state", "dim_head", "d_head"], 16),
    "mamba_n_heads": 8,
    "mamba_num_heads": 8,
    "mamba_d_ssm": 128,
    "mamba_chunk_size": 32,
    "is_decoder": True,
    "unpadded_vocab_size": tiny.VOCABULARY,
}
SPECIAL_SIZES = {
    "bamba": {"attn_layer_indices": [1]},
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "initializer_range": 1.0},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 32},
    "nemotron_h": {"ssm_state_size": 16, "chunk_size": 32},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256, "num_heads": 2, "num_hidden_layers": 2, "num_blocks": 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "num_key_value_heads": 4, "attention_hidden_size": 128},
}
ABSENT_FROM_THE_OLDEST = {"dory"}  # of the supported versions of transformers


def config(model_type, **overrides):
    if model_type in ABSENT_FROM_THE_OLDEST and model_type not in CONFIG_MAPPING:
        pytest.skip(f"needs a version of transformers that has {model_type}")
    defaults = CONFIG_MAPPING[model_type]().to_dict()
    sizes = {name: value for name, value in SIZES.items() if name in defaults}
    return tiny.config(model_type, **sizes | SPECIAL_SIZES.get(model_type, {}) | overrides)


def marked(model_types, in_ci):
    return [pytest.param(name, marks=() if name in in_ci else pytest.mark.full) for name in sorted(model_types)]
