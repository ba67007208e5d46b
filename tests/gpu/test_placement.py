"""How the planner fills the GPUs, and what it says when they are too small."""

import json
import re
from pathlib import Path

import pytest
import torch

from ktransformers import KTransformersError, load_config
from ktransformers.cli.main import main
from ktransformers.errors import KTransformersWarning
from ktransformers.kernels.devices import CPU
from ktransformers.optimize.optimize import plan_model, plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.optimize.rules.rule_file import SHIPPED
from tests.gpu.support.models import assert_matches, loaded, saved_in_bf16
from tests.optimize.test_rules import EXPERTS, rule
from tests.support import sparse, tiny

EXPERT_BYTES = 3 * 32 * 64 * 4  # in each layer
TOKEN_BYTES = 2 * 2 * 16 * 2  # likewise
EXPERTS_IN_RAM = rule("name: 'experts$'", EXPERTS, "generate_op: KExpertsCPU")


@pytest.fixture
def free(monkeypatch):
    """Sets each GPU's free bytes."""

    def set_free(gpus, *sizes):
        by_gpu = dict(zip(gpus, sizes, strict=True))
        monkeypatch.setattr(type(gpus[0]), "free_memory", lambda self: by_gpu.get(self, 0))

    return set_free


def planned(saved, rules=None, **options):
    plan = plan_model(tiny.empty(load_config(saved.folder)), rules, None, Options(**options))
    plan.check_memory()
    return plan


def layer_devices(plan):
    return list(plan.tiers.devices.values())


def test_experts_take_what_the_weights_and_the_cache_leave(gpu, moe, free):
    base = planned(moe, device="cuda", gpu_experts=0).budgets[gpu.device]
    assert (base.experts, base.cache) == (0, 512 * tiny.LAYERS * TOKEN_BYTES)  # the model's whole context
    for spare, kept in ((0, 0), (3.5, 3), (100, 8)):
        free([gpu], base.total + int(spare * tiny.LAYERS * EXPERT_BYTES))
        plan = planned(moe, device="cuda")
        experts = plan.placements["model.layers.2.mlp.experts"]
        assert len(experts.gpu_experts.ids) == kept
        assert (experts.device, experts.op) == ((gpu.device, "KExpertsMarlin") if kept == 8 else (CPU, "KExpertsCPU"))
        assert plan.budgets[gpu.device].experts == kept * tiny.LAYERS * EXPERT_BYTES


@pytest.mark.full
def test_a_rule_that_names_the_op_is_kept_to(gpu, moe, rules):
    text = rule("name: 'experts$', layers: 0", EXPERTS, "generate_op: KExpertsMarlin")
    path = rules(text + rule("name: 'experts$'", EXPERTS, "generate_op: KExpertsCPU"))
    plan = planned(moe, path, device="cuda")
    assert [len(plan.placements[f"model.layers.{i}.mlp.experts"].gpu_experts.ids) for i in range(4)] == [8, 0, 0, 0]
    assert_matches(loaded(moe, path, device="cuda"), moe.stock, (6, 1, 1, 1))


@pytest.mark.parametrize(
    ("options", "lacking", "advice"),
    [
        ({"gpu_experts": 5}, 1.5 * tiny.LAYERS * EXPERT_BYTES, "gpu_experts=3"),
        ({"max_context": 100_000, "gpu_experts": 0}, 5e7, r"max_context=\d+"),
        ({"gpu_experts": 0}, 1e9, 'device="cpu"'),
    ],
)
def test_too_little_memory_is_refused_with_the_option_that_fits(gpu, moe, free, options, lacking, advice, no_reads):
    free([gpu], planned(moe, device="cuda", **options).budgets[gpu.device].total - int(lacking))
    figures = r"needs [\d.]+ GB of memory on \w+:0, and [\d.]+ [MG]B is available: .* for weights, .* for experts"
    with pytest.raises(KTransformersError, match=f"{figures}.*{advice}") as refusal:
        loaded(moe, device="cuda", **options)
    name, value = re.search(r'(?:fits|runs) with (\w+)=("?\w+"?)', str(refusal.value)).groups()
    planned(moe, **{"device": "cuda"} | options | {name: json.loads(value)})


def test_the_plan_command_shows_the_budget(gpu, moe, capsys):
    with pytest.raises(SystemExit) as exit:
        main(["plan", str(moe.folder), "--device", "cuda", "--gpu-experts", "2", "--max-context", "100"])
    output = capsys.readouterr().out
    assert exit.value.code == 0 and f"cpu, 2 on {gpu.device}" in output and "kB for 128 tokens" in output
    assert f"Layers 0-3 run natively: every module has a step on {gpu.device}" in output


def test_deepseek_v3_fits_24_gb_with_a_context_of_32k(gpu, free, tmp_path, no_reads):
    free([gpu], 23_500_000_000)
    _, plan = plan_pretrained(sparse.write_deepseek_v3(tmp_path / "v3.gguf"), None, "DeepSeek-V3-Chat", Options())
    budget = plan.budgets[gpu.device]
    assert budget.fits and budget.cache == 32768 * 61 * (512 + 64) * 2
    assert layer_devices(plan) == [gpu.device] * 61


@pytest.mark.full
def test_several_gpus_split_the_layers_by_their_room(two_gpus, moe, free, captures):
    first, second = (gpu.device for gpu in two_gpus)
    for sizes, devices in (
        ((9, 9), [first] * 2 + [second] * 2),
        ((4, 10), [first] + [second] * 3),
        ((9, 1), [first] * 4),
    ):
        free(two_gpus, *(size << 30 for size in sizes))
        assert layer_devices(planned(moe)) == devices

    free(two_gpus, 9 << 30, 9 << 30)
    model = loaded(moe, gpu_experts=2, quantize="q8_0")
    captures.clear()
    assert_matches(model, moe.stock, (6, 1, 1, 1))
    assert captures == [3, 3]
    assert_matches(loaded(moe, gpu_experts=2, fuse=False), moe.stock, (6, 1, 1, 1))


@pytest.mark.full
def test_the_rule_file_for_two_gpus(two_gpus, rules, tmp_path, launched):
    saved = saved_in_bf16(tiny.config("deepseek_v3", num_hidden_layers=31), tmp_path / "deep")
    devices = [gpu.device for gpu in two_gpus]
    assert layer_devices(planned(saved, "DeepSeek-V3-Chat-multi-gpu")) == [devices[0]] * 30 + [devices[1]]

    saved = saved_in_bf16(tiny.config("deepseek_v3", num_hidden_layers=2), tmp_path / "shallow")
    model = loaded(saved, rules((SHIPPED / "DeepSeek-V3-Chat-multi-gpu.yaml").read_text().replace("30:", "1:")))
    assert [layer.self_attn.o_proj.weight.device for layer in model.model.layers] == devices
    for name, module in saved.stock.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = model.get_submodule(name).weight.float().cpu()
    assert_matches(model, saved.stock, (6, 1, 1, 1))


@pytest.mark.full
def test_a_transfer_map_can_leave_layers_on_the_cpu(gpu, moe, rules):
    path = rules(EXPERTS_IN_RAM + rule("name: ^model$", "default", "transfer_map: {2: cpu}"))
    assert layer_devices(planned(moe, path)) == [gpu.device] * 2 + [CPU] * 2
    assert_matches(loaded(moe, path), moe.stock, (6, 1, 1, 1))


@pytest.mark.parametrize("value", ["cuda", "{first: cuda}", "{1: tpu}", "{1: 'cuda:7'}"])
def test_a_bad_transfer_map_is_named(moe, rules, value):
    with pytest.raises(KTransformersError, match=r"rule.yaml:\d+: transfer_map: "):
        planned(moe, rules(rule("name: ^model$", "default", f"transfer_map: {value}")))


@pytest.mark.full
def test_prefill_device_says_where_long_prompts_run(qwen, rules, launched):
    text = rule("name: 'experts$'", EXPERTS, "generate_op: KExpertsCPU, prefill_device: cpu")
    model = loaded(qwen, rules(text), device="cuda", gpu_prefill_threshold=8)
    launched.clear()
    assert_matches(model, qwen.stock, (9,))
    assert "product_kernel" not in launched

    text = rule("name: 'experts$'", EXPERTS, "prefill_device: cuda, generate_op: KExpertsCPU")
    text += rule("name: q_proj", kwargs="generate_device: cpu, prefill_device: cuda")
    model = loaded(qwen, rules(text + rule("name: ''", "default", "generate_device: cpu")), gpu_prefill_threshold=8)
    assert model.device == CPU
    for length, products in ((9, 2 * (3 + 1)), (7, 0)):
        assert_matches(model, qwen.stock, (length,))
        launched.clear()
        tiny.logits(model, tiny.ids(length))
        assert launched["product_kernel"] == products

    with pytest.warns(KTransformersWarning, match="prefill_device has no effect on model.layers.0.self_attn.q_proj"):
        planned(qwen, rules(rule("name: q_proj", kwargs="generate_device: cuda, prefill_device: cpu")))


def test_rules_for_the_cpu_leave_the_gpu_alone(qwen):
    plan = planned(qwen, Path(__file__).parents[2] / "examples/rule.yaml")
    assert not plan.budgets and layer_devices(plan) == [CPU] * 2


def test_layers_that_run_as_modules_get_room_for_a_whole_prompt(gpu, qwen):
    fused, unfused = (planned(qwen, device="cuda", max_context=10**5, fuse=fuse) for fuse in (True, False))
    assert unfused.budgets[gpu.device].working > fused.budgets[gpu.device].working + 10**8


def test_out_device_is_where_a_result_goes(gpu, qwen, rules):
    model = loaded(qwen, rules(EXPERTS_IN_RAM + rule("name: lm_head", kwargs="out_device: cpu")), device="cuda")
    assert (model.lm_head.weight.device, tiny.logits(model, tiny.ids(2)).device) == (gpu.device, CPU)


class TestAnOldGpu:
    @pytest.fixture(autouse=True)
    def turing(self, gpu, monkeypatch):
        monkeypatch.setattr("ktransformers.kernels.devices._installed", lambda: [gpu])
        monkeypatch.setattr(gpu, "capability", (7, 5))

    def test_is_left_alone_with_one_warning(self, qwen):
        with pytest.warns(KTransformersWarning, match="is not used: its compute capability is 7.5") as warnings:
            model = loaded(qwen)
        assert len(warnings) == 1
        tiny.assert_same_logits(model, qwen.stock)

    def test_runs_the_stock_modules_if_it_is_named(self, qwen, launched):
        with pytest.warns(KTransformersWarning, match="It runs the stock modules") as warnings:
            model = loaded(qwen, device="cuda")
        assert_matches(model, qwen.stock)
        assert len(warnings) == 1 and not launched

    def test_refuses_an_op_that_is_named(self, qwen):
        with pytest.raises(KTransformersError, match="KLinearMarlin cannot run on"):
            planned(qwen, "Qwen3-MoE")
