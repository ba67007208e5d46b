"""What rule files mean, and how their mistakes are reported."""

import codecs
import os

import pytest
from torch import nn

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.errors import KTransformersWarning
from ktransformers.operators.base_operator import BaseInjectedModule
from ktransformers.optimize.rules.rule_file import load_rules
from tests.support import tiny

LINEAR = "ktransformers.operators.linear.KTransformersLinear"
EXPERTS = "ktransformers.operators.experts.KTransformersExperts"
WRAPPER = "ktransformers.operators.base_operator.BaseInjectedModule"

GOOD = f"""\
# Füße
- match:
    name: 'q_proj$'
    class: torch.nn.Linear
    layers: 0-1
  replace:
    class: {LINEAR}
    kwargs:
      generate_op: KLinearTorch
      generate_device: cpu
  recursive: false
"""
GOOD_KEYS = {f"model.layers.{layer}.self_attn.q_proj" for layer in (0, 1)}


def rule(match, operator=LINEAR, kwargs="", more=""):
    return f"- {{match: {{{match}}}, replace: {{class: {operator}, kwargs: {{{kwargs}}}}}, {more}}}\n"


def operators(model):
    return {module.key: module for module in model.modules() if isinstance(module, BaseInjectedModule)}


@pytest.fixture
def apply(moe, rules):
    """The operators that a rule file gives. Whatever it says, the logits must stay the stock model's."""

    def run(text, **options):
        model = optimize_and_load_gguf(moe.empty(), rules(text), **options)
        tiny.assert_same_logits(model, moe.stock)
        return operators(model)

    return run


def test_the_first_match_wins_and_default_keeps_a_module(apply):
    found = apply(
        rule("name: q_proj", "default")
        + rule("name: k_proj", kwargs="generate_op: KLinearTorch, prefill_op: None")
        + rule("class: torch.nn.Linear", kwargs="generate_device: auto, prefill_op: KLinearTorch")
    )
    ops = {key.rpartition(".")[2]: operator.generate_op for key, operator in found.items()}
    assert ops == {"k_proj": "KLinearTorch"} | dict.fromkeys(["v_proj", "o_proj", "lm_head"], "KLinearCPUInfer")


def test_name_is_searched_for_and_all_conditions_must_hold(apply):
    assert set(apply(rule("name: 'layers.2', class: torch.nn.Linear"))) == {
        f"model.layers.2.self_attn.{letter}_proj" for letter in "qkvo"
    }


@pytest.mark.parametrize(
    ("layers", "expected"),
    [("2", [2]), ("0", [0]), ("'0-2'", [0, 1, 2]), ("2-", [2, 3]), ("'0, 2-99'", [0, 2, 3]), ("[1, 2-3]", [1, 2, 3])],
)
def test_layers(apply, layers, expected):
    found = apply(rule(f"name: 'experts$', layers: {layers}", EXPERTS))
    assert list(found) == [f"model.layers.{layer}.mlp.experts" for layer in expected]


def test_children_of_replaced_modules_are_injected_unless_the_rule_is_not_recursive(apply):
    found = apply(
        rule(r"name: '[01]\.self_attn$'", WRAPPER, more="recursive: false")
        + rule(r"name: '2\.self_attn$'", WRAPPER)
        + rule(r"name: 'layers\.3$'", "default", more="recursive: False")
        + rule("name: q_proj")
    )
    assert set(found) == {*(f"model.layers.{n}.self_attn" for n in range(3)), "model.layers.2.self_attn.q_proj"}
    assert type(found["model.layers.0.self_attn"].q_proj) is nn.Linear


@pytest.mark.parametrize(
    "content",
    [
        GOOD.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + GOOD.encode(),
        GOOD.encode("utf-16"),
        GOOD.encode("cp1252"),
        GOOD.replace(" ", "\xa0").encode(),
        GOOD.replace("match", "Match").replace("cpu", "CPU").replace("KLinearTorch", "klineartorch").encode(),
        GOOD.replace("generate_op:", "<<: {generate_op: KLinearCPUInfer}\n      generate_op:").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "cp1252", "no-break spaces", "letter case", "merge key"],
)
def test_files_as_people_save_them(apply, content):
    assert {key: operator.generate_op for key, operator in apply(content).items()} == dict.fromkeys(
        GOOD_KEYS, "KLinearTorch"
    )


def test_the_mapping_form_names_weights_relative_to_the_rule_file(moe, rules, tmp_path):
    path = rules(f"weights: {os.path.relpath(moe.folder, tmp_path)}\nrules:\n{GOOD}")
    model = optimize_and_load_gguf(tiny.empty(moe.stock.config), path)
    assert set(operators(model)) == GOOD_KEYS
    tiny.assert_same_logits(model, moe.stock)
    optimize_and_load_gguf(moe.empty(), rules(f"weights: nowhere.gguf\nrules:\n{GOOD}"), moe.folder)


def test_a_bare_name_finds_a_shipped_file_unless_there_is_a_local_one(moe, rules, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("reference", "Reference.YAML"):
        assert optimize_and_load_gguf(moe.empty(), name).lm_head.generate_op == "KLinearTorch"
    rules(GOOD, "reference.yaml")
    assert set(operators(optimize_and_load_gguf(moe.empty(), "reference.yaml"))) == GOOD_KEYS
    with pytest.raises(KTransformersError, match=r"Did you mean 'default\.yaml'"):
        optimize_and_load_gguf(moe.empty(), "defualt.yaml")
    with pytest.raises(KTransformersError, match="No such file"):
        optimize_and_load_gguf(moe.empty(), "./default.yaml")


def test_kimi_k2_names_deepseeks_rules():
    assert load_rules("kimi-k2").path.name == load_rules("Kimi-K2.yaml").path.name == "DeepSeek-V3-Chat.yaml"


def test_weights_with_a_tag_are_relative_to_the_rule_file_too(moe, rules, tmp_path):
    (tmp_path / "models/gguf").mkdir(parents=True)
    with pytest.raises(KTransformersError, match=f"{tmp_path}/models/gguf holds no .gguf file, so :Q4_K_M selects"):
        optimize_and_load_gguf(moe.empty(), rules(f"weights: models/gguf:Q4_K_M\nrules:\n{GOOD}"))


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("    class: torch", "   class: torch", 4, "broken YAML"),
        ("    layers", "\tlayers", 5, "broken YAML"),
        ("'q_proj$'", r'"\.q_proj$"', 3, "single quotes"),
        ("0-1", "!!python/object/apply:os.getpid []", 5, "broken YAML"),
        ("  recursive: false", "  match: {name: x}", 11, "'match' is given twice"),
        ("- match", "- mach", 2, "Did you mean 'match'"),
        ("name:", "nmae:", 3, "Did you mean 'name'"),
        ("kwargs:", "kwarg:", 8, "Did you mean 'kwargs'"),
        ("recursive", "recursiv", 11, "Did you mean 'recursive'"),
        ("  recursive", "    recursive", 11, "unknown key under `replace` 'recursive'"),
        ("false", "maybe", 11, "expected true or false"),
        ("nn.Linear", "nn.Linaer", 4, "Did you mean 'torch.nn.Linear'"),
        ("torch.nn.Linear", "Linear", 4, "Did you mean 'torch.nn.Linear'"),
        ("torch.nn.Linear", "torch.relu", 4, "not a class"),
        ("torch.nn.Linear", "torch.classes.a.B", 4, "importing torch.classes.a.B failed"),
        ("KTransformersLinear", "KTransformerLinear", 7, f"Did you mean '{LINEAR}'"),
        ("operators.linear", "operator.linear", 7, f"Did you mean '{LINEAR}'"),
        ("operators.linear", "operators.experts", 7, f"Did you mean '{LINEAR}'"),
        (LINEAR, "defualt", 7, "Did you mean 'default'"),
        (LINEAR, "nowhere.Operator", 7, "No module 'nowhere'"),
        (LINEAR, "torch.nn.Linear", 7, "does not subclass BaseInjectedModule"),
        ("KLinearTorch", "KLinearTroch", 9, "Did you mean 'KLinearTorch'"),
        ("KLinearTorch", "KExpertsCPU", 9, "Choose from: KLinearCPUInfer, KLinearFP8, "),
        ("generate_op", "generate_opp", 9, "Did you mean 'generate_op'"),
        ("generate_op", "orig_module", 9, "unknown kwarg"),
        (LINEAR, "default", 9, "unknown kwarg of `class: default` 'generate_op'"),
        ("device: cpu", "device: cdua", 10, "Did you mean 'cuda'"),
        ("device: cpu", "device: cuda:63", 10, 'default_device="cpu"'),
        ("generate_device: cpu", "prefill_device: cuda:63", 10, 'default_device="cpu"'),
        ("q_proj$", "q_proj(", 3, "not a valid regular expression"),
        ("'q_proj$'", "[a, b]", 3, "expected text"),
        ("0-1", "3-1", 5, "not a set of layers"),
        ("0-1", "-1", 5, "not a set of layers"),
        ("0-1", "true", 5, "not a set of layers"),
        (
            f"{LINEAR}\n    kwargs:\n      generate_op: KLinearTorch",
            f"{EXPERTS}\n    kwargs:",
            2,
            "cannot replace model.layers.0.self_attn.q_proj, a Linear",
        ),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(moe, rules, no_reads, old, new, line, words):
    path, model = rules(GOOD.replace(old, new)), moe.empty()
    with pytest.raises(KTransformersError) as error:
        optimize_and_load_gguf(model, path)
    assert str(error.value).startswith(f"{path}:{line}: ")
    assert words in str(error.value)
    assert not operators(model)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "expected a list of rules"),
        ("- just text", "rule 1 is 'just text'"),
        ("- match: {name: x}", "has no `replace`"),
        ("- {match: {}, replace: {}}", "`match` needs a `name`"),
        ("- {match: x, replace: {}}", "must hold indented"),
        ("match: {name: x}\nreplace: {}", "start each with '- match:'"),
        ("rule: []", "Did you mean 'rules'"),
        ("[" * 5000, "broken YAML"),
        ("- \0", "broken YAML"),
        ("- !!bool x", "broken YAML"),
        (rule("class: typing.Any"), "class"),
        (
            rule("name: x", "ktransformers.operators.embedding.KTransformersEmbedding", "generate_op: X"),
            "KEmbeddingCPU",
        ),
        ("GGUF\3\0\0\0", "holds weights, not rules"),
        (rule("name: 'layers$'", WRAPPER), "a ModuleList"),
    ],
    ids=lambda text: repr(text[:20]),
)
def test_files_of_the_wrong_form(moe, rules, no_reads, text, words):
    with pytest.raises(KTransformersError, match=r"rule\.yaml") as error:
        optimize_and_load_gguf(moe.empty(), rules(text))
    assert words in str(error.value)


def test_default_device_cpu_sends_every_device_to_the_cpu(apply):
    kwargs = "generate_device: 'cuda:63', prefill_device: cuda, out_device: cuda, generate_op: KExpertsCPU"
    found = apply(rule("name: 'experts$'", EXPERTS, kwargs), default_device="cpu")
    assert {(operator.generate_device, operator.prefill_device) for operator in found.values()} == {("cpu", "cpu")}


def test_a_rule_that_matches_nothing_warns(apply):
    with pytest.warns(KTransformersWarning) as caught:
        apply(rule("class: torch.nn.Linear") + rule("name: q_porj") + rule("name: q_proj"))
    unmatched, shadowed = (str(warning.message) for warning in caught)
    assert "rule.yaml:2: the rule matches nothing in Qwen3MoeForCausalLM" in unmatched
    assert "rule.yaml:3: the rule matches nothing that is left: the rule on line 1 takes" in shadowed
