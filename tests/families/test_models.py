"""Every model on the common experts interface, and some that are not, from safetensors under the default rules.

Their windows, indexers and compressors are short enough for the input to pass them.
"""

import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ktransformers import load_config, optimize_and_load_gguf
from ktransformers.families import all_families
from ktransformers.operators.experts import KTransformersExperts
from tests.support import tiny

MANUAL = (Path(__file__).parents[2] / "docs/models.md").read_text()

# Between them: both routers' paths, biases, transposed and ungated experts, a learned activation, and converters.
REPRESENTATIVE = {"deepseek_v3", "ergo", "gpt_oss", "granitemoe", "inkling2_text", "lara_mini", "mixtral", "nemotron_h"}
REPRESENTATIVE |= {"deepseek_v32", "deepseek_v4", "glm_moe_dsa"}  # sparse attention
IDS = tiny.ids(tiny.PAST_SPANS)
SPARSE_WEIGHT = re.compile(r"\.(indexer|compressor)\.")


def uses_common_experts(model_type):
    folder = Path(transformers.__file__).parent / "models" / model_type_to_module_name(model_type)
    return any("@use_experts_implementation" in file.read_text() for file in folder.glob("modeling_*.py"))


MODEL_TYPES = [
    pytest.param(model_type, marks=() if model_type in REPRESENTATIVE else pytest.mark.full)
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    # A multimodal model's text part is listed by itself.
    if uses_common_experts(model_type) and "text_config" not in transformers.CONFIG_MAPPING[model_type].sub_configs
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


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_moe_matches_stock(model_type, tmp_path):
    model = check_against_stock(tiny.saved(model_type, tmp_path, is_sparse=True))
    assert any(isinstance(module, KTransformersExperts) for module in model.modules())
    names = dict(model.named_parameters())
    assert not any(name.endswith(("gate_up_proj", "experts.orig_module.down_proj")) for name in names)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_that_comparison_would_notice_a_wrong_span_or_indexer_weight(model_type):
    config = tiny.sparse_config(model_type)
    model, values = tiny.stock(config), config.to_dict()
    expected = tiny.logits(model, IDS)

    for name in values.keys() & tiny.SPANS.keys() - {"compress_rates", "rel_extent"}:  # those two shape weights
        if values[name] == tiny.SPANS[name]:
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


def documented(row_start):
    """The names in the last column of the manual's table rows."""
    rows = re.findall(rf"^\| {row_start}.*\|(.*)\|$", MANUAL, re.MULTILINE)
    return {name for row in rows for name in re.findall(r"`(\w+)`", row)}


def test_the_manual_lists_what_is_swept():
    swept = {parameter.values[0] for parameter in MODEL_TYPES}
    oldest, newest = documented(r"5\.17"), documented(r"5\.[12]7")
    exact = {"5.17": oldest, "5.27": newest}.get(".".join(transformers.__version__.split(".")[:2]), swept)
    assert oldest <= swept == exact <= newest


def test_the_manual_lists_every_family():
    assert documented(r"[^|]+\| `[\w`, -]+` (?=\|)") == set(all_families())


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
