"""Rules that place modules on a GPU, on a simulated one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from transformers import AutoConfig

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.kernels import devices
from tests.support import tiny
from tests.test_rules import EXPERTS, rule


def run_on_the_simulation(folder, rules, default_device):
    from tests.support.second_device import DEVICE, Simulation

    devices.resolve = lambda name: DEVICE if name.startswith("cuda") else devices.CPU
    devices.available_memory = lambda device: 10**9
    with Simulation():
        model = tiny.empty(AutoConfig.from_pretrained(folder), experts_implementation="batched_mm")
        optimize_and_load_gguf(model, rules, default_device=default_device)
        model.generate(tiny.ids().to(model.device), max_new_tokens=2)
        placed = {name: parameter.device.type for name, parameter in model.named_parameters()}
        return model.device.type, model.dtype, placed, tiny.logits(model).cpu().float().numpy()


@pytest.fixture(scope="module")
def simulate(moe):
    """In a process of its own, because torch cannot forget a device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:

        def run(rules, default_device):
            *facts, logits = process.submit(run_on_the_simulation, moe.folder, rules, default_device).result()
            assert tiny.relative_error(torch.tensor(logits), tiny.logits(moe.stock)) < 0.03  # bf16
            return facts

        yield run


def test_the_default_rules_keep_the_experts_and_the_embedding_in_ram(simulate):
    device, dtype, placed = simulate(None, "cuda")
    assert (device, dtype) == ("sim", torch.bfloat16)
    assert set(placed.values()) == {"sim"}
    assert not any("experts" in name or "embed_tokens" in name for name in placed)


def test_the_model_is_where_its_first_layer_is(simulate, rules):
    path = rules(
        rule("name: 'experts$', layers: 0", EXPERTS, "generate_device: cuda")
        + rule("name: 'experts$'", EXPERTS, "generate_op: KExpertsCPU")
        + rule("layers: 0-1", "default", "generate_device: cuda")
    )
    device, dtype, placed = simulate(path, None)
    assert (device, dtype) == ("sim", torch.bfloat16)
    assert placed["model.layers.0.mlp.experts.orig_module.down_proj"] == "sim"
    assert placed["model.embed_tokens.weight"] == placed["model.layers.2.self_attn.q_proj.weight"] == "cpu"


def test_a_cpu_op_cannot_be_sent_to_a_gpu(simulate, rules):
    with pytest.raises(KTransformersError, match="KLinearCPUInfer runs on the CPU"):
        simulate(rules(rule("name: q_proj", kwargs="generate_op: KLinearCPUInfer, generate_device: cuda")), None)
