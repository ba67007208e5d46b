"""Every model on the common experts interface, and some that are not, from safetensors under the default rules."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ktransformers import load_config, optimize_and_load_gguf
from ktransformers.families import all_families
from ktransformers.operators.experts import KTransformersExperts
from tests.support import tiny

MANUAL = (Path(__file__).parents[2] / "docs/models.md").read_text()

# Between them: both routers' paths, biases, transposed and ungated experts, a learned activation, and converters.
REPRESENTATIVE = {"deepseek_v3", "ergo", "gpt_oss", "granitemoe", "inkling2_text", "lara_mini", "mixtral", "nemotron_h"}


def uses_common_experts(model_type):
    folder = Path(transformers.__file__).parent / "models" / model_type_to_module_name(model_type)
    return any("@use_experts_implementation" in file.read_text() for file in folder.glob("modeling_*.py"))


MODEL_TYPES = [
    pytest.param(model_type, marks=() if model_type in REPRESENTATIVE else pytest.mark.full)
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    # A multimodal model's text part is listed by itself.
    if uses_common_experts(model_type) and "text_config" not in transformers.CONFIG_MAPPING[model_type].sub_configs
]


def check_against_stock(saved, rules=None):
    model = optimize_and_load_gguf(tiny.empty(load_config(saved.folder)), rules)
    assert tiny.relative_error(tiny.logits(model), tiny.logits(saved.stock)) < 1e-4
    assert not any(tensor.is_meta for tensor in [*model.parameters(), *model.buffers()])
    return model


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_moe_matches_stock(model_type, tmp_path):
    model = check_against_stock(tiny.saved(model_type, tmp_path))
    assert any(isinstance(module, KTransformersExperts) for module in model.modules())
    names = dict(model.named_parameters())
    assert not any(name.endswith(("gate_up_proj", "experts.orig_module.down_proj")) for name in names)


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
    check_against_stock(tiny.saved(model_type, tmp_path), "reference")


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
    saved = tiny.saved(model_type, tmp_path, **overrides)
    model = check_against_stock(saved)
    assert torch.equal(*(each.generate(tiny.ids(), max_new_tokens=5, do_sample=False) for each in (model, saved.stock)))
