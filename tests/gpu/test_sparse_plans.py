"""The published models with sparse attention on 24 GB cards, and their layers on several."""

import gc
import re
import warnings

import pytest
import torch

from ktransformers.engine.memory import estimate_footprint
from ktransformers.kernels.devices import CPU
from ktransformers.optimize.optimize import apply_plan, plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan import vram
from ktransformers.optimize.plan.estimate import estimate_decode
from ktransformers.runtime.model_runner import ModelRunner
from tests.gpu.support import execution
from tests.gpu.support.models import assert_matches, saved_in_bf16
from tests.support import families, sparse
from tests.support.sparse import CONTEXT, NARROW, PUBLISHED

CARD = 23 << 30  # what is free of 24 GB

pytestmark = pytest.mark.full


@pytest.fixture
def planned(tmp_path, monkeypatch, no_reads):
    def plan(name, context):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the plan's fallback says the same
            return plan_pretrained(sparse.write_published(name, tmp_path), None, None, Options(max_context=context))

    monkeypatch.setattr("ktransformers.machine.available_memory", lambda: 10**12)
    return plan


@pytest.mark.parametrize("name", ["deepseek_v4", "qwen4_exp", "glm5_next"])
def test_a_model_with_a_small_cache_fits_whole(name, gpu, free, planned):
    free([gpu], CARD)
    model, (_, plan) = PUBLISHED[name], planned(name, CONTEXT)
    budget = plan.budgets[gpu.device]
    assert budget.fits and not plan.fallback and not any(plan.tiers.obstacles)
    assert set(plan.tiers.devices.values()) == {gpu.device}
    states = 18 * sum(
        each.slot_bytes for spec in plan.tiers.specs.values() for each in spec.states if each.device != CPU
    )
    assert states == pytest.approx(18 * 4 * model.state_values, rel=0.05)  # convolutions' states have 16 bits
    model.assert_cache(budget.cache - states, CONTEXT)
    assert sum(each.disk_bytes for each in plan.placements.values() if each.device == CPU) == model.table_bytes


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa", "minimax_m3"])
def test_a_model_with_a_large_cache_leaves_layers_to_the_cpu_and_says_what_fits(name, gpu, free, planned):
    free([gpu], CARD)
    model, plan = planned(name, CONTEXT)
    assert plan.budgets[gpu.device].fits and not any(plan.tiers.obstacles)
    assert estimate_footprint(model, plan).cost.per_token  # of the layers in RAM
    assert set(plan.tiers.devices.values()) == {gpu.device, CPU}

    context = int(re.search(r"All layers fit with max_context=(\d+)", plan.fallback)[1])
    _, shorter = planned(name, context)
    assert shorter.budgets[gpu.device].fits and set(shorter.tiers.devices.values()) == {gpu.device}
    PUBLISHED[name].assert_cache(shorter.budgets[gpu.device].cache, context)
    assert planned(name, context + 4096)[1].fallback


def test_the_estimate_counts_the_launches_of_indexers_compressors_and_streams(tmp_path):
    path = sparse.write_hollow(NARROW["deepseek_v4"](), tmp_path / "narrow.gguf")
    estimate = estimate_decode(*plan_pretrained(path, None, None, Options(device="cuda")))
    assert estimate.parts["launches"] == pytest.approx((2 * (7 + 5 + 12) + 8 + 3 * 4) * 2.5e-6)


@pytest.mark.parametrize("gibibytes", [(23, 23), (23, 21), (8, 9)])
def test_layers_that_share_a_selection_share_a_device(gibibytes, two_gpus, free, planned):
    free(two_gpus, *(size << 30 for size in gibibytes))
    _, plan = planned("glm_moe_dsa", CONTEXT)
    devices = plan.tiers.devices
    assert len(devices) == 78 and all(budget.fits for budget in plan.budgets.values())
    starts = [layer for layer in range(1, 78) if devices[layer] != devices[layer - 1]]
    assert starts and all(layer % 4 == 2 for layer in starts)


@pytest.mark.parametrize(
    ("case", "first_of_second"), [("deepseek_v4", 1), ("qwen4_exp_text", 1), ("glm5_next_text", 2)]
)
def test_streams_and_token_ids_reach_the_second_gpu(case, first_of_second, two_gpus, tmp_path, monkeypatch):
    first, second = (gpu.device for gpu in two_gpus)
    monkeypatch.setattr(
        "ktransformers.optimize.plan.device_choice.split_layers",
        lambda sizes, _: [first] * first_of_second + [second] * (len(sizes) - first_of_second),
    )
    config = families.config(case)
    if case == "deepseek_v4":
        config.mlp_layer_types[first_of_second] = "hash_moe"
    saved = saved_in_bf16(config, tmp_path)
    model, plan = plan_pretrained(saved.folder, None, None, Options(speculation="off"))
    assert set(plan.tiers.devices.values()) == {first, second} and not any(plan.tiers.obstacles)
    assert_matches(apply_plan(model, plan, model.config), saved.stock, (6, 1))


@pytest.mark.parametrize("name", ["deepseek_v4", "glm_moe_dsa", "qwen4_exp"])
@torch.no_grad()
def test_a_prompt_of_the_whole_context_stays_within_the_plan(name, gpu, tmp_path, monkeypatch):
    """As in test_peak_memory.py, without the reserve."""
    monkeypatch.setattr(vram, "_CHUNKS", (1024,))
    path = sparse.write_hollow(NARROW[name](), tmp_path / "narrow.gguf")
    model, plan = plan_pretrained(path, None, None, Options(device="cuda", max_context=4096, speculation="off"))
    budget = plan.budgets[gpu.device]
    # The simulated kernels are far too slow for these widths, and no allocation depends on their results.
    monkeypatch.setattr(ModelRunner, "_drop_layers_that_disagree", lambda *_: None)
    monkeypatch.setattr("ktransformers.kernels.gpu.sparse.checks.require_close", lambda *_: None)
    model, ids = apply_plan(model, plan, model.config), torch.ones(1, 4096, dtype=torch.long, device=gpu.device)
    monkeypatch.setattr(execution, "execute", lambda *launch: None)
    model.base_model(ids[:, :2])  # cuBLAS takes its workspace, which is part of the reserve
    gc.collect()
    before = torch.cuda.memory_allocated(gpu.device)
    torch.cuda.reset_peak_memory_stats(gpu.device)
    model.base_model(ids)
    gpu.synchronize()
    peak = torch.cuda.max_memory_allocated(gpu.device) - before
    assert 0.5 < peak / (budget.working - vram.RESERVE) <= 1
