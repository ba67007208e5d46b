"""RoPE whose angles depend on the sequence's length: each request gets what `generate` gives on a fresh model."""

import copy

import pytest
import torch

from ktransformers import optimize_and_load_gguf
from ktransformers.engine.scheduler import Scheduler
from tests.support import tiny
from tests.support.engine import ask, assert_as_stock, finish, prompt, start

ORIGINAL = {"original_max_position_embeddings": 80}
LONG = {
    "rope_type": "longrope",
    "rope_theta": 300.0,
    "factor": 6.4,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
}
SCALES = {"short_mscale": 1.0, "long_mscale": 1.3}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 300.0, "factor": 4.0}
SHORT = {"max_position_embeddings": 80}
BY_LAYER = {
    "rope_parameters": {"full_attention": DYNAMIC, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}},
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
CASES = {
    "longrope-native": ("llama", {"rope_parameters": LONG | ORIGINAL}, {}),
    "dynamic-native": ("llama", {"rope_parameters": DYNAMIC} | SHORT, {}),
    "dynamic-modules": ("qwen3_moe", {"rope_parameters": DYNAMIC} | SHORT, {"fuse": False}),
    "dynamic-unknown": ("olmo2", {"rope_parameters": DYNAMIC} | SHORT, {}),
    "dynamic-by-layer": ("gemma3_text", BY_LAYER | SHORT, {}),
    "dynamic-alpha": ("hunyuan_v1_moe", {"rope_parameters": DYNAMIC | {"alpha": 50.0}} | SHORT, {}),
    "phi3": ("phi3", {"rope_parameters": LONG | ORIGINAL} | ORIGINAL, {}),
    "phimoe": ("phimoe", {"rope_parameters": LONG | SCALES | ORIGINAL} | ORIGINAL, {}),
    "phimoe-yarn": ("phimoe", {"rope_parameters": DYNAMIC | {"rope_type": "yarn"} | SCALES | ORIGINAL}, {}),
}


def assert_as_fresh_stock(stock, *answers):
    for answer in answers:
        if not hasattr(stock.config, "original_max_position_embeddings"):
            assert_as_stock(copy.deepcopy(stock), answer)
            continue
        # Phi's `generate` reads all tokens again at the crossing. In older transformers it loses them instead.
        for count, token in enumerate(answer.tokens):
            expected = tiny.logits(stock, torch.tensor([answer.prompt + answer.ids[:count]]))[0, -1].log_softmax(-1)
            assert token.id == expected.argmax()
            assert token.logprob == pytest.approx(expected.max().item(), abs=2e-4)


@pytest.fixture(params=CASES)
def pair(request, tmp_path):
    model_type, overrides, options = CASES[request.param]
    saved = tiny.saved(model_type, tmp_path, **copy.deepcopy(overrides))
    return optimize_and_load_gguf(saved.empty(), **options), saved.stock


@pytest.mark.full(but=["longrope-native", "dynamic-native", "dynamic-by-layer", "phi3", "phimoe"])
def test_requests_below_across_and_beyond_the_original_length(pair):
    model, stock = pair
    scheduler = Scheduler(model, chunk_size=40)
    answers = [start(scheduler, prompt(200)[:length]) for length in (200, 70, 77, 80, 81, 120)]
    finish(scheduler)
    crossing = ask(scheduler, answers[1].prompt + answers[1].ids + prompt(2))
    assert_as_fresh_stock(stock, *answers, crossing)
    assert [answer.result.cached_tokens for answer in (answers[-1], crossing)] == [0, 75]


@pytest.mark.full(but=["dynamic-unknown-100", "phi3-76"])
@pytest.mark.parametrize("length", [76, 100])
def test_a_pause_changes_no_answer(pair, length):
    model, stock = pair
    scheduler = Scheduler(model)
    answer = start(scheduler, prompt(length), 12)
    while len(answer.ids) < 8:
        scheduler.step()
    scheduler._preempt(scheduler.running[0])
    finish(scheduler)
    assert_as_fresh_stock(stock, answer)
