"""From files to a loaded model."""

import copy
import gc
import json
import shutil
import weakref
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from ktransformers import KTransformersError, machine, optimize_and_load_gguf
from ktransformers.errors import KTransformersWarning
from tests.support import blocks, tiny, topologies

FIXTURES = Path(__file__).parents[1] / "fixtures"

_SHAPE = {"vocab_size": 384, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_SHAPE |= {"num_key_value_heads": 2, "rope_theta": 1e6, "rms_norm_eps": 1e-6, "num_local_experts": 8}
CONFIGS = {
    "mixtral": _SHAPE | {"intermediate_size": 64, "num_experts_per_tok": 2},
    "qwen3_moe": _SHAPE
    | {"moe_intermediate_size": 64, "num_experts_per_tok": 3, "head_dim": 64, "norm_topk_prob": True},
    "deepseek_v3": json.loads((FIXTURES / "deepseek_v3.config.json").read_text()),
}


def fixture_model(family, **overrides):
    values = {name: value for name, value in CONFIGS[family].items() if name != "model_type"}
    return tiny.empty(AutoConfig.for_model(family, **copy.deepcopy(values) | overrides))


@pytest.mark.parametrize(
    "name", ["mixtral.gguf", "deepseek_v3.kv_b.gguf", "deepseek_v3.split_kv_b.gguf", "qwen3_moe-00003-of-00004.gguf"]
)
@pytest.mark.parametrize("nodes", [["0-1"], ["0", "1", "2"]], ids=["1 node", "3 nodes"])
def test_files_from_another_converter(name, nodes, monkeypatch, tmp_path):
    topologies.describe(monkeypatch, tmp_path, nodes)
    family = name.replace("-", ".").partition(".")[0]
    expected = np.load(FIXTURES / f"{family}.npz")
    model = optimize_and_load_gguf(fixture_model(family), gguf_path=FIXTURES / name)
    logits = tiny.logits(model, torch.tensor(expected["input_ids"]).view(1, -1))[0]
    assert tiny.relative_error(logits, torch.tensor(expected["logits"]).float()) < 0.03
    assert 378 in np.ravel(model.generation_config.eos_token_id)


@pytest.mark.parametrize("kind", ["q8_0", "Q4_0"])
def test_quantize_rounds_as_gguf_py_does_and_spares_routers(kind, tmp_path):
    saved = tiny.saved("qwen2_moe", tmp_path, moe_intermediate_size=48)
    for name, weight in saved.stock.state_dict().items():
        if weight.ndim > 1 and weight.shape[-1] % 32 == 0 and not name.endswith("gate.weight"):
            rounded = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[kind.upper()])
            weight.copy_(torch.tensor(blocks.dequantize(rounded, kind.upper())))
    tiny.assert_same_logits(optimize_and_load_gguf(saved.empty(), "reference", quantize=kind), saved.stock)
    model = optimize_and_load_gguf(saved.empty(), quantize=kind)
    assert 1e-4 < tiny.relative_error(tiny.logits(model), tiny.logits(saved.stock)) < 0.03


def test_quantize_warns_when_it_finds_nothing_to_round(moe, rules):
    with pytest.warns(KTransformersWarning, match="has no effect"):
        optimize_and_load_gguf(moe.empty(), rules("[]"), quantize="q8_0")


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_a_tied_head_shares_the_embeddings_memory(quantize, tmp_path, rules):
    saved = tiny.saved("llama", tmp_path, tie_word_embeddings=True)
    model = optimize_and_load_gguf(saved.empty(), quantize=quantize)
    assert model.lm_head.weight.matrix is model.model.embed_tokens.weight.matrix
    dense = optimize_and_load_gguf(saved.empty(), rules("[]"))
    assert dense.lm_head.weight is dense.model.embed_tokens.weight


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_sharded_checkpoints_of_any_float_type(dtype, moe, tmp_path, monkeypatch):
    monkeypatch.setattr("ktransformers.weights.tensor.CHUNK_WEIGHTS", 1)  # every tensor takes several reads
    stock = copy.deepcopy(moe.stock).to(dtype)
    folder = tmp_path / "modèle à moi"
    stock.save_pretrained(folder, max_shard_size="200kB")
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    monkeypatch.setenv("HOME", str(tmp_path))
    for source in ("~/modèle à moi", max(folder.glob("*.safetensors"))):
        tiny.assert_same_logits(
            optimize_and_load_gguf(moe.empty(), gguf_path=source, fuse=False), stock
        )  # no fp16 cache


@pytest.mark.parametrize("context", [init_empty_weights, lambda: torch.device("cpu")])
@pytest.mark.filterwarnings("ignore:the model.s weights look untrained")
def test_other_ways_to_build_the_model(context, tmp_path):
    saved = tiny.saved("deepseek_v3", tmp_path, tie_word_embeddings=True)
    with context():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path), dtype=torch.bfloat16)
    tiny.assert_same_logits(optimize_and_load_gguf(model), saved.stock)


def test_the_call_may_stay_inside_the_meta_block(moe):
    with torch.device("meta"):
        model = optimize_and_load_gguf(moe.empty())
    tiny.assert_same_logits(model, moe.stock)


def test_a_model_without_a_head(moe):
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.from_pretrained(moe.folder))
    torch.testing.assert_close(
        optimize_and_load_gguf(model)(tiny.ids())[0], moe.stock.model(tiny.ids())[0], atol=1e-4, rtol=0
    )


def test_the_model_outlives_its_files(moe, tmp_path):
    model = optimize_and_load_gguf(moe.empty(), gguf_path=shutil.copytree(moe.folder, tmp_path / "copy"))
    shutil.rmtree(tmp_path / "copy")
    tiny.assert_same_logits(model, moe.stock)


def test_a_buffer_that_cannot_be_computed_is_an_error(moe, no_reads):
    model = moe.empty()
    model.model.norm.register_buffer("table", torch.empty(3, device="meta"), persistent=False)
    with pytest.raises(KTransformersError, match=r"model\.norm\.table is in no checkpoint"):
        optimize_and_load_gguf(model)


def test_a_deleted_model_makes_room_for_the_next(tmp_path, monkeypatch):
    saved = tiny.saved("qwen3_moe", tmp_path)
    first = optimize_and_load_gguf(saved.empty())
    gc.collect()  # which ages it, so that only a full collection finds it later
    alive = weakref.ref(first)
    del first
    monkeypatch.setattr("ktransformers.machine.available_memory", lambda: 1000 if alive() else 1 << 34)
    assert machine.available_memory() == 1000
    assert optimize_and_load_gguf(saved.empty()).device.type == "cpu"
