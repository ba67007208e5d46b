"""Rule files that were written for KTransformers."""

import json
from importlib import import_module
from pathlib import Path

import pytest
from torch import nn

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.cli.main import main
from ktransformers.errors import KTransformersWarning
from ktransformers.legacy.models import stock_class
from ktransformers.optimize.optimize import apply_plan, plan_model
from ktransformers.optimize.options import Options
from tests.optimize.test_rules import EXPERTS, LINEAR, WRAPPER, rule
from tests.support import tiny

FILES = Path(__file__).parents[1] / "fixtures/legacy_rules"
THEIRS = "ktransformers.operators"
MODEL_RULE = rule("name: ^model$", f"{THEIRS}.models.KQwen2MoeModel")


def planned(saved, path, **options):
    return plan_model(saved.empty(), path, None, Options(device="cpu", **options))


def what_runs(plan):
    return {key: (each.operator, each.op, each.tensors) for key, each in plan.placements.items()}


@pytest.mark.parametrize("path", sorted(FILES.iterdir()), ids=lambda path: path.stem)
def test_a_file_gives_the_stock_logits_and_runs_what_the_default_rules_run(path, tmp_path):
    saved = tiny.saved(path.stem.partition("-")[0], tmp_path, num_hidden_layers=2)
    model = saved.empty()
    plan = plan_model(model, path, None, Options(device="cpu"))
    assert plan.tiers.obstacles == (None, None)
    assert what_runs(plan) == what_runs(planned(saved, None))
    tiny.assert_same_logits(apply_plan(model, plan, model.config), saved.stock)  # so nothing was rounded


def test_old_classes_and_paths_match_todays_modules(tmp_path):
    def lines(saved, name, *keys):
        placements = planned(saved, FILES / name).placements
        return [placements[f"model.{key}"].rule.line for key in keys]

    mixtral = tiny.saved("mixtral", tmp_path / "mixtral", num_hidden_layers=1)
    assert lines(mixtral, "mixtral.yaml", "rotary_emb", "layers.0.mlp", "layers.0.mlp.experts") == [2, 6, 8]
    deepseek = tiny.saved("deepseek_v2", tmp_path / "deepseek", num_hidden_layers=2)
    assert lines(deepseek, "deepseek_v2-two-gpus.yaml", "rotary_emb", "layers.1.mlp") == [9, 28]


def test_a_model_that_still_has_an_old_path_keeps_it(tmp_path, rules):
    saved = tiny.saved("granitemoe", tmp_path, num_hidden_layers=1)
    plan = planned(saved, rules(rule("name: block_sparse_moe.experts$", EXPERTS)))
    assert plan.placements["model.layers.0.block_sparse_moe.experts"].op == "KExpertsCPU"
    assert not plan.rule_file.rules[0].translations


@pytest.mark.parametrize(
    ("theirs", "stock"),
    [
        ("deepseek.MoEGate", "DeepseekV2TopkRouter"),
        ("deepseek.DeepseekV2FlashAttention2", "DeepseekV2Attention"),
        ("deepseek_v3.DeepseekV3YarnRotaryEmbedding", "DeepseekV3RotaryEmbedding"),
        ("mixtral.MixtralSdpaAttention", "MixtralAttention"),
    ],
)
def test_renamed_classes_exist(theirs, stock):
    module, _, name = stock_class(f"ktransformers.models.modeling_{theirs}").rpartition(".")
    assert getattr(import_module(module), name).__name__ == stock


def test_plan_shows_each_translation(moe, capsys, no_reads):
    def run(*more):
        with pytest.raises(SystemExit):
            main(["plan", str(moe.folder), "--rules", str(FILES / "qwen3_moe-serve.yaml"), "--device", "cpu", *more])
        return capsys.readouterr().out

    entries = json.loads(run("--json"))["translations"]
    found = {(each["rule"], each["key"], each["old"].rpartition(".")[2]): each["new"] for each in entries}
    assert found.items() >= {
        (3, "replace.class", "KQwen3MoeAttention"): "default",
        (4, "match.class", "Qwen3MoeRMSNorm"): "transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeRMSNorm",
        (6, "replace.class", "KTransformersExpertsV2"): EXPERTS,
        (6, "kwargs.backend", "AMXBF16"): None,
        (7, "kwargs.generate_op", "VLinearMarlin"): "KLinearMarlin",
        (7, "kwargs.generate_op", "KLinearMarlin"): "KLinearCPUInfer",
        (None, "replace.class", "default"): f"{THEIRS}.embedding.KTransformersEmbedding",
    }.items()  # fmt: skip
    shown = [" ".join(line.split()) for line in run().partition("Translated:\n")[2].partition("\n\n")[0].splitlines()]
    assert len(shown) == len(entries) == len(found)
    assert "7 (line 19) kwargs.generate_op: VLinearMarlin -> KLinearMarlin" in shown
    assert any(line.endswith("KQwen3MoeAttention -> default (the stock module is already right)") for line in shown)
    assert any(line.startswith("6 (line 14) kwargs.backend: AMXBF16 is ignored (") for line in shown)


def test_only_quantize_rounds_on_the_cpu(moe):
    plan = planned(moe, FILES / "qwen3_moe-serve.yaml", quantize="q8_0")
    assert what_runs(plan) == what_runs(planned(moe, None, quantize="q8_0"))


@pytest.mark.parametrize(
    ("kwargs", "op"),
    [
        ("Generate_Op: vlinearmarlin", "KLinearMarlin"),
        ("generate_op: KLinearMarlin, num_bits: 4", "KLinearMarlin"),
        ("generate_op: VLinearMarlin, num_bits: 8", None),
        ("generate_op: KLinearQ8", None),
    ],
)
def test_no_op_rounds_to_fewer_bits_than_theirs(moe, rules, kwargs, op):
    text = rule("name: q_proj", kwargs=kwargs).replace("kwargs: ", "kwargs: &shared ")
    text += f"- {{match: {{name: k_proj}}, replace: {{class: {LINEAR}, kwargs: *shared}}}}"
    first, second = planned(moe, rules(text)).rule_file.rules
    assert first.kwargs.get("generate_op") == op
    assert (first.kwargs, first.translations) == (second.kwargs, second.translations)


def test_what_is_left_stock_stays_so_beside_a_users_operator_or_in_our_own_files(moe, rules):
    own = rule("name: layers.0.self_attn$", "tests.legacy.test_legacy_scripts.Recording", "backend: mine, stride: 2")
    model = optimize_and_load_gguf(moe.empty(), rules(MODEL_RULE + own))
    assert type(model.lm_head) is nn.Linear
    assert model.model.layers[0].self_attn.kwargs.items() >= {"backend": "mine", "stride": 2}.items()
    assert planned(moe, rules(rule("name: lm_head", "default"))).placements["lm_head"].operator is None

    closed = rule("name: layers.0.self_attn$", WRAPPER, more="recursive: false")
    placements = planned(moe, rules(MODEL_RULE + closed)).placements
    assert [placements[f"model.layers.{layer}.self_attn.q_proj"].op for layer in (0, 1)] == [None, "KLinearCPUInfer"]


def test_a_rule_that_would_do_something_still_warns_if_it_matches_nothing(moe, rules):
    with pytest.warns(KTransformersWarning, match=r"rule\.yaml:1: the rule matches nothing"):
        planned(moe, rules(rule("name: exprets", f"{EXPERTS}V2")))


@pytest.mark.parametrize(
    ("operator", "kwarg", "line", "words"),
    [
        ("ascend.ascend_linear.KTransformersLinearW8A8A2", "", 4, rf"rule 2: .*Ascend.* Use {LINEAR}\."),
        ("ascend.ascend_experts.KTransformersExpertsW8A8", "", 4, rf"rule 2: .*Ascend.* Use {EXPERTS}\."),
        ("ascend.ascend_attention.KDeepseekV2AttentionW8A8A2", "", 4, f"rule 2: .* Use {THEIRS}.attention.KDeepseekV2"),
        ("ascend.ascend_experts.KDeepseekV3MoEW8A8", "", 4, "rule 2: .*Ascend.* Use `class: default`"),
        ("gate.KMoEGateIPEXLLM", "", 4, "rule 2: .*XPU.* Use `class: default`"),
        ("attention.KLlamaAttention", "", 4, "rule 2: .*sparse long-context mode.* Use `class: default`"),
        ("linear.KTransformersLinear", "prefill_op: KLinearIPEXLLM", 6, "rule 2: .*XPU.* Use KLinearCPUInfer"),
        ("experts.KTransformersExperts", "generate_op: KExpertsCPUW8A8", 6, "rule 2: .*Ascend.* Use KExpertsCPU"),
        ("gate.KMoEGate", "generate_device: XPU:0", 6, "rule 2: XPU:0 is for Intel XPUs.* Use cpu, cuda or auto"),
        ("models.KQwen2MoeModel", "transfer_map: {2: 'npu:1'}", 6, "rule 2: npu:1 is for Ascend NPUs"),
        ("experts.KTransformersExpertsV2", "backend: AMXInt9", 6, "rule 2: .*Did you mean 'AMXInt8'"),
        ("experts.KTransformersExpertsV2", "backend: [a]", 6, "rule 2: unknown backend"),
        ("RoPE.YarnRotaryEmbeding", "", 4, f".*Did you mean '{THEIRS}.RoPE.YarnRotaryEmbedding'"),
        ("gate.KMoEGate", "generate_devcie: cpu", 6, ".*Did you mean 'generate_device'"),
    ],
)
def test_what_is_not_supported_is_named_with_its_rule_and_line(moe, rules, no_reads, operator, kwarg, line, words):
    text = f"- match: {{name: x}}\n  replace:\n    class: {THEIRS}.{operator}\n    kwargs:\n      {kwarg}\n"
    with pytest.raises(KTransformersError, match=rf"rule\.yaml:{line}: {words}"):
        planned(moe, rules(MODEL_RULE + text))
