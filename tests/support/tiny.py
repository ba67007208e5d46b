"""Tiny random stock models."""

import copy
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForMultimodalLM, PreTrainedTokenizerFast

from ktransformers.loading.text_model import causal_lm, config_around

VOCABULARY = 300
LAYERS = 4


def _mrope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "mrope_section": list(sections)}}


# A config takes those that it has.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "moe_num_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_LINEAR_HEADS = {"linear_head_dim": 16, "linear_num_heads": 4, "num_experts_per_token": 2, "num_expert_group": 2}
_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 64}
_QWEN4 = _INDEXER | {"indexer_compress_ratio": 4, "hc_lowrank": 16}
_INKLING = {"unpadded_vocab_size": VOCABULARY - 4, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2}
SPECIAL_SIZES = {
    "bailing_hybrid": _HYBRID | _LINEAR_HEADS,
    "dbrx": {"d_model": 64, "n_heads": 4, "n_layers": LAYERS, "max_seq_len": 512}
    | {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 300.0}}
    | {"ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 8, "moe_top_k": 2}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots3_note_text": {"layer_types": ["indexed_attention"] * LAYERS, "shared_experts_intermediate_size": 32},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [64, 32], "moe_k": 2} | _mrope(3, 3, 2),
    "gemma4_text": {"vocab_size_per_layer_input": VOCABULARY, "enable_moe_block": True, "top_k_experts": 2},
    "glm4v_moe_text": _mrope(2, 1, 1),
    "glm5_next_text": _LINEAR_HEADS | {"qk_rope_head_dim": 0, "index_kpool": 2},
    "granitemoehybrid": _HYBRID | {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16},
    "hy_v4_vl_text": _mrope(3, 3, 2),
    "inkling2_loop_text": _INKLING
    | {"loop_layer_index_start": 2, "loop_layer_index_end": 4, "n_layers_per_attn_res_block": 2},
    "inkling2_text": _INKLING,
    "inkling_text": {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "jetmoe": {"kv_channels": 16},
    "kimi_linear": _HYBRID | _LINEAR_HEADS,
    "kolibri1_1": {
        "index_num_heads": 2,
        "index_layers": [3],
        "layer_types": ["sliding_attention"] * 3 + ["indexed_attention"],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"intermediate_size_mlp": 64},
    "longcat_flash": {
        "num_layers": 2,
        "ffn_hidden_size": 64,
        "moe_topk": 2,
        "zero_expert_num": 2,
        "expert_ffn_hidden_size": 32,
    },
    "minimax_m3_vl_text": {"dense_intermediate_size": 96, "shared_intermediate_size": 32},
    "mistral4": {"head_dim": 48, "max_position_embeddings": 128 * 8192},
    "muse_spark_text": {"moe_hidden_size": 32},
    "qwen4_exp_text": _QWEN4,
    "qwen4_moe_text": _QWEN4,
    "zaya": {"num_experts_per_tok": 1},
}

# How far attention looks, in tokens or in groups of them. A config takes those that it has.
PAST_SPANS = 70  # tokens, which pass each of them several times
SPANS = {
    "sliding_window": 11,
    "sliding_window_size": 11,
    "attention_chunk_size": 11,
    "rel_extent": 7,
    "index_topk": 6,
    "index_pool_size": 16,
    "index_compression": 4,
    "index_num_local_tokens": 2,
    "index_num_sink_tokens": 1,
    "index_block_size": 4,
    "index_topk_blocks": 3,
    "indexer_budget": 12,
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
# The layers that use a span, where the default config has none, and sizes that keep indexers small but free of ties.
_SPARSE_LAYERS = {
    "dots1": _SLIDING,
    "dots3_note_text": {"layer_types": ["indexed_attention", "sliding_attention"] * 2}
    | {"per_layer_config": {layer: {"kv_lora_rank": 64, "head_dim": 48} for layer in (1, 3)}},
    "glm_moe_dsa": {"indexer_types": ["full", "shared", "full", "full"]},
    "laguna": _SLIDING,
    "mellum": _SLIDING,
    "minimax_m3_vl_text": {"sparse_attention_config": {"sparse_attention_freq": [1, 0] * 2}, "index_n_heads": 2},
    "nemotron_h": {"mamba_num_heads": 8, "ssm_state_size": 16, "moe_shared_expert_intermediate_size": 64},
    "qwen2_moe": _SLIDING | {"use_sliding_window": True},
    "qwen3_moe": {"use_sliding_window": True},
    "step3p5": _SLIDING,
    "zaya": {"layer_types": ["hybrid_sliding", "hybrid"] * 2},
}

CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def config(model_type, **overrides):
    kind = CONFIG_MAPPING[model_type]
    defaults = kind().to_dict()
    sizes = {name: value for name, value in SIZES.items() if name in defaults}
    if "kv_lora_rank" in sizes:
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    return kind(**sizes | copy.deepcopy(SPECIAL_SIZES.get(model_type, {})) | overrides)


def sparse_config(model_type, **overrides):
    """With every window, indexer and compressor that the model can have, at the short `SPANS`."""
    defaults = CONFIG_MAPPING[model_type]().to_dict()
    spans = {name: value for name, value in SPANS.items() if name in defaults}
    if model_type in ("nemotron_h", "qwen3_omni_moe_text", "qwen3_vl_moe_text"):  # no layer reads their window
        del spans["sliding_window"]
    return config(model_type, **copy.deepcopy(spans | _SPARSE_LAYERS.get(model_type, {})) | overrides)


def stock(model_config, build=causal_lm):
    """Every weight is random, so that none can be dropped or swapped unnoticed."""
    torch.manual_seed(0)
    model = build(copy.deepcopy(model_config), dtype=torch.float32).eval()
    constants = {name for name, _ in model.named_buffers() if not name.endswith(("bias", "layer_scalar"))}
    for name, tensor in model.state_dict().items():
        if name in constants or not tensor.is_floating_point():
            continue
        if tensor.ndim == 1 or name.endswith("bias"):
            tensor.copy_(tensor.nan_to_num().clamp(-3, 3) + 0.1 * torch.randn_like(tensor))
        else:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
    for module in model.modules():  # Gemma-4 has learnt these scales, which other models have as constants
        if type(module).__name__ == "Gemma4TextAttention" and not module.is_kv_shared_layer:
            module.k_norm.weight.data *= module.head_dim**-0.5
        if type(module).__name__ == "Gemma4TextRouter":
            module.scale.data /= module.scalar_root_size
    if prepare := getattr(
        import_module("tests.support.family_cases").OWN.get(model.config.model_type), "prepare", None
    ):
        prepare(model)
    return model


def with_shuffled_indexers(model):
    """A copy that selects other tokens. Its logits are the model's as long as the context fits the top-k budget."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if ".indexer." in name and tensor.ndim > 1:
            tensor.copy_(tensor[torch.randperm(len(tensor), generator=generator)])
    return model


def multimodal(model_type, text_config, **overrides):
    """The stock multimodal model around that text model. Of its towers, only the norms' weights exist."""
    model_config = config_around(text_config, model_type)
    for tower in filter(None, (getattr(model_config, name) for name in model_config.sub_configs)):
        for name in vars(tower).keys() & {"text_hidden_size", "out_hidden_size", "adapter_out_dim"}:
            setattr(tower, name, text_config.hidden_size)
    model_config.update({"tie_word_embeddings": getattr(text_config, "tie_word_embeddings", False)} | overrides)
    return stock(model_config, _without_towers)


def _without_towers(model_config, **options):
    with torch.device("meta"):
        model = AutoModelForMultimodalLM.from_config(model_config, **options)
    text = model.config.get_text_config()
    key, part = next(each for each in model.named_modules() if vars(each[1]).get("config") is text)
    model.set_submodule(key, type(part)(text))
    for key, module in model.named_modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor.is_meta:
                is_kept = (tensor.ndim == 1 and "norm" in key) or key.rpartition(".")[2] == "lm_head"
                setattr(module, name, torch.nn.Parameter(torch.ones(tensor.shape)) if is_kept else None)
    model.tie_weights()
    return model


def empty(model_config, **options):
    with torch.device("meta"):
        return causal_lm(copy.deepcopy(model_config), **options)


def tokenizer():
    tokens = ["<|pad|>", "<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"<{number}>" for number in range(len(tokens), VOCABULARY)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    specials = dict(zip(("pad_token", "bos_token", "eos_token"), tokens, strict=False))
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE, **specials)


@dataclass
class Saved:
    stock: object
    folder: Path

    def empty(self, **options):
        return empty(AutoConfig.from_pretrained(self.folder), **options)


def saved(model_type, folder, with_tokenizer=False, is_sparse=False, **overrides):
    model = stock((sparse_config if is_sparse else config)(model_type, **overrides))
    if with_tokenizer:  # for `chat` and `serve`, which would sample
        model.generation_config.do_sample = False
    model.save_pretrained(folder)
    if with_tokenizer:
        tokenizer().save_pretrained(folder)
    return Saved(model, folder)


def ids(length=24, batch=1):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(length))


@torch.no_grad()
def logits(model, input_ids=None):
    return model(ids() if input_ids is None else input_ids).logits


def relative_errors(actual, expected):
    """One for each position."""
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


def relative_error(actual, expected):
    """The median over positions, because rounding may decide a routing near-tie either way."""
    return relative_errors(actual, expected).median().item()


def assert_same_logits(model, reference):
    """For float weights, where only the order of fp32 sums differs."""
    torch.testing.assert_close(logits(model), logits(reference), atol=1e-4, rtol=1e-4)
