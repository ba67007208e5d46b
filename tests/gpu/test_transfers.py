"""Rules that place modules on a GPU."""

import pytest
import torch
from transformers import AutoConfig

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.kernels.devices import CPU
from tests.operators.test_attention import ATTENTION, SIZES
from tests.optimize.test_rules import EXPERTS, rule
from tests.support import tiny

ON_THE_CPU = rule("name: ''", "default", "generate_device: cpu")


@pytest.fixture
def run(moe):
    """Loads and checks a model. Returns its device, its type and each parameter's device."""

    def run(rules, default_device, saved=moe, length=24):
        model = tiny.empty(AutoConfig.from_pretrained(saved.folder), experts_implementation="batched_mm")
        optimize_and_load_gguf(model, rules, default_device=default_device)
        ids, mask = tiny.ids(length), (torch.arange(length) > 1).long()[None]
        model.generate(ids.to(model.device), attention_mask=mask.to(model.device), max_new_tokens=3)
        assert tiny.relative_error(tiny.logits(model, ids).cpu().float(), tiny.logits(saved.stock, ids)) < 0.03  # bf16
        return model.device, model.dtype, {name: parameter.device for name, parameter in model.named_parameters()}

    return run


@pytest.mark.full
def test_the_default_rules_keep_the_experts_and_the_embedding_in_ram(gpu, run):
    device, dtype, placed = run(None, "cuda")
    assert (device, dtype) == (gpu.device, torch.bfloat16)
    assert set(placed.values()) == {gpu.device}
    assert not any("experts" in name or "embed_tokens" in name for name in placed)


@pytest.mark.full
def test_the_model_is_where_its_first_layer_is(gpu, run, rules):
    path = rules(
        rule("name: 'experts$', layers: 0", EXPERTS, "generate_device: cuda, generate_op: KExpertsTorch")
        + rule("name: 'experts$'", EXPERTS, "generate_op: KExpertsCPU")
        + rule("layers: 0-1", "default", "generate_device: cuda")
        + ON_THE_CPU
    )
    device, dtype, placed = run(path, None)
    assert (device, dtype) == (gpu.device, torch.bfloat16)
    assert placed["model.layers.0.mlp.experts.orig_module.down_proj"] == gpu.device
    assert placed["model.embed_tokens.weight"] == placed["model.layers.2.self_attn.q_proj.weight"] == CPU


@pytest.mark.parametrize(("model_type", "length"), [("deepseek_v2", 24), ("deepseek_v3", 150)])
def test_latent_attention_runs_where_its_rule_puts_it(gpu, run, rules, tmp_path, model_type, length):
    """Only the second layer's, whose projections stay behind."""
    saved = tiny.saved(model_type, tmp_path, **SIZES)
    text = rule("name: '1.self_attn$'", ATTENTION, "generate_device: cuda")
    text += rule("name: 'self_attn$'", ATTENTION, "generate_device: cpu") + ON_THE_CPU
    placed = run(rules(text), None, saved, length)[2]
    on_gpu = [name for name, device in placed.items() if device == gpu.device]
    assert on_gpu == ["model.layers.1.self_attn.orig_module.kv_b_proj.weight"]


def test_a_cpu_op_cannot_be_sent_to_a_gpu(run, rules):
    with pytest.raises(KTransformersError, match="KLinearCPUInfer runs on the CPU"):
        run(rules(rule("name: q_proj", kwargs="generate_op: KLinearCPUInfer, generate_device: cuda")), None)
