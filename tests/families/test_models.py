"""Every model with experts in the installed transformers, from safetensors under the default rules.

Their windows, indexers and compressors are short enough for the input to pass them.
"""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ktransformers import load_config, optimize_and_load_gguf
from ktransformers.operators.experts import KTransformersExperts
from tests.support import moe_models, tiny

# Between them: both routers' paths, biases, transposed and ungated experts, a learned activation, and converters.
REPRESENTATIVE = {"deepseek_v3", "ergo", "gpt_oss", "granitemoe", "inkling2_text", "lara_mini", "mixtral", "nemotron_h"}
REPRESENTATIVE |= {"deepseek_v32", "deepseek_v4", "glm_moe_dsa"}  # sparse attention
IDS = tiny.ids(tiny.PAST_SPANS)
SPARSE_WEIGHT = re.compile(r"\.(indexer|compressor)\.")


EVERY_TYPE = [
    pytest.param(model_type, marks=() if model_type in REPRESENTATIVE else pytest.mark.full)
    for model_type in moe_models.TEXT_TYPES
    if not (moe_models.IS_OLDEST and model_type in ("doge", "longcat_flash"))  # their experts are broken there
]
# Those that `AutoModelForCausalLM` builds, on the common experts interface.
MODEL_TYPES = [
    each
    for each in EVERY_TYPE
    if each.values[0] in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and each.values[0] not in moe_models.OTHER_INTERFACES
]


def agree(logits, expected):
    """At every position too, since a wrong choice of keys may show at only a few."""
    errors = tiny.relative_errors(logits, expected)
    return errors.median() < 1e-4 and errors.max() < 1e-3


def check_against_stock(saved, rules=None):
    model = optimize_and_load_gguf(tiny.empty(load_config(saved.folder)), rules)
    assert agree(tiny.logits(model, IDS), tiny.logits(saved.stock, IDS)), "the logits differ"
    assert not any(tensor.is_meta for tensor in [*model.parameters(), *model.buffers()])
    return model


@pytest.mark.parametrize("model_type", EVERY_TYPE)
def test_every_moe_matches_stock(model_type, tmp_path):
    model = check_against_stock(tiny.saved(model_type, tmp_path, is_sparse=True))
    is_ours = any(isinstance(module, KTransformersExperts) for module in model.modules())
    assert is_ours == (model_type not in moe_models.STOCK_EXPERTS)
    names = dict(model.named_parameters())
    assert not is_ours or not any(name.endswith(("gate_up_proj", "experts.orig_module.down_proj")) for name in names)


@pytest.mark.parametrize("model_type", EVERY_TYPE)
def test_that_comparison_would_notice_a_wrong_span_or_indexer_weight(model_type):
    config = tiny.sparse_config(model_type)
    model, values = tiny.stock(config), config.to_dict()
    expected = tiny.logits(model, IDS)

    for name in values.keys() & tiny.SPANS.keys() - {"compress_rates", "rel_extent"}:  # those two shape weights
        if values[name] == tiny.SPANS[name] and model_type != "unlimited_ocr_text":  # its window spares the prompt
            longer = tiny.stock(tiny.sparse_config(model_type, **{name: 2 * values[name]}))
            assert not agree(tiny.logits(longer, IDS), expected), name
    for name, weight in model.named_parameters():
        if SPARSE_WEIGHT.search(name):
            original, weight.data = weight.data, shuffled(weight.data)
            assert not agree(tiny.logits(model, IDS), expected), name
            weight.data = original


def shuffled(tensor):
    return tensor.flatten()[torch.randperm(tensor.numel())].view_as(tensor)


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4", "glm_moe_dsa"])
def test_a_checkpoint_with_shuffled_indexer_weights_fails_it(model_type, tmp_path):
    saved = tiny.saved(model_type, tmp_path, is_sparse=True)
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file({name: shuffled(each) if ".indexer." in name else each for name, each in weights.items()}, path)
    with pytest.raises(AssertionError, match="the logits differ"):
        check_against_stock(saved)


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama", "nemotron_h", "qwen3_moe"])
def test_the_reference_rules_match_stock(model_type, tmp_path):
    check_against_stock(tiny.saved(model_type, tmp_path, is_sparse=True), "reference")


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("qwen2", {"hidden_size": 72, "intermediate_size": 50}),  # biases, and widths that are no whole tiles
        ("gemma3_text", {}),  # a subclass of Embedding
        ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4}),  # Conv1D stays stock
        ("llama4_text", {"intermediate_size_mlp": 64}),  # experts of its own, and a router that subclasses Linear
    ],
)
def test_the_default_rules_suit_other_models(model_type, overrides, tmp_path):
    saved = tiny.saved(model_type, tmp_path, is_sparse=True, **overrides)
    model = check_against_stock(saved)
    assert torch.equal(*(each.generate(tiny.ids(), max_new_tokens=5, do_sample=False) for each in (model, saved.stock)))
