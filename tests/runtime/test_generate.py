"""Every way of calling a stock model gives the stock model's result."""

import copy
import json
import pickle
import shutil

import pytest
import torch
from transformers import AutoTokenizer, DynamicCache, TextIteratorStreamer, pipeline

from ktransformers import KTransformersError, load, optimize_and_load_gguf
from ktransformers.compat import CACHE_KEYWORD
from tests.support import families, tiny


@pytest.fixture(scope="module")
def model(moe):
    return optimize_and_load_gguf(moe.empty(dtype=torch.bfloat16))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 4},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 5},
        {"use_cache": False},
    ],
    ids=str,
)
def test_modes(model, moe, options):
    def run(each):
        torch.manual_seed(1)
        return each.generate(tiny.ids(8).repeat(1, 3), max_new_tokens=12, **options)

    assert torch.equal(run(model), run(moe.stock))


def test_a_left_padded_batch(model, moe):
    ids = tiny.ids(10, batch=3)
    mask = (torch.arange(10) >= torch.tensor([[0], [4], [9]])).long()
    ours, stock = (each.generate(ids * mask, attention_mask=mask, max_new_tokens=8) for each in (model, moe.stock))
    assert torch.equal(ours, stock)


def test_a_cache_carried_across_calls(model, moe):
    cache = {CACHE_KEYWORD: DynamicCache(config=model.config)}
    longer = torch.cat([model.generate(tiny.ids(), max_new_tokens=5, **cache), tiny.ids(6)], dim=1)
    assert torch.equal(model.generate(longer, max_new_tokens=8, **cache), moe.stock.generate(longer, max_new_tokens=8))


def test_a_streamer(model, moe):
    tokenizer = AutoTokenizer.from_pretrained(moe.folder)
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    model.generate(tiny.ids(), max_new_tokens=10, streamer=streamer)
    assert "".join(streamer) == tokenizer.decode(moe.stock.generate(tiny.ids(), max_new_tokens=10)[0, 24:])


def test_the_pipeline(moe):
    model, tokenizer = load(moe.folder)
    ours, stock = (
        pipeline("text-generation", model=each, tokenizer=tokenizer) for each in (model, copy.deepcopy(moe.stock))
    )
    assert ours("Hello", max_new_tokens=8, do_sample=False) == stock("Hello", max_new_tokens=8, do_sample=False)


def test_hidden_states_and_router_logits(model, moe):
    ours, stock = (
        each(tiny.ids(), output_hidden_states=True, output_router_logits=True) for each in (model, moe.stock)
    )
    assert len(ours.hidden_states) == tiny.LAYERS + 1
    torch.testing.assert_close(ours.hidden_states, stock.hidden_states, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.router_logits, stock.router_logits, atol=1e-4, rtol=1e-4)


def test_gradients_reach_the_inputs(model, moe):
    embeddings = torch.randn(1, 6, 64, requires_grad=True)
    ours, stock = (
        torch.autograd.grad(each(inputs_embeds=embeddings).logits.sum(), embeddings) for each in (model, moe.stock)
    )
    torch.testing.assert_close(ours, stock, atol=1e-3, rtol=1e-3)


def test_device_and_dtype_are_what_runs_and_the_class_is_untouched(model, moe):
    assert (model.device, model.dtype) == (torch.device("cpu"), torch.float32)
    assert type(model) is type(moe.stock)
    assert not any(module.training for module in model.modules())
    assert torch.equal(tiny.logits(model, tiny.ids().int()), tiny.logits(model))


def test_conversions_that_change_nothing_work(model):
    assert model.to("cpu") is model.float() is model.cpu() is model.to(torch.float32) is model


@pytest.mark.parametrize(
    "action",
    [
        lambda model, _: model.half(),
        lambda model, _: model.to(torch.bfloat16),
        lambda model, _: model.to("meta"),
        lambda model, _: model.cuda(),
        lambda model, _: model.model.double(),
        lambda model, _: model.lm_head.half(),
        lambda model, _: model.lm_head.weight.zero_(),
        lambda model, _: model.lm_head.weight.data.mul_(2),
        lambda model, _: model.lm_head.weight.data[6].zero_(),
        lambda model, _: model.lm_head.weight.__setitem__(5, 0),
        lambda model, _: setattr(model.lm_head.weight, "data", torch.zeros(300, 64)),
        lambda model, _: setattr(model.lm_head, "weight", torch.nn.Parameter(torch.zeros(300, 64))),
        lambda model, _: model.resize_token_embeddings(400),
        lambda model, _: pickle.dumps(model),
        lambda model, _: optimize_and_load_gguf(model),
        lambda model, _: model(torch.tensor([[tiny.VOCABULARY]])),
        lambda model, folder: model.save_pretrained(folder),
    ],
)
def test_what_cannot_work_raises_and_does_no_harm(model, moe, action, tmp_path):
    with pytest.raises(KTransformersError):
        action(model, tmp_path)
    tiny.assert_same_logits(model, moe.stock)
    assert not any(tmp_path.iterdir())


def test_a_deep_copy_shares_the_weights(model, moe):
    twin = copy.deepcopy(model)
    assert twin.lm_head.weight.matrix is model.lm_head.weight.matrix
    tiny.assert_same_logits(twin, moe.stock)


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_non_finite_logits_raise(tmp_path, quantize):
    saved = tiny.saved("qwen3_moe", tmp_path)
    saved.stock.model.layers[0].mlp.experts.gate_up_proj.data[:, 0, 0] = torch.nan
    saved.stock.save_pretrained(tmp_path)
    with pytest.raises(KTransformersError, match="non-finite"):
        optimize_and_load_gguf(saved.empty(), quantize=quantize).generate(tiny.ids(), max_new_tokens=2)
    with pytest.raises(KTransformersError, match="non-finite"):
        optimize_and_load_gguf(saved.empty(), quantize=quantize)(tiny.ids(), return_dict=False)


def test_a_packed_weight_reads_like_the_stock_one(model, moe):
    ours, stock = model.lm_head.weight, moe.stock.lm_head.weight.detach()
    model.tie_weights()
    assert ours[3, :5].tolist() == stock[3, :5].tolist()
    assert (ours.numpy() == stock.numpy()).all()
    torch.testing.assert_close(torch.ones(2, 64) @ ours.T, torch.ones(2, 64) @ stock.T)
    assert not ours[2:4].clone().zero_().any()


def test_the_checkpoints_generation_defaults_apply_unless_the_user_set_others(moe, tmp_path):
    folder = shutil.copytree(moe.folder, tmp_path / "model")
    tokens = moe.stock.generate(tiny.ids(), max_new_tokens=1)
    defaults = {"eos_token_id": [2, tokens[0, -1].item()], "do_sample": True, "temperature": 0.6, "top_k": 20}
    (folder / "generation_config.json").write_text(json.dumps(defaults), encoding="utf-8-sig")
    model = moe.empty()
    model.generation_config.top_k = 1
    optimize_and_load_gguf(model, gguf_path=folder)
    assert (model.generation_config.temperature, model.generation_config.top_k) == (0.6, 1)
    assert torch.equal(model.generate(tiny.ids(), max_new_tokens=20), tokens)


def test_a_top_k_of_minus_one_is_off(moe, tmp_path):
    folder = shutil.copytree(moe.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": -1}')
    assert optimize_and_load_gguf(moe.empty(), gguf_path=folder).generation_config.top_k == 0


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"temp": 0.5, "top_k": 0, "top_p": 0.75}, {"do_sample": True, "temperature": 0.5, "top_k": 0, "top_p": 0.75}),
        ({"top_k": 20, "penalty_repeat": 1.25}, {"do_sample": None, "top_k": None, "repetition_penalty": 1.25}),
    ],
)
def test_a_ggufs_sampling_keys_apply(keys, expected, tmp_path):
    stock = families.stock("qwen3")
    contents = families.contents(stock)
    contents.keys |= {f"general.sampling.{key}": value for key, value in keys.items()}
    model = optimize_and_load_gguf(tiny.empty(stock.config), gguf_path=contents.write(tmp_path / "model.gguf"))
    assert {name: getattr(model.generation_config, name) for name in expected} == expected
