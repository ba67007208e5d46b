"""After a call that failed or was interrupted, its cache gives the stock model's results or is refused."""

import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.compat import CACHE_KEYWORD
from ktransformers.errors import KTransformersWarning
from tests.runtime.test_model_runner import assert_close
from tests.support import families, tiny

IDS = tiny.ids(30)
REFUSAL = "half updated by a call that failed or was interrupted"

# The config, the options of loading, and whether a cache with tokens in it can be restored.
MODELS = {
    "native": (lambda: families.config("qwen3_moe"), {}, True),
    "modules": (lambda: families.config("qwen3_moe"), {"fuse": False}, True),
    "latent": (lambda: families.config("deepseek_v3"), {}, True),
    "latent modules": (lambda: families.config("deepseek_v3"), {"fuse": False}, True),
    "wide window": (lambda: families.config("gpt_oss", sliding_window=100), {}, True),
    "no family": (lambda: tiny.config("phimoe"), {}, True),
    "full window": (lambda: families.config("mixtral", sliding_window=7), {}, False),
    "recurrent": (lambda: families.config("qwen3_next"), {}, False),
    "indexer": (lambda: tiny.config("deepseek_v32"), {}, True),
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    loaded = {}

    def get(name):
        if name not in loaded:
            config, options, _ = MODELS[name]
            stock, folder = tiny.stock(config()), tmp_path_factory.mktemp("model")
            stock.save_pretrained(folder)
            loaded[name] = optimize_and_load_gguf(tiny.empty(stock.config), None, folder, threads=1, **options), stock
        return loaded[name]

    with torch.no_grad():
        yield get


def interrupt(*_):
    raise KeyboardInterrupt


def crash(*_):
    raise RuntimeError


FAILURES = {
    "Ctrl-C in a layer": (lambda model: model.model.layers[2].register_forward_pre_hook(interrupt), KeyboardInterrupt),
    "error in a layer": (lambda model: model.model.layers[1].register_forward_hook(crash), RuntimeError),
    "Ctrl-C in the head": (lambda model: model.lm_head.register_forward_pre_hook(interrupt), KeyboardInterrupt),
    "NaN logits": (lambda model: model.lm_head.register_forward_hook(lambda *x: x[2] * torch.nan), KTransformersError),
}


def fail(model, failure, ids, cache):
    install, error = FAILURES[failure]
    with install(model), pytest.raises(error):
        model(ids, **{CACHE_KEYWORD: cache})


def filled(model, length, cache=None):
    cache = DynamicCache(config=model.config) if cache is None else cache
    if length:
        for piece in IDS[:, :length].split(length - 1, dim=1):  # one token leaves native layers in their decoding state
            model(piece, **{CACHE_KEYWORD: cache})
    return cache


def assert_continues(models, cache, start):
    model, stock = models
    assert cache.get_seq_length() == start
    assert_close(model(IDS[:, start:], **{CACHE_KEYWORD: cache}).logits, tiny.logits(stock, IDS)[:, start:])


def assert_refused(model, cache):
    for call in (model, model.model, model.generate):
        with pytest.raises(KTransformersError, match=REFUSAL):
            call(IDS, **{CACHE_KEYWORD: cache})


@pytest.mark.parametrize("new", [1, 6])
@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("name", MODELS)
def test_a_cache_is_restored_or_refused(load, name, failure, new):
    model, _ = models = load(name)
    cache = filled(model, 20)
    fail(model, failure, IDS[:, :new], cache)
    if MODELS[name][2]:
        assert_continues(models, cache, 20)
    else:
        assert_refused(model, cache)
        assert_refused(model, copy.deepcopy(cache))
        assert_continues(models, filled(model, 0), 0)  # as the error advises


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("name", ["native", "latent modules", "full window", "recurrent"])
def test_a_cache_that_was_empty_is_empty_again(load, name, failure):
    model, _ = models = load(name)
    fail(model, failure, IDS[:, 10:], cache := filled(model, 0))
    assert_continues(models, cache, 0)


@pytest.mark.parametrize("failure", FAILURES)
def test_a_static_cache_is_refused_until_it_is_reset(load, failure):
    model, _ = models = load("native")
    cache = filled(model, 20, StaticCache(config=model.config, max_cache_len=64))
    fail(model, failure, IDS[:, :6], cache)
    assert_refused(model, cache)
    cache.reset()
    assert_continues(models, cache, 0)


def test_the_decoder_alone_with_its_cache_passed_by_position(load):
    model, _ = models = load("modules")
    cache = filled(model, 20)
    with model.model.layers[2].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model.model(IDS[:, :6], None, None, cache)
    assert_continues(models, cache, 20)


def test_an_interrupt_between_the_keys_and_the_values(load, monkeypatch):
    model, _ = models = load("modules")
    layer = (cache := filled(model, 20)).layers[1]

    def update_the_keys(keys, *args, **kwargs):
        layer.keys = torch.cat([layer.keys, keys], dim=2)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(layer, "update", update_the_keys)
        model(IDS[:, :6], **{CACHE_KEYWORD: cache})
    assert_continues(models, cache, 20)


def test_a_recurrent_state_that_no_layer_has_touched_stays_usable(load):
    model, _ = models = load("recurrent")
    cache = {CACHE_KEYWORD: filled(model, 20)}
    for ids in (torch.tensor([[tiny.VOCABULARY]]), tiny.ids(0), tiny.ids(250)):
        with pytest.raises(KTransformersError, match=r"outside the vocabulary|is empty|would hold"):
            model(ids, **cache)
    with pytest.raises(ValueError, match="max_new_tokens"):
        model.generate(IDS, max_new_tokens=0, **cache)
    assert_continues(models, cache[CACHE_KEYWORD], 20)


@pytest.mark.parametrize("name", ["native", "latent modules", "recurrent"])
def test_generate_takes_back_the_tokens_that_it_never_returned(load, name):
    model, stock = load(name)
    cache, options = filled(model, 20), {"min_new_tokens": 8, "max_new_tokens": 8}

    def interrupt_the_fifth(ids, scores):
        return interrupt() if ids.shape[1] == IDS.shape[1] + 4 else scores

    with pytest.raises(KeyboardInterrupt):
        model.generate(IDS, logits_processor=[interrupt_the_fifth], **options, **{CACHE_KEYWORD: cache})
    if MODELS[name][2]:
        assert torch.equal(model.generate(IDS, **options, **{CACHE_KEYWORD: cache}), stock.generate(IDS, **options))
    else:
        assert_refused(model, cache)


def test_a_copy_of_the_model_guards_its_own_calls(load):
    original, stock = load("native")
    model = copy.deepcopy(original)
    with original.register_forward_pre_hook(crash), original.model.register_forward_pre_hook(crash):
        fail(model, "Ctrl-C in the head", IDS[:, :6], cache := filled(model, 20))
        assert_continues((model, stock), cache, 20)
        assert torch.equal(model.generate(IDS, max_new_tokens=2), stock.generate(IDS, max_new_tokens=2))


def test_a_direct_call_of_forward_is_guarded_too(load):
    model, stock = load("native")
    cache = filled(model, 20)
    with model.lm_head.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model.forward(IDS[:, 20:], **{CACHE_KEYWORD: cache})
    assert cache.get_seq_length() == 20
    assert_close(model.forward(IDS[:, 20:], **{CACHE_KEYWORD: cache}).logits, stock(IDS).logits[:, 20:])


def test_a_state_dict_that_lacks_weights_says_so(load):
    with pytest.warns(KTransformersWarning, match="leaves out the weights that are packed"):
        load("native")[0].state_dict()
