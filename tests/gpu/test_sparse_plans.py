"""The published models with sparse attention on 24 GB cards, and their layers on several."""

import re
import warnings

import pytest

from ktransformers.kernels.devices import CPU
from ktransformers.optimize.optimize import plan_pretrained
from ktransformers.optimize.options import Options
from tests.support import sparse
from tests.support.sparse import CONTEXT, PUBLISHED

CARD = 23 << 30  # what is free of 24 GB

pytestmark = pytest.mark.full


@pytest.fixture
def planned(tmp_path, monkeypatch, no_reads):
    def plan(name, context):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the plan's fallback says the same
            return plan_pretrained(sparse.write_published(name, tmp_path), None, None, Options(max_context=context))[1]

    monkeypatch.setattr("ktransformers.machine.available_memory", lambda: 10**12)
    return plan


@pytest.mark.parametrize("name", ["deepseek_v4", "qwen4_exp", "glm5_next"])
def test_a_model_with_a_small_cache_fits_whole(name, gpu, free, planned):
    free([gpu], CARD)
    model, plan = PUBLISHED[name], planned(name, CONTEXT)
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
    plan = planned(name, CONTEXT)
    assert plan.budgets[gpu.device].fits and not any(plan.tiers.obstacles)
    assert set(plan.tiers.devices.values()) == {gpu.device, CPU}

    context = int(re.search(r"All layers fit with max_context=(\d+)", plan.fallback)[1])
    shorter = planned(name, context)
    assert shorter.budgets[gpu.device].fits and set(shorter.tiers.devices.values()) == {gpu.device}
    PUBLISHED[name].assert_cache(shorter.budgets[gpu.device].cache, context)
    assert planned(name, context + 4096).fallback


@pytest.mark.parametrize("gibibytes", [(23, 23), (23, 21), (8, 9)])
def test_layers_that_share_a_selection_share_a_device(gibibytes, two_gpus, free, planned):
    free(two_gpus, *(size << 30 for size in gibibytes))
    plan = planned("glm_moe_dsa", CONTEXT)
    devices = plan.tiers.devices
    assert len(devices) == 78 and all(budget.fits for budget in plan.budgets.values())
    starts = [layer for layer in range(1, 78) if devices[layer] != devices[layer - 1]]
    assert starts and all(layer % 4 == 2 for layer in starts)
