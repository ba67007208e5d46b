"""Graphs, and the blocks that they address."""

import copy
import threading
from itertools import product

import pytest
import torch
from transformers import DynamicCache

from ktransformers import KTransformersError
from ktransformers.compat import CACHE_KEYWORD
from ktransformers.errors import KTransformersWarning
from ktransformers.kernels.gpu import handoff, rope
from ktransformers.runtime.gpu import executor, frame
from tests.gpu.support.models import SMALL, assert_close, assert_matches, in_pieces, loaded, saved_in_bf16
from tests.support import tiny


@pytest.fixture
def model(qwen, captures):
    model = loaded(qwen, device="cuda", gpu_experts=3, max_context=256)
    captures.clear()
    return model


def new_cache(model):
    return DynamicCache(config=model.config)


def pool_of(model):
    [pool] = model.model.forward.gpu_pools().values()
    return pool


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen", "deepseek"])
def test_one_graph_serves_every_block_and_every_call(name, request, captures):
    saved = request.getfixturevalue(name)
    model = loaded(saved, device="cuda", gpu_experts=3, max_context=256)
    captures.clear()
    assert_matches(model, saved.stock, (62, 1, 1, 1, 1, 61, 1, 1, 1))
    assert_matches(model, saved.stock, (3, 1, 1, 1))
    assert captures == [10]


def test_a_padded_batch_writes_each_slot_once(qwen, monkeypatch):
    model, steps = loaded(qwen, device="cuda", gpu_experts=0, use_cuda_graph=False), []

    def record(*arguments):
        steps.append(arguments[-2].tolist())
        rope.transform_and_cache(*arguments)

    monkeypatch.setattr(frame, "transform_and_cache", record)
    assert_matches(model, qwen.stock, (1,), batch=5)
    assert steps and all(len(set(slots[:5])) == 5 and slots[5:] == [rope.PAD_SLOT_ID] for slots in steps)


def test_replays_equal_eager_steps(model, qwen, captures):
    eager = loaded(qwen, device="cuda", gpu_experts=3, max_context=256, use_cuda_graph=False)
    captures.clear()
    expected = in_pieces(eager, tiny.ids(9), [5, 1, 1, 1, 1])
    assert not captures
    torch.testing.assert_close(in_pieces(model, tiny.ids(9), [5, 1, 1, 1, 1]), expected, atol=0.02, rtol=0)


@pytest.mark.full
def test_each_batch_size_has_its_graph_and_the_oldest_goes(qwen, captures, monkeypatch):
    model = loaded(qwen, device="cuda", gpu_experts=0, max_context=9 * 64)
    captures.clear()
    monkeypatch.setattr(executor, "_KEPT_GRAPHS", 2)
    for batch in (1, 3, 1, 9, 3):
        assert_matches(model, qwen.stock, (2, 1, 1), batch)
    assert captures == [4, 2, 2, 2]


@pytest.mark.full
def test_the_pool_grows_past_the_planned_context(qwen):
    model = loaded(qwen, device="cuda", gpu_experts=0, max_context=64)
    assert_matches(model, qwen.stock, (62, 1, 1, 1, 1, 1))
    assert pool_of(model).num_blocks == 2


def test_a_pool_that_cannot_grow_says_so_and_keeps_nothing(model, qwen, monkeypatch):
    pool = pool_of(model)

    class RoomForOne(dict):
        def __setitem__(self, layer, blocks):
            if layer == (1, 0):
                raise torch.OutOfMemoryError
            super().__setitem__(layer, blocks)

    monkeypatch.setattr(pool, "caches", RoomForOne(pool.caches))
    with pytest.raises(KTransformersError, match="cannot grow from 256 to 320 tokens"):
        in_pieces(model, tiny.ids(2, batch=5), 2)
    assert [len(blocks) for blocks in pool.caches.values()] == [4, 4]
    assert_matches(model, qwen.stock, (3, 1, 1))


@pytest.mark.full
def test_a_cache_keeps_its_blocks_until_it_is_dropped(model, qwen, captures):
    ids, cache, pool = tiny.ids(12), new_cache(model), pool_of(model)
    in_pieces(model, ids[:, :8], [7, 1], cache)
    assert_matches(model, qwen.stock, (30, 1, 1, 1))
    assert_close(in_pieces(model, ids[:, 8:], 1, cache), tiny.logits(qwen.stock, ids)[:, 8:])
    assert len(captures) == 1 and len(pool.free) == pool.num_blocks - 1
    del cache
    assert len(pool.free) == pool.num_blocks


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen", "deepseek"])
def test_the_cache_is_a_stock_one_to_those_who_look(name, request):
    saved = request.getfixturevalue(name)
    model, ids = loaded(saved, device="cuda", gpu_experts=0), tiny.ids(14)
    cache, stock_cache, expected = new_cache(model), new_cache(model), tiny.logits(saved.stock, ids)
    in_pieces(model, ids[:, :12], [11, 1], cache)
    cache.crop(-2)
    twin = copy.deepcopy(cache)
    in_pieces(saved.stock, ids[:, :10], 10, stock_cache)
    for ours, theirs in zip(twin.layers, stock_cache.layers, strict=True):
        assert type(ours) is type(theirs)
        assert_close(ours.keys.cpu().float(), theirs.keys)
        assert_close(ours.values.cpu().float(), theirs.values)
    for each in (cache, twin):
        assert_close(in_pieces(model, ids[:, 10:], 1, each), expected[:, 10:])


@pytest.mark.full
def test_padding_and_chunks(qwen, monkeypatch):
    monkeypatch.setattr("ktransformers.optimize.plan.vram._CHUNKS", (20,))
    model = loaded(qwen, device="cuda", gpu_experts=0, gpu_prefill_threshold=0)
    ids, sizes = tiny.ids(27, batch=3), [4, 20, 1, 1, 1]
    mask = (torch.arange(27) >= torch.tensor([[0], [7], [22]])).long()
    actual, expected = (in_pieces(each, ids, sizes, mask=mask) for each in (model, qwen.stock))
    for row, seen in enumerate(mask.bool()):
        assert_close(actual[row, seen], expected[row, seen])
    assert_close(actual[:, -3:], expected[:, -3:])


@pytest.mark.full
def test_beam_search(gpu, model, qwen):
    settings = {"num_beams": 2, "min_new_tokens": 4, "max_new_tokens": 4, "length_penalty": 0.0}
    output = model.generate(tiny.ids(5).to(gpu.device), output_scores=True, return_dict_in_generate=True, **settings)
    ids = output.sequences.cpu()
    score = tiny.logits(qwen.stock, ids).log_softmax(-1)[0, 4:-1].gather(1, ids[0, 5:, None]).sum()
    assert abs(output.sequences_scores.item() - score) < 0.15


@pytest.mark.full(but=["1"])
@pytest.mark.parametrize("tokens", [1, 5, 18, 40])
def test_the_host_never_waits_inside_native_layers(gpu, deepseek, tokens, no_host_sync):
    model = loaded(deepseek, device="cuda", gpu_experts=2, gpu_prefill_threshold=30, quantize="q8_0")
    cache = new_cache(model)
    in_pieces(model, tiny.ids(4), [3, 1], cache)
    embeddings = torch.randn(1, tokens, 64).to(gpu.device, torch.bfloat16)
    with torch.no_grad(), no_host_sync():
        hidden = model.model(inputs_embeds=embeddings, **{CACHE_KEYWORD: cache}).last_hidden_state
    assert hidden.isfinite().all() and cache.get_seq_length() == 4 + tokens


@pytest.mark.full
def test_inference_mode_may_come_and_go(qwen):
    with torch.inference_mode():
        model = loaded(qwen, device="cuda", gpu_experts=2, gpu_prefill_threshold=4, refresh_gpu_experts=True)
        assert_matches(model, qwen.stock, (4, 1, 1))
    assert_matches(model, qwen.stock, (7, 1, 1))


@pytest.mark.full
@pytest.mark.parametrize("mode", [{"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_other_modes_of_generate(gpu, model, qwen, mode, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("transformers compiles the model"))
    settings = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(tiny.ids(3).repeat(1, 2).to(gpu.device), **settings, **mode)
    assert_close(torch.stack(output.logits, 1).cpu(), tiny.logits(qwen.stock, output.sequences.cpu())[:, 5:-1])


@pytest.mark.full
def test_threads_take_turns(model, qwen):
    prompts, results = [tiny.ids(length) for length in (6, 7, 8)], {}

    def work(ids):
        results[ids.shape[1]] = in_pieces(model, ids, [ids.shape[1] - 3, 1, 1, 1])

    threads = [threading.Thread(target=work, args=(ids,)) for ids in prompts]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    for ids in prompts:
        assert_close(results[ids.shape[1]], tiny.logits(qwen.stock, ids))


class TestFallbacks:
    def test_without_signals_the_cpu_runs_between_graphs(self, qwen, captures, monkeypatch):
        monkeypatch.setattr(handoff, "check_signalling", lambda *_: 1 / 0)
        with pytest.warns(KTransformersWarning, match="Using the blocking hand-off"):
            model = loaded(qwen, device="cuda", gpu_experts=3)
        captures.clear()
        assert_matches(model, qwen.stock, (4, 1, 1, 1))
        assert captures == [3] * 2

    def test_a_whole_graph_that_fails_gives_way_to_pieces(self, model, qwen, captures, monkeypatch):
        monkeypatch.setattr(handoff.Handoff, "capture", lambda self, work: lambda: None)  # its replay does nothing
        with pytest.warns(KTransformersWarning, match="a whole CUDA graph cannot be used") as warnings:
            assert_matches(model, qwen.stock, (4, 1, 1, 1))
        assert len(warnings) == 1 and captures == [3] * 4

    def test_and_those_to_eager_steps(self, gpu, model, qwen, monkeypatch):
        capture = type(gpu).capture

        def with_a_sync(self, work):
            return capture(self, lambda: (work(), torch.ones(1, device=gpu.device).item()))

        monkeypatch.setattr(type(gpu), "capture", with_a_sync)
        with pytest.warns(KTransformersWarning, match="piecewise CUDA graph cannot be used") as warnings:
            assert_matches(model, qwen.stock, (4, 1, 1, 1))
        assert len(warnings) == 1
        assert torch.randn(3, device=gpu.device).isfinite().all()  # sampling still works


@pytest.mark.full(but=["1"])
@pytest.mark.parametrize("batch", [1, 2])
def test_sliding_layers_keep_only_their_window(batch, tmp_path, monkeypatch):
    monkeypatch.setattr("ktransformers.optimize.plan.vram._CHUNKS", (48,))
    saved = saved_in_bf16(tiny.config("gpt_oss", sliding_window=40, **SMALL), tmp_path)
    model = loaded(saved, device="cuda", gpu_experts=0, gpu_prefill_threshold=0, max_context=1024)
    sliding, full = sorted(model.model.forward.gpu_pools().values(), key=lambda pool: -pool.window)
    ids, cache = tiny.ids(322, batch), new_cache(model)
    expected, size = tiny.logits(saved.stock, ids), sliding.num_blocks
    del sliding.free[2 + batch :]  # a ring of two, and each sequence's window. A prompt has five blocks.
    prefilled = in_pieces(model, ids[:, :319], 319, cache)
    for row, positions in product(range(batch), (slice(0, 12), slice(92, 104), slice(184, 196), slice(256, 268))):
        assert_close(prefilled[row, positions], expected[row, positions])
    assert_close(in_pieces(model, ids[:, 319:], 1, cache), expected[:, 319:])
    assert (len(sliding.ref_counts), len(full.ref_counts), sliding.num_blocks) == (2 * batch, 6 * batch, size)
    if batch == 2:
        del cache
        model(ids[:1].to(model.device), use_cache=False, logits_to_keep=1)
        assert sliding.num_blocks == size
