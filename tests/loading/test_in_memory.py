"""`optimize_and_load_gguf` on a model that holds weights, against that same model before the call."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from transformers import AutoConfig, AutoModelForCausalLM

from ktransformers import KTransformersError, load, optimize_and_load_gguf
from ktransformers.convert.conversion import convert
from ktransformers.errors import KTransformersWarning
from ktransformers.operators.experts import KTransformersExperts
from ktransformers.operators.linear import KTransformersLinear
from ktransformers.optimize.optimize import plan_model
from ktransformers.optimize.options import Options
from tests.support import tiny


@torch.no_grad()
def tune(model):
    for parameter in model.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def tuned(folder, **options):
    return tune(AutoModelForCausalLM.from_pretrained(folder, **options))


def assert_gives(model, expected):
    torch.testing.assert_close(tiny.logits(model), expected, atol=1e-4, rtol=1e-4)


def before_the_head_loads(monkeypatch, action):
    def load(operator, real=KTransformersLinear.load):
        if operator.key == "lm_head":
            action()
        real(operator)

    monkeypatch.setattr(KTransformersLinear, "load", load)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_fine_tune_is_kept(moe, dtype):
    model = tuned(moe.folder, dtype=dtype)
    expected, weight = tiny.logits(copy.deepcopy(model).float()), model.lm_head.weight.float()
    assert_gives(optimize_and_load_gguf(model, fuse=dtype is torch.float32), expected)  # or the cache is 16 bits
    assert model.lm_head.weight.matrix.type.dtype is dtype
    assert torch.equal(model.gguf_loader.load_gguf_tensor("lm_head.weight"), weight)
    assert tiny.relative_error(tiny.logits(moe.stock), expected) > 0.1


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gpt_oss", "gemma3_text", "nemotron_h"])
def test_a_model_without_files_survives_an_interruption_and_then_loads(model_type, monkeypatch):
    """They have an absorbed projection, transposed and interleaved experts, tied weights, and experts without gates."""
    model = tiny.stock(tiny.config(model_type))
    before, expected, modules = copy.deepcopy(model.state_dict()), tiny.logits(model), list(model.modules())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_the_head_loads(patch, lambda: (_ for _ in ()).throw(KeyboardInterrupt))
        optimize_and_load_gguf(model, threads=torch.get_num_threads())  # another count changes torch's sums
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert list(model.modules()) == modules
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == model.config.tie_word_embeddings
    assert torch.equal(tiny.logits(model), expected)
    assert_gives(optimize_and_load_gguf(model), expected)


@pytest.mark.parametrize("quantize", [None, "q4_0"])
def test_no_memory_halfway_loses_nothing(quantize, monkeypatch):
    model = tiny.stock(tiny.config("qwen3_moe")).bfloat16()
    before = copy.deepcopy(model.state_dict())
    before_the_head_loads(monkeypatch, lambda: (_ for _ in ()).throw(MemoryError))
    with pytest.raises(KTransformersError, match="refused memory"):
        optimize_and_load_gguf(model, quantize=quantize)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_quantize_rounds_them_as_it_rounds_the_saved_file(moe, tmp_path):
    (model := tuned(moe.folder)).save_pretrained(tmp_path)
    original = weakref.ref(model.lm_head.weight)
    from_file = optimize_and_load_gguf(moe.empty(), None, tmp_path, quantize="q4_0")
    assert torch.equal(tiny.logits(optimize_and_load_gguf(model, quantize="q4_0")), tiny.logits(from_file))
    assert original() is None
    with pytest.raises(KTransformersError, match="freed after loading"):
        model.gguf_loader.load_gguf_tensor("lm_head.weight")


def test_originals_are_freed_as_they_are_packed_and_the_plan_counts_on_it(monkeypatch):
    model = tiny.stock(tiny.config("qwen3_moe", num_experts=64))
    size = sum(parameter.nbytes for parameter in model.parameters())
    needed = plan_model(model, None, None, Options()).bytes_by_device()[torch.device("cpu")]
    monkeypatch.setattr("ktransformers.kernels.devices.available_memory", lambda _: needed - size // 2)

    kept = model.state_dict()
    with pytest.raises(KTransformersError, match="of memory on cpu"):
        optimize_and_load_gguf(model)
    del kept

    originals, left = [weakref.ref(parameter) for parameter in model.parameters()], []
    before_the_head_loads(monkeypatch, lambda: left.extend(each().shape for each in originals if each() is not None))
    optimize_and_load_gguf(model)
    assert left == [(tiny.VOCABULARY, 64)]


def test_weights_are_tied_as_the_model_has_them_and_not_as_its_config_says():
    tied, untied = (tiny.stock(tiny.config("llama", tie_word_embeddings=True)) for _ in range(2))
    untied.lm_head.weight = nn.Parameter(torch.randn_like(untied.lm_head.weight) / 8)
    for model in (tied, untied):
        expected = tiny.logits(model)
        assert_gives(optimize_and_load_gguf(model), expected)
        assert (model.lm_head.weight.matrix is model.model.embed_tokens.weight.matrix) == (model is tied)


@pytest.mark.parametrize("is_meta", [False, True])
def test_a_state_dict_that_was_loaded_by_hand_is_kept(moe, is_meta):
    source = tuned(moe.folder)
    model = moe.empty() if is_meta else AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(moe.folder))
    model.load_state_dict(source.state_dict(), assign=is_meta)
    tiny.assert_same_logits(optimize_and_load_gguf(model), source)


def test_a_model_built_from_its_config_still_gets_the_files(moe):
    def build():
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(moe.folder)).eval()

    with pytest.warns(KTransformersWarning, match="look untrained"):
        tiny.assert_same_logits(optimize_and_load_gguf(build()), moe.stock)

    model = build()
    nn.init.normal_(model.model.norm.weight)
    with pytest.raises(KTransformersError, match=r'gguf_path=model.name_or_path.*model.name_or_path = ""'):
        optimize_and_load_gguf(model)
    tiny.assert_same_logits(optimize_and_load_gguf(copy.deepcopy(model), gguf_path=model.name_or_path), moe.stock)
    model.name_or_path, expected = "", tiny.logits(model)
    assert_gives(optimize_and_load_gguf(model), expected)


def test_a_named_source_wins(moe, rules):
    tiny.assert_same_logits(optimize_and_load_gguf(tuned(moe.folder), None, moe.folder), moe.stock)
    with pytest.warns(KTransformersWarning, match="take their place"):
        model = optimize_and_load_gguf(tuned(moe.folder), rules(f"weights: {moe.folder}\nrules: []"))
    tiny.assert_same_logits(model, moe.stock)


def test_experts_from_a_second_source_join_the_held_weights(moe):
    model = AutoModelForCausalLM.from_pretrained(moe.folder)
    tune(model.model.layers[1].self_attn)
    expected = tiny.logits(model)
    model.model.layers[0].mlp.experts.to("meta")
    tune(model.model.layers[2].mlp.experts)
    with pytest.raises(KTransformersError, match=r"only some of its weights.*layers.0.mlp.experts"):
        optimize_and_load_gguf(model)
    assert_gives(optimize_and_load_gguf(model, expert_weights=moe.folder), expected)


def test_offloaded_weights_are_read_from_where_they_are(moe, tmp_path):
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    places |= {f"model.layers.{index}": "disk" if index % 2 else "cpu" for index in range(tiny.LAYERS)}
    model = AutoModelForCausalLM.from_pretrained(moe.folder, device_map=places, offload_folder=tmp_path)
    assert model.model.layers[1].mlp.experts.down_proj.is_meta
    tune(model.model.layers[0])
    expected = tiny.logits(model)
    assert_gives(optimize_and_load_gguf(model), expected)
    assert isinstance(model.model.layers[1].mlp.experts, KTransformersExperts)


def test_computed_weights_are_refused_until_they_are_plain(moe):
    model = tuned(moe.folder)
    parametrizations.weight_norm(model.lm_head)
    expected = tiny.logits(model)
    with pytest.raises(KTransformersError, match="lm_head are computed from others"):
        optimize_and_load_gguf(model)
    parametrize.remove_parametrizations(model.lm_head, "weight")
    assert_gives(optimize_and_load_gguf(model), expected)


def test_a_model_that_transformers_has_quantized_is_refused_and_its_files_load(moe, tmp_path):
    convert(str(moe.folder), str(tmp_path / "out"), "w8a16", None, False)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    with pytest.raises(KTransformersError, match=r"Load its files with ktransformers.load"):
        optimize_and_load_gguf(model)
    assert tiny.relative_error(tiny.logits(load(tmp_path / "out", rules="reference")[0]), tiny.logits(model)) < 1e-4
