"""Sliding-window layers keep their window and some checkpoints, in a pool much smaller than the full layers' one."""

from itertools import product
from unittest import mock

import pytest
import torch
from transformers import GptOssConfig

from ktransformers import optimize_and_load_gguf
from ktransformers.engine.scheduler import Scheduler
from ktransformers.families import family_of
from ktransformers.kernels.devices import CPU
from ktransformers.runtime.kv_cache.spec import Capacity
from tests.support import tiny
from tests.support.engine import ask, assert_as_stock, finish, prompt, start

WINDOW = 40


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sliding")
    saved = tiny.saved("gpt_oss", folder, sliding_window=WINDOW, max_position_embeddings=8192, num_hidden_layers=2)
    return optimize_and_load_gguf(saved.empty()), saved.stock


def small(model):
    with mock.patch("ktransformers.runtime.kv_cache.spec._SPARE_WINDOWS", 0):
        scheduler = Scheduler(model, max_total_tokens=8192, chunk_size=128, max_running=2)
    assert scheduler._kv_cache.pools[CPU, WINDOW].num_blocks == 17  # where the full layers have 128
    return scheduler


def test_the_real_gpt_oss_needs_little_more_than_its_full_layers():
    decoder = tiny.empty(GptOssConfig()).model
    specs = [family_of(decoder).cache_spec(layer).to(CPU, torch.float16).paged[0] for layer in decoder.layers]
    full_layers = 18 * 131072 * 8 * 128 * 2
    assert full_layers < Capacity(131072, step_tokens=2048).bytes_by_device(specs)[CPU] < 1.12 * full_layers


def test_the_engine_allocates_what_it_says(models):
    scheduler = small(models[0])
    pools = scheduler._kv_cache.pools.values()
    assert sum(cache.nbytes for pool in pools for cache in pool.caches.values()) == scheduler.limits.cache_bytes


def test_a_long_chat_is_continued_regenerated_and_edited(models):
    model, stock = models
    scheduler = small(model)
    first = ask(scheduler, prompt(2500))
    other = ask(scheduler, prompt(1200, 1))  # it takes all the blocks that can be spared
    second = ask(scheduler, first.prompt + first.ids + prompt(1100, 2))
    again = ask(scheduler, second.prompt)
    first_turn_edited = ask(scheduler, first.prompt[:-3] + prompt(9, 3))
    edited_far_back = ask(scheduler, first.prompt[:2300] + prompt(9, 4))
    answers = first, other, second, again, first_turn_edited, edited_far_back
    assert [answer.result.cached_tokens for answer in answers] == [0, 0, 2505, 3605, 2496, 2048]
    assert_as_stock(stock, second, again, first_turn_edited, edited_far_back)


def test_a_shared_system_prompt_gets_a_checkpoint(models):
    model, stock = models
    scheduler = small(model)
    answers = [ask(scheduler, prompt(300) + prompt(1200, seed), 2) for seed in (1, 2, 3)]
    assert [answer.result.cached_tokens for answer in answers] == [0, 0, 256]
    assert_as_stock(stock, answers[2])


def test_with_room_to_spare_any_block_can_be_resumed(models):
    scheduler = small(models[0])
    ask(scheduler, prompt(600))
    assert ask(scheduler, prompt(600)[:330] + prompt(5, 1)).result.cached_tokens == 320


def test_checkpoints_give_way_to_the_windows_in_use(models, monkeypatch):
    monkeypatch.setattr("ktransformers.engine.prefix_cache._CHECKPOINT_WINDOWS", 1)
    model, stock = models
    scheduler = small(model)
    answers = [start(scheduler, prompt(length, length % 7), 70) for length in (1500, 900, 60)]
    finish(scheduler)
    assert_as_stock(stock, *answers)


@pytest.mark.parametrize(("users", "turns", "length"), [(40, 2, 300), pytest.param(10, 7, 400, marks=pytest.mark.full)])
def test_many_chats_that_fit_the_cache_are_all_reused(users, turns, length, tmp_path):
    saved = tiny.saved("gpt_oss", tmp_path, sliding_window=128, max_position_embeddings=32768, num_hidden_layers=2)
    scheduler, chats = Scheduler(optimize_and_load_gguf(saved.empty())), [[] for _ in range(users)]
    for _, (user, chat) in product(range(turns), enumerate(chats)):
        answer = ask(scheduler, chat + prompt(length, user), 2)
        assert answer.result.cached_tokens == max(0, len(chat) - 1)
        chat[:] = answer.prompt + answer.ids
