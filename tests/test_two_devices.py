"""Rules that place modules on a GPU, on a simulated one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from transformers import AutoConfig

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.kernels import devices
from tests.support import tiny
from tests.test_attention import ATTENTION, SIZES
from tests.test_rules import EXPERTS, rule


def run_on_the_simulation(folder, rules, default_device, ids):
    from tests.support.second_device import DEVICE, Simulation

    devices.resolve = lambda name: DEVICE if name.startswith("cuda") else devices.CPU
    devices.available_memory = lambda device: 10**9
    with Simulation():
        model = tiny.empty(AutoConfig.from_pretrained(folder), experts_implementation="batched_mm")
        optimize_and_load_gguf(model, rules, default_device=default_device)
        mask = (torch.arange(ids.shape[1]) > 1).long()[None]
        model.generate(ids.to(model.device), attention_mask=mask.to(model.device), max_new_tokens=3)
        placed = {name: parameter.device.type for name, parameter in model.named_parameters()}
        return model.device.type, model.dtype, placed, tiny.logits(model, ids).cpu().float().numpy()


@pytest.fixture(scope="module")
def simulate(moe):
    """In a process of its own, because torch cannot forget a device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:

        def run(rules, default_device, saved=moe, length=24):
            ids = tiny.ids(length)
            *facts, logits = process.submit(run_on_the_simulation, saved.folder, rules, default_device, ids).result()
            assert tiny.relative_error(torch.tensor(logits), tiny.logits(saved.stock, ids)) < 0.03  # bf16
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


@pytest.mark.parametrize(("model_type", "length"), [("deepseek_v2", 24), ("deepseek_v3", 150)])
def test_latent_attention_runs_where_its_rule_puts_it(simulate, rules, tmp_path, model_type, length):
    saved = tiny.saved(model_type, tmp_path, **SIZES)
    up_projections = [f"model.layers.{layer}.self_attn.orig_module.kv_b_proj.weight" for layer in (0, 1)]
    placed = simulate(None, "cuda", saved, length)[2]
    assert [placed[name] for name in up_projections] == ["sim", "sim"]

    # Only the second layer's, whose projections stay behind.
    text = rule("name: '1.self_attn$'", ATTENTION, "generate_device: cuda") + rule("name: 'self_attn$'", ATTENTION)
    placed = simulate(rules(text), None, saved, length)[2]
    assert [name for name, device in placed.items() if device == "sim"] == up_projections[1:]


def test_a_cpu_op_cannot_be_sent_to_a_gpu(simulate, rules):
    with pytest.raises(KTransformersError, match="KLinearCPUInfer runs on the CPU"):
        simulate(rules(rule("name: q_proj", kwargs="generate_op: KLinearCPUInfer, generate_device: cuda")), None)
