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
from ktransformers.optimize.optimize import apply_plan, plan_model, plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan.estimate import estimate_decode
from ktransformers.optimize.rules.rule_file import SHIPPED
from tests.gpu.support import real_shapes
from tests.gpu.support.models import assert_matches, loaded, saved_in_bf16
from tests.optimize.test_rules import EXPERTS, rule
from tests.support import sparse, tiny

EXPERT_BYTES = 3 * 32 * 64 * 4  # in each layer
TOKEN_BYTES = 2 * 2 * 16 * 2  # likewise
EXPERTS_IN_RAM = rule("name: 'experts$'", EXPERTS, "generate_op: KExpertsCPU")


def planned(saved, rules=None, **options):
    plan = plan_model(tiny.empty(load_config(saved.folder)), rules, None, Options(**options))
    plan.check_memory()
    return plan


@pytest.fixture
def room_for(gpu, free):
    """Leaves the GPU room for so many of a tiny model's experts."""

    def set_room(saved, experts, rules=None):
        free([gpu], 1 << 32)
        base = planned(saved, rules, device="cuda", gpu_experts=0).budgets[gpu.device]
        free([gpu], base.total + experts * EXPERT_BYTES)

    return set_room


def write_profile(folder, counts, first_layer=0):
    by_key = {f"model.layers.{layer}.mlp.experts": each for layer, each in enumerate(counts, first_layer)}
    (folder / "profile.json").write_text(json.dumps({"version": 1, "counts": by_key}))
    return folder / "profile.json"


def experts_of(plan):
    return [placement for placement in plan.placements.values() if placement.experts]


def gpu_counts(plan):
    return [len(placement.gpu_experts.ids) for placement in experts_of(plan)]


def layer_devices(plan):
    return list(plan.tiers.devices.values())


def test_experts_take_what_the_weights_and_the_cache_leave(gpu, moe, free):
    empty = planned(moe, device="cuda", gpu_experts=0)
    base = empty.budgets[gpu.device]
    assert (base.experts, base.cache) == (0, 512 * tiny.LAYERS * TOKEN_BYTES)  # the model's whole context
    for spare, kept in ((0, [0] * 4), (3.5, [1, 1, 1, 0]), (19.5, [8, 8, 2, 1]), (100, [8] * 4)):
        free([gpu], base.total + int(spare * EXPERT_BYTES))
        plan = planned(moe, device="cuda")
        assert gpu_counts(plan) == kept
        assert [(each.device, each.op) for each in experts_of(plan)] == [
            (gpu.device, "KExpertsMarlin") if count == 8 else (CPU, "KExpertsCPU") for count in kept
        ]
        assert plan.budgets[gpu.device].experts == sum(kept) * EXPERT_BYTES
        assert plan.bytes_by_device()[CPU] == empty.bytes_by_device()[CPU] - kept.count(8) * 8 * EXPERT_BYTES


@pytest.mark.parametrize("options", [{"gpu_experts": 4}, {"deferred_experts": 1}, {"refresh_gpu_experts": True}])
def test_options_that_act_on_split_layers_keep_all_layers_alike(gpu, moe, room_for, options):
    room_for(moe, 19)
    assert gpu_counts(planned(moe, device="cuda", **options)) == [4] * 4


def test_a_layer_whose_rule_names_the_cpu_leaves_its_room_to_the_others(gpu, moe, rules, room_for):
    text = rule("name: 'experts$', layers: 1", EXPERTS, "generate_op: KExpertsCPU") + rule("name: 'experts$'", EXPERTS)
    room_for(moe, 19, path := rules(text))
    assert gpu_counts(planned(moe, path, device="cuda")) == [8, 0, 8, 3]
    room_for(moe, 32, path)
    assert gpu_counts(planned(moe, path, device="cuda")) == [8, 0, 8, 8]


def test_a_profile_gives_the_room_to_the_experts_that_are_used(gpu, moe, room_for, tmp_path):
    counts = [[10] * 8, [0, 0, 30, 0, 25, 0, 25, 0], [0] * 8, [0] * 7 + [80]]
    path = write_profile(tmp_path, counts)
    room_for(moe, 4)
    placed = [each.gpu_experts for each in experts_of(planned(moe, device="cuda", expert_profile=path))]
    assert [list(each.ids) for each in placed] == [[], [2, 4, 6], [], [7]]
    assert [each.cpu_share for each in placed] == pytest.approx([1, 5 / 88, 1, 7 / 88])


def test_a_model_with_whole_split_and_empty_layers_answers_as_the_stock_one(gpu, room_for, free, tmp_path):
    saved = saved_in_bf16(tiny.config("deepseek_v3"), tmp_path)  # its first layer is dense
    room_for(saved, 9)
    path = write_profile(tmp_path, [[0] * 7 + [9], [1] * 8, [1] * 8], first_layer=1)
    model, plan = plan_pretrained(saved.folder, None, None, Options(expert_profile=path, device="cuda"))
    assert sorted(gpu_counts(plan)) == [0, 1, 8]
    free([gpu], 1 << 32)
    model = apply_plan(model, plan, model.config)
    assert "1 on the GPU" in repr(model) and "0 on the GPU" in repr(model) and "KExpertsMarlin" in repr(model)
    assert_matches(model, saved.stock, (6, 1, 1, 1))


class TestAtRealSizes:
    """On an RTX 4090 beside RAM that reads 60 GB/s."""

    @pytest.fixture(autouse=True)
    def workstation(self, gpu, monkeypatch, no_reads):
        monkeypatch.setattr(gpu, "memory_bandwidth", 1008e9)
        monkeypatch.setattr("ktransformers.optimize.plan.step_time._ASSUMED_THREAD_BANDWIDTH", 60e9)
        monkeypatch.setattr("ktransformers.machine.available_memory", lambda: 512e9)

    @pytest.fixture
    def qwen3(self, tmp_path):
        return real_shapes.write_qwen3_30b(tmp_path / "qwen3.gguf")

    @pytest.fixture
    def plan_with(self, gpu, free):
        def plan(path, gibibytes, **options):
            free([gpu], int(gibibytes * 2**30))
            model, plan = plan_pretrained(path, None, None, Options(threads=1, **options))
            plan.check_memory()
            return plan, plan.budgets[gpu.device], estimate_decode(model, plan)

        return plan

    def test_qwen3_30b_needs_no_hand_off_beside_a_desktop(self, qwen3, plan_with):
        assert qwen3.stat().st_size == pytest.approx(18.56e9, rel=1e-3)
        plan, budget, estimate = plan_with(qwen3, 22.4)
        assert (gpu_counts(plan), estimate.handoff_layers) == ([128] * 48, 0)
        assert (budget.setup.cache_tokens, budget.setup.chunk_tokens, budget.setup.stream_buffer_bytes) == (
            32768,
            4096,
            0,
        )
        assert plan_with(qwen3, 23.1)[1].setup.chunk_tokens == 8192

    @pytest.mark.parametrize(
        ("gibibytes", "handoffs"),
        [(21.5, 4), *(pytest.param(*case, marks=pytest.mark.full) for case in ((7.2, 46), (11, 34), (15, 22)))],
    )
    def test_qwen3_30b_gets_whole_layers_on_smaller_cards(self, qwen3, plan_with, gibibytes, handoffs):
        plan, budget, estimate = plan_with(qwen3, gibibytes)
        assert sum(count < 128 for count in gpu_counts(plan)) == estimate.handoff_layers == handoffs
        assert budget.setup.chunk_tokens == 8192 and budget.available - budget.total < 3.1e6  # an expert
        even = plan_with(qwen3, gibibytes, refresh_gpu_experts=True)[2]
        assert even.handoff_layers == 48 and even.seconds > estimate.seconds

    def test_a_context_that_is_asked_for_is_not_traded(self, qwen3, plan_with):
        _, budget, estimate = plan_with(qwen3, 22.4, max_context=40960)
        assert budget.setup.cache_tokens == 40960 and estimate.handoff_layers <= 4

    def test_gpt_oss_120b_gets_whole_layers_when_ram_is_short(self, plan_with, tmp_path, monkeypatch):
        path = real_shapes.write_gpt_oss_120b(tmp_path / "oss.gguf")
        plan, budget, _ = plan_with(path, 22.4)
        assert set(gpu_counts(plan)) == {34, 35}  # the CPU then hides more of the GPU's time than hand-offs take
        biases = 36 * 128 * 3 * 2880 * 4
        assert budget.weights == sum(each.bytes for each in plan.placements.values() if each.device != CPU) + biases
        monkeypatch.setattr("ktransformers.machine.available_memory", lambda: 58e9)
        assert gpu_counts(plan_with(path, 22.4)[0]).count(128) == 6

    @pytest.mark.full
    def test_two_gpus_give_back_no_more_ram_than_is_lacking(self, two_gpus, free, tmp_path, monkeypatch):
        path = real_shapes.write_gpt_oss_120b(tmp_path / "oss.gguf")
        free(two_gpus, 15 << 30, 15 << 30)
        for ram, whole in ((512e9, [0, 0]), (55e9, [6, 2])):
            monkeypatch.setattr("ktransformers.machine.available_memory", lambda ram=ram: ram)
            plan = plan_pretrained(path, None, None, Options(threads=1))[1]
            plan.check_memory()
            assert [list(budget.gpu_experts.values()).count(128) for budget in plan.budgets.values()] == whole

    def test_the_estimate_for_qwen3_30b_follows_from_its_shapes(self, qwen3, plan_with):
        q4, q6 = 144 / 256, 210 / 256  # bytes a weight
        mixed = (q4 + q6) / 2
        experts = 48 * 8 * 768 * 2048 * (2 * q4 + mixed)
        others = 48 * 2048 * ((2 * 4096 + 512) * q4 + 512 * mixed + 128 * 4) + 151936 * 2048 * q6
        fixed = {"launches": 48 * 12 * 2.5e-6, "python": 1.7e-3}
        on_gpu = fixed | {"vram": (experts + others) / 756e9, "ram": 0, "handoffs": 0}
        on_cpu = fixed | {"vram": others / 756e9, "ram": experts / 60e9, "handoffs": 48 * 50e-6}
        for count, parts in ((128, on_gpu), (0, on_cpu)):
            assert plan_with(qwen3, 23.1, gpu_experts=count)[2].parts == pytest.approx(parts, abs=2e-6)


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
    assert "Layers with a hand-off to the CPU: 4" in output and "No GPU has confirmed this estimate" in output
    assert re.search(r"Assumed: .* GB/s from RAM, .* 48 launches of .* for a hand-off, .* of Python", output)


def test_the_plan_as_json_has_each_layers_experts_and_the_estimate(gpu, moe, room_for, capsys):
    def plan(*flags):
        with pytest.raises(SystemExit):
            main(["plan", str(moe.folder), "--device", "cuda", "--json", *flags])
        return json.loads(capsys.readouterr().out)

    room_for(moe, 19)
    summary = plan()
    experts = [each for each in summary["modules"] if each["name"].endswith("experts")]
    assert [(each["layers"], each["gpu_experts"]) for each in experts] == [("0-1", 8), ("2", 2), ("3", 1)]
    decode = summary["decode"]
    assert (decode["handoff_layers"], decode["parts"]["handoffs"], decode["bound"]) == (2, 100e-6, "python")
    assert decode["seconds"] == pytest.approx(sum(decode["parts"].values()))
    assert plan("--no-use-cuda-graph")["decode"] is None


def test_a_flashinfer_that_is_named_must_be_usable(moe, monkeypatch):
    monkeypatch.setattr("ktransformers.kernels.gpu.attention.flashinfer_install._release", lambda name: "0.6.13")
    with pytest.raises(KTransformersError, match=r"attention_backend='flashinfer' cannot be used: .*0\.6\.13"):
        planned(moe, device="cuda", attention_backend="flashinfer")


def test_a_handoff_that_is_named_needs_a_gpu(moe):
    with pytest.raises(KTransformersError, match="handoff='flags' cannot be honoured: no GPU is used"):
        planned(moe, device="cpu", handoff="flags")


def test_deepseek_v3_fits_24_gb_with_a_context_of_32k(gpu, free, tmp_path, no_reads):
    free([gpu], 23_500_000_000)
    model, plan = plan_pretrained(sparse.write_deepseek_v3(tmp_path / "v3.gguf"), None, "DeepSeek-V3-Chat", Options())
    budget = plan.budgets[gpu.device]
    assert budget.fits and budget.cache == 32768 * 61 * (512 + 64) * 2
    assert layer_devices(plan) == [gpu.device] * 61
    assert len(counts := gpu_counts(plan)) == 58 and max(counts) - min(counts) <= 1  # no whole layer fits
    estimate = estimate_decode(model, plan)
    assert (next(iter(estimate.parts)), estimate.parts["launches"]) == ("ram", pytest.approx(61 * 18 * 2.5e-6))


@pytest.mark.full
def test_several_gpus_split_the_layers_by_their_room(two_gpus, moe, free, captures):
    first, second = (gpu.device for gpu in two_gpus)
    for sizes, devices in (((9, 9), [first] * 2 + [second] * 2), ((4, 10), [first] + [second] * 3)):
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
