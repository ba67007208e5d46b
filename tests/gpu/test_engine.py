"""Continuous batching with the layers on GPUs."""

import pytest
import torch

from ktransformers import load_config, optimize_and_load_gguf
from ktransformers.engine.scheduler import Scheduler
from tests.gpu.support.models import SMALL, assert_close, loaded, saved_in_bf16
from tests.support import tiny
from tests.support.engine import ask, expected_logprobs, finish, prompt, start
from tests.support.steps import Steps


def assert_like_stock(stock, *answers):
    """By the median, because of routing near-ties in bf16."""
    for answer in answers:
        assert answer.result.error is None
        expected = expected_logprobs(stock, answer)
        errors = [
            abs(value - row[id])
            for token, row in zip(answer.tokens, expected, strict=True)
            for id, value in token.top_logprobs
        ]
        assert torch.stack(errors).median() < 0.05


def check_overlapping_requests(model, stock):
    scheduler = Scheduler(model, chunk_size=80)
    first = start(scheduler, prompt(62), 5)
    scheduler.step()
    others = [start(scheduler, prompt(length, length), 3) for length in (25, 4)]
    finish(scheduler)
    branch = ask(scheduler, first.prompt[:40] + prompt(3, 9), 3)
    later = ask(scheduler, first.prompt + first.ids + prompt(2), 3)
    assert_like_stock(stock, first, *others, branch, later)
    assert (branch.result.cached_tokens, later.result.cached_tokens) == (0, 66)
    return scheduler


@pytest.mark.full
@pytest.mark.parametrize("name", ["deepseek", "qwen"])
def test_hybrid_requests_share_the_pool_that_was_planned(name, request):
    saved = request.getfixturevalue(name)
    limits = check_overlapping_requests(
        loaded(saved, device="cuda", gpu_experts=0, max_context=448), saved.stock
    ).limits
    assert (limits.context, limits.total_tokens) == (448, 448)


@pytest.mark.full
def test_modules_on_a_gpu(qwen):
    check_overlapping_requests(loaded(qwen, device="cuda", gpu_experts=3, fuse=False), qwen.stock)


@pytest.mark.full
@pytest.mark.parametrize("second", ["cuda:1", "cpu"])
def test_layers_on_two_devices(second, qwen, rules, request):
    if second != "cpu":
        request.getfixturevalue("two_gpus")
    operators = "ktransformers.operators"
    text = f"""
- match: {{name: 'mlp.experts$'}}
  replace: {{class: {operators}.experts.KTransformersExperts, kwargs: {{generate_device: cpu}}}}
  recursive: false
- match: {{name: '^model.layers.1($|\\.)'}}
  replace: {{class: default, kwargs: {{generate_device: '{second}'}}}}
"""
    scheduler = check_overlapping_requests(loaded(qwen, rules(text), device="cuda:0", gpu_experts=0), qwen.stock)
    assert scheduler._runner.native_layers == [0, 1]


@pytest.mark.full
def test_a_batch_between_two_sizes_takes_the_larger_graph(qwen, captures):
    scheduler = Scheduler(loaded(qwen, device="cuda", gpu_experts=0, max_context=1024))
    captures.clear()
    answers = [start(scheduler, prompt(2, seed), 2 if seed == 0 else 4) for seed in range(6)]
    finish(scheduler)
    assert_like_stock(qwen.stock, *answers)
    assert captures == [3]


@pytest.mark.full
def test_sliding_layers_on_a_gpu(tmp_path):
    saved = saved_in_bf16(tiny.config("gpt_oss", sliding_window=12, **SMALL), tmp_path)
    check_overlapping_requests(loaded(saved, device="cuda", gpu_experts=0, max_context=448), saved.stock)


def test_a_batch_takes_embeddings_and_gives_any_outputs(qwen):
    steps, ids = Steps(loaded(qwen, device="cuda", gpu_experts=0, max_context=1024)), tiny.ids(9, batch=2)
    embeddings, expected = qwen.stock.get_input_embeddings()(ids).detach(), tiny.logits(qwen.stock, ids)
    logits = steps.run([(0, embeddings[0, :1].bfloat16(), None), (1, embeddings[1].bfloat16(), [0, 2, 3, 8])])
    assert_close(logits, torch.cat([expected[0, :1], expected[1, [0, 2, 3, 8]]]))


def test_a_hook_that_was_set_on_every_layer_before_loading_and_then_removed(qwen):
    empty = tiny.empty(load_config(qwen.folder))
    hooks = [layer.register_forward_hook(lambda *_: None) for layer in empty.model.layers]
    model = optimize_and_load_gguf(empty, device="cuda", gpu_experts=0, max_context=256)
    hooks[1].remove()
    assert_like_stock(qwen.stock, ask(Scheduler(model), prompt(5), 2))
