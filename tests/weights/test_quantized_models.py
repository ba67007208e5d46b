"""Whole models from quantized safetensors, and with their experts from a second source."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from ktransformers import KTransformersError, load_config, optimize_and_load_gguf
from ktransformers.cli.main import main
from ktransformers.errors import KTransformersWarning
from tests.support import tiny
from tests.support.quantizers import BlockFp8, CompressedTensors, Gptq, Mxfp4, quantized, set_quantization

FIXTURES = Path(__file__).parents[1] / "fixtures"
KIMI = CompressedTensors(num_bits=4, group_size=32)
WIDER = {"hidden_size": 128, "num_hidden_layers": 2}


def everywhere(writer):
    return lambda name: writer


def experts_only(writer):
    return lambda name: writer if ".experts." in name else None


def loaded(saved, rules=None, **options):
    return optimize_and_load_gguf(tiny.empty(load_config(saved.folder)), rules, **options)


def planned(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["plan", "--json", *map(str, arguments)])
    assert exit.value.code == 0
    return json.loads(capsys.readouterr().out)


def expert_types(plan):
    return {kind for module in plan["modules"] if module["name"].endswith(".experts") for kind in module["types"]}


@pytest.mark.parametrize(
    ("model_type", "choose", "kinds"),
    [
        ("deepseek_v3", experts_only(KIMI), {"INT4_G32_SYM"}),
        ("deepseek_v3", everywhere(BlockFp8()), {"FP8_G64"}),
        ("deepseek_v3", everywhere(Gptq(act_order=True)), {"INT4_G32_F16"}),
        ("qwen3_moe", everywhere(CompressedTensors(num_bits=8, strategy="channel")), {"INT8_G128", "INT8_G64"}),
        ("qwen3_moe", everywhere(Gptq(64, method="awq")), {"INT4_G64"}),
        ("qwen2_moe", everywhere(Gptq()), {"INT4_G32_F16"}),
        ("mixtral", everywhere(Gptq(act_order=True)), {"INT4_G32_F16"}),
        ("gpt_oss", experts_only(Mxfp4()), {"MXFP4_G32", "F32"}),  # the biases are floats
        ("qwen3_moe", everywhere(CompressedTensors(num_bits=4, group_size=16)), {"F32"}),  # too fine for the kernels
    ],
    ids=lambda value: value if isinstance(value, str) else min(value) if isinstance(value, set) else "",
)
def test_matches_stock_on_the_same_values(model_type, choose, kinds, tmp_path, capsys):
    sizes = WIDER | ({} if model_type in ("mixtral", "gpt_oss") else {"moe_intermediate_size": 64})
    saved = quantized(tiny.saved(model_type, tmp_path / "float", **sizes), tmp_path / "quantized", choose)
    assert expert_types(planned(capsys, saved.folder)) == kinds
    expected = tiny.logits(saved.stock)
    assert tiny.relative_error(tiny.logits(loaded(saved, "reference")), expected) < 1e-4
    model = loaded(saved)
    assert tiny.relative_error(tiny.logits(model), expected) < 0.03
    assert model.generate(tiny.ids(), min_new_tokens=3, max_new_tokens=3).shape == (1, 27)


def test_experts_of_several_types_are_widened_with_a_warning(moe, tmp_path):
    saved = quantized(moe, tmp_path / "mixed", lambda name: KIMI if ".experts.1." in name else None)
    with pytest.warns(KTransformersWarning, match=r"experts\.1\..* is INT4_G32_SYM, .* held as F32"):
        tiny.assert_same_logits(loaded(saved), saved.stock)


def test_a_lack_of_memory_is_named(moe, tmp_path, monkeypatch):
    saved = quantized(moe, tmp_path / "int4", everywhere(KIMI))
    monkeypatch.setattr("ktransformers.kernels.devices.available_memory", lambda device: 1000)
    with pytest.raises(KTransformersError, match=r"1\.0 kB is available"):
        loaded(saved)


def test_an_old_gptq_folder(moe, tmp_path):
    """Its settings are in a file of their own, and every layer has a bias."""
    saved = quantized(moe, tmp_path / "gptq", everywhere(Gptq()))
    set_quantization(saved.folder, None)
    (saved.folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    stored = load_file(saved.folder / "model.safetensors")
    biases = {name.replace("scales", "bias"): part[0] * 0 for name, part in stored.items() if name.endswith("scales")}
    save_file(stored | biases, saved.folder / "model.safetensors")
    tiny.assert_same_logits(loaded(saved, "reference"), saved.stock)


def test_integer_weights_without_scales_are_refused(moe, tmp_path):
    shutil.copytree(moe.folder, tmp_path / "codes")
    stored = load_file(moe.folder / "model.safetensors")
    save_file(stored | {"lm_head.weight": stored["lm_head.weight"].char()}, tmp_path / "codes" / "model.safetensors")
    with pytest.raises(KTransformersError, match=r"lm_head\.weight holds I8 codes"):
        optimize_and_load_gguf(moe.empty(), None, tmp_path / "codes")


def test_int4_experts_beside_fp8_without_its_own(moe, tmp_path, capsys):
    rest = quantized(moe, tmp_path / "fp8", everywhere(BlockFp8()))
    experts = quantized(moe, tmp_path / "int4", experts_only(KIMI))
    stored = load_file(rest.folder / "model.safetensors")
    save_file(
        {name: part for name, part in stored.items() if "experts.3." not in name}, rest.folder / "model.safetensors"
    )
    int4 = {name: weight for name, weight in experts.stock.state_dict().items() if ".experts." in name}
    rest.stock.load_state_dict(int4, strict=False)

    tiny.assert_same_logits(loaded(rest, "reference", expert_weights=experts.folder), rest.stock)
    plan = planned(capsys, rest.folder, "--expert_weights", experts.folder)
    assert expert_types(plan) == {"INT4_G32_SYM"}
    assert plan["expert_weights"].startswith(str(experts.folder))


def test_experts_that_awq_has_rescaled_work_only_with_their_own_norms(moe, tmp_path, no_reads):
    rescaled, scales = copy.deepcopy(moe.stock).requires_grad_(False), torch.linspace(0.7, 1.4, 64)
    for layer in rescaled.model.layers:
        layer.post_attention_layernorm.weight /= scales
        layer.mlp.gate.weight *= scales
        layer.mlp.experts.gate_up_proj *= scales
    tiny.assert_same_logits(rescaled, moe.stock)
    rescaled.save_pretrained(tmp_path)
    with pytest.raises(KTransformersError, match=r"do not go with .* a quantizer such as AWQ"):
        loaded(moe, expert_weights=tmp_path)


def test_gguf_experts_beside_safetensors(tmp_path):
    gguf, reference = FIXTURES / "mixtral.gguf", np.load(FIXTURES / "mixtral.npz")
    dense = tmp_path / "dense.yaml"
    dense.write_text("- {match: {name: ''}, replace: {class: default}}")
    state = optimize_and_load_gguf(tiny.empty(load_config(gguf)), dense).state_dict()
    hollow = AutoModelForCausalLM.from_config(load_config(gguf), dtype=torch.float32)
    hollow.load_state_dict({name: weight * (".experts." not in name) for name, weight in state.items()})
    hollow.save_pretrained(tmp_path / "hollow")

    ids, expected = torch.from_numpy(reference["input_ids"]).view(1, -1), torch.from_numpy(reference["logits"])
    model = loaded(tiny.Saved(None, tmp_path / "hollow"), expert_weights=gguf)
    assert (
        tiny.relative_error(tiny.logits(model, ids), expected)
        < 0.03
        < tiny.relative_error(tiny.logits(hollow, ids), expected)
    )


@pytest.mark.parametrize(
    ("model_type", "experts", "words"),
    [
        ("qwen3_moe", FIXTURES / "mixtral.gguf", "mixtral.gguf holds weights for another model"),
        ("qwen3_moe", "/no/such/experts.gguf", "/no/such/experts.gguf: no such file"),
        ("qwen3_moe", FIXTURES / "quantized_layers.safetensors", "quantized_layers.safetensors"),
        ("llama", FIXTURES / "mixtral.gguf", "has no routed experts"),
    ],
)
def test_experts_that_do_not_fit_are_refused(model_type, experts, words, tmp_path, no_reads):
    with pytest.raises(KTransformersError, match=words):
        loaded(tiny.saved(model_type, tmp_path), expert_weights=experts)
