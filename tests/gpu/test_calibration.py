"""What a load chooses from its measurements. The CPU's times are made up, and copies run on the simulated clock."""

import json
from dataclasses import asdict
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from ktransformers.errors import KTransformersError, KTransformersWarning
from ktransformers.kernels.gpu import break_even, streaming
from ktransformers.kernels.gpu.break_even import Costs, timed_on_demand
from ktransformers.runtime.gpu_resources import calibrations
from tests.gpu.support import rates, rig
from tests.gpu.support.models import assert_close, assert_matches, loaded
from tests.optimize.test_rules import EXPERTS, rule
from tests.support import tiny

PCIE_4, PCIE_5 = 25e9, 50e9
SLOW_LINK = 1e6  # beside which a copy's latency is nothing
EXPERT_BYTES, TOKEN_BYTES = 3 * 32 * 64 * 4, 6 * 64  # the tiny model's, which has 8 experts and chooses 2


def deepseek_v3(tokens_per_second):
    """One of its 58 layers in Q4_K."""
    return Costs(256 * 3 * 7168 * 2048 * 9 // 16, 6 * 7168, lambda tokens: tokens / tokens_per_second / 58)


@pytest.mark.parametrize(
    ("cpu", "link", "chunk", "expected"),
    [(200, PCIE_4, 8192, 2912), (200, PCIE_5, 8192, 1472), (20, PCIE_4, 8192, 320), (200, PCIE_4, 2048, 0)],
)
def test_deepseek_is_streamed_only_when_the_cpu_would_take_longer_than_the_copy(cpu, link, chunk, expected):
    """Its experts are 368 GB, or 14.7 s on PCIe 4. In that time a CPU at 200 tokens/s has done 2,940."""
    assert deepseek_v3(cpu).threshold(link, chunk) == expected


def test_the_cpu_is_timed_once_at_each_size_and_not_far_past_the_threshold(monkeypatch):
    timed = []
    monkeypatch.setattr(break_even, "least_seconds", lambda tokens: timed.append(tokens) or max(tokens, 100))
    seconds = timed_on_demand(lambda tokens: tokens)
    assert Costs(300, 0, seconds).threshold(1, 8192) == 320
    assert timed == [32, 64, 128, 256, 512]
    assert (seconds(0), seconds(0.25), seconds(96)) == (0, 25, 114)


@pytest.mark.parametrize(("durations", "least"), [([9, 3, 20, 2, 4], 2), ([900, 700], 700)])
def test_a_timing_is_the_best_of_several_and_slow_work_gets_few(monkeypatch, durations, least):
    clock, left = [0.0], iter(durations)
    monkeypatch.setattr(break_even, "time", SimpleNamespace(perf_counter=lambda: clock[-1]))
    assert rates.least_seconds(lambda: clock.append(clock[-1] + next(left) / 1000)) == pytest.approx(least / 1000)
    assert len(clock) == len(durations) + 1


@pytest.fixture
def machine(gpu, monkeypatch):
    """Sets the CPU's seconds for a (token, expert) pair or a linear layer's token. Returns what gets timed."""

    def set_speed(seconds):
        timed = []

        def least_seconds(work):
            work()
            timed.append(work)
            return seconds * (work.args[2].size if work.func.__name__ == "experts" else len(work.args[2]))

        monkeypatch.setattr(break_even, "least_seconds", least_seconds)
        monkeypatch.setattr(gpu.card, "pcie_rate", SLOW_LINK)
        return timed

    return set_speed


def load(saved, rules=None, **options):
    model = loaded(saved, rules, **{"device": "cuda", "gpu_experts": 0, "max_context": 2048} | options)
    (found,) = calibrations(model).values()
    return model, found


def thresholds(found):
    return list(found.prefill_thresholds.values())


@torch.no_grad()
def assert_module_matches(model, stock, key, tokens):
    x = torch.randn(1, tokens, 64).bfloat16()
    assert_close(model.get_submodule(key)(x.to(model.device)).cpu().float(), stock.get_submodule(key)(x.float()))


def first_win(cpu_experts, share, pair_seconds, rate=SLOW_LINK):
    copy = cpu_experts * EXPERT_BYTES / rate
    return next(tokens for tokens in count(32, 32) if tokens * (2 * share * pair_seconds + TOKEN_BYTES / rate) > copy)


@pytest.mark.simulated
class TestAtLoad:
    def test_prompts_are_streamed_from_the_measured_length(self, qwen, machine, launched):
        timed = machine(2e-3)
        model, found = load(qwen)
        assert thresholds(found) == [first_win(8, 1, 2e-3)] * 2 == [64, 64]
        assert found.are_experts_pinned and found.copy_rate == pytest.approx(SLOW_LINK, rel=0.01)
        assert len({work.args[0] for work in timed}) == 1  # the layers are of one kind
        for length in (63, 64):
            launched.clear()
            assert_module_matches(model, qwen.stock, "model.layers.0.mlp", length)
            assert ("post_kernel" in launched) == (length < 64)
        found.copy_rate = 24.6e9
        assert str(found) == (
            "hand-off by flags (a layer: callbacks 60 us, flags 10 us); experts are copied at 24.6 GB/s; "
            "2 of 2 modules are streamed for 64 tokens or more, from pinned RAM"
        )
        assert json.loads(json.dumps(asdict(found)))["handoff"] == "flags"

    def test_only_the_cpu_experts_bytes_and_pairs_count(self, qwen, machine, tmp_path):
        machine(3e-4)
        assert thresholds(load(qwen, gpu_experts=4)[1]) == [first_win(4, 0.5, 3e-4)] * 2
        counts = {"model.layers.0.mlp.experts": [9] * 4 + [1] * 4, "model.layers.1.mlp.experts": [1] * 8}
        (tmp_path / "profile.json").write_text(json.dumps({"version": 1, "counts": counts}))
        found = load(qwen, gpu_experts=4, expert_profile=tmp_path / "profile.json")[1]
        assert thresholds(found) == [first_win(4, 0.1, 3e-4), first_win(4, 0.5, 3e-4)] == [224, 160]

    def test_a_sample_of_the_experts_stands_for_all(self, qwen, machine, monkeypatch):
        monkeypatch.setattr("ktransformers.runtime.experts.calibration._SAMPLE_BYTES", 5 * EXPERT_BYTES)
        timed = machine(3e-4)
        assert thresholds(load(qwen)[1]) == [first_win(8, 1, 3e-4)] * 2
        assert {*timed[0].args[2].flat} == {0, 2, 4, 7}

    def test_memory_that_is_not_pinned_is_timed_as_it_is(self, qwen, machine, faults):
        machine(1e-3)
        faults.pin_quota = 2**20 + 1_100_000  # for the mailbox and one layer
        with pytest.warns(KTransformersWarning, match="not pinned"):
            found = load(qwen)[1]
        assert thresholds(found) == [first_win(8, 1, 1e-3, SLOW_LINK / 2)] * 2 != [first_win(8, 1, 1e-3)] * 2

    def test_if_streaming_never_wins_nothing_stays_pinned(self, tmp_path, machine, launched):
        machine(0)
        saved = tiny.saved("qwen3_moe", tmp_path, num_hidden_layers=1, moe_intermediate_size=256)
        before = rig.pinned_bytes()
        model, found = load(saved)
        assert thresholds(found) == [0] and "nothing is streamed" in str(found)
        assert rig.pinned_bytes() - before < 850_000  # the mailbox
        launched.clear()
        assert_module_matches(model, saved.stock, "model.layers.0.mlp", 33)
        assert "post_kernel" in launched
        assert thresholds(load(saved, refresh_gpu_experts=True, gpu_experts=1)[1]) == [1024]

    @pytest.mark.parametrize(("given", "expected"), [(7, [7, 7]), (0, [])])
    def test_a_threshold_that_is_given_is_not_measured(self, qwen, machine, given, expected):
        timed = machine(1.0)
        found = load(qwen, gpu_prefill_threshold=given)[1]
        assert (thresholds(found), found.are_experts_pinned) == (expected, bool(given))
        assert not timed and found.copy_rate is None

    def test_a_linear_layer_has_its_own_threshold(self, qwen, machine, rules, launched):
        machine(2e-4)
        text = rule("name: 'experts$'", EXPERTS, "prefill_device: cpu, generate_op: KExpertsCPU")
        model, found = load(
            qwen, rules(text + rule("name: q_proj", kwargs="generate_device: cpu, prefill_device: cuda"))
        )
        rows, columns = qwen.stock.model.layers[0].self_attn.q_proj.weight.shape
        copy, token = (size / (SLOW_LINK / 2) for size in (4 * rows * columns, 2 * (rows + columns)))
        expected = next(tokens for tokens in count(32, 32) if tokens * (2e-4 + token) > copy)
        assert found.prefill_thresholds == {f"model.layers.{n}.self_attn.q_proj": expected for n in range(2)}
        key = "model.layers.0.self_attn.q_proj"
        assert_module_matches(model, qwen.stock, key, expected)  # which checks the kernel first
        for length in (expected - 1, expected):
            launched.clear()
            assert_module_matches(model, qwen.stock, key, length)
            assert launched["product_kernel"] == (length == expected)

    @pytest.mark.parametrize(
        ("way", "calls"),
        [
            ("auto", {"cuStreamWriteValue32", "cuStreamWaitValue32"}),
            ("callbacks", {"cuLaunchHostFunc"}),
            ("blocking", set()),
        ],
    )
    def test_the_chosen_signalling_is_what_decoding_uses(self, qwen, graphs, way, calls):
        model = load(qwen, handoff=way, gpu_experts=2)[0]
        graphs.clear()
        assert_matches(model, qwen.stock, (2, 1, 1))
        assert graphs and {node.name for graph in graphs for node in graph if node.kind == "driver"} == calls


def test_a_named_signalling_that_fails_stops_the_load(gpu, qwen, monkeypatch, no_reads):
    monkeypatch.setattr("ktransformers.kernels.gpu.handoff.check_signalling", lambda *_: 1 / 0)
    with pytest.raises(KTransformersError, match=r'with flags: ZeroDivisionError.*handoff="auto"'):
        load(qwen, handoff="flags")


def test_the_link_is_measured(gpu):
    rate = streaming.link_rate(gpu)
    assert rate == pytest.approx(gpu.card.pcie_rate, rel=0.01) if rig.IS_SIMULATED else 1e8 < rate < 1e12


def test_a_model_on_the_cpu_has_no_calibration(qwen):
    assert calibrations(loaded(qwen, device="cpu")) == {}
