"""The cache manager's blocks and state slots, and the memory that a stock cache holds through the adapter."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache

from ktransformers import compat, optimize_and_load_gguf
from ktransformers.compat import CACHE_KEYWORD
from ktransformers.families import family_of
from ktransformers.runtime.kv_cache.blocks import NO_BLOCK
from ktransformers.runtime.kv_cache.leases import ContiguousLease
from ktransformers.runtime.kv_cache.manager import KVCacheManager, StockLayers
from ktransformers.runtime.kv_cache.spec import CacheSpec, Capacity, PagedSpec, StateSpec
from tests.runtime.test_model_runner import CASES, assert_close, in_pieces
from tests.support import families, tiny
from tests.support.steps import Steps


def manager_of(*specs, sequences=2):
    return KVCacheManager(dict(enumerate(specs)), Capacity(512, sequences), StockLayers(), {})


def states_in(layer):
    """Their shapes, by their kinds and keys."""
    names = {"conv": "conv_states", "recurrent": "recurrent_states", "tail": "compression_tails"}
    held = ((kind, *item) for kind, name in names.items() for item in getattr(layer, name, {}).items())
    return {
        (kind if state.is_floating_point() else "ids", key): state.shape[1:]
        for kind, key, state in held
        if state is not None
    }


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_family_declares_what_its_stock_layers_keep(case):
    name, overrides = CASES[case]
    stock = tiny.stock(families.config(name, **overrides))
    cache = stock(tiny.ids(length := 9), use_cache=True)[CACHE_KEYWORD]
    family = family_of(stock.model)
    for layer, kept in zip(stock.model.layers, cache.layers, strict=True):
        spec = family.cache_spec(layer)
        if spec.paged and family.has_sparse_attention and not compat.HAS_COMPRESSED_CACHE:
            continue  # older versions expand the latents, and keep what their indexers pool
        assert {(each.kind, each.key): each.shape for each in spec.states} == states_in(kept)
        rows = {name: each.shape[1:] for name, each in getattr(kept, "compressed_states", {}).items()}
        assert {each.name: (each.rows_per_block(length), each.key_width) for each in spec.paged[1:]} == rows
        if not spec.paged:
            assert getattr(kept, "keys", None) is None
            continue
        own = spec.paged[0]
        declared = own.kv_heads, own.key_width, own.key_width if own.values_are_keys else own.value_width, own.window
        widths = kept.keys.shape[1], kept.keys.shape[3], kept.values.shape[3]
        assert declared == (*widths, getattr(kept, "sliding_window", 0))


def test_a_fork_shares_blocks_until_it_writes_in_every_cache_of_every_layer():
    manager = manager_of(CacheSpec((PagedSpec(2, 16, 32), PagedSpec(1, 8, 0))), CacheSpec((PagedSpec(1, 16, 16),)))
    trunk, caches = manager.new_sequence(), manager.full_pool.caches
    manager.allocate(trunk, 0, 100)
    for cache in caches.values():
        cache[:2].normal_()
    branch = manager.fork(trunk, 70, None)
    assert branch.full_table.blocks == trunk.full_table.blocks == [0, 1]
    manager.allocate(branch, 70, 130)
    assert branch.full_table.blocks == [0, 2, 3]
    assert len(caches) == 3 and all(torch.equal(cache[2], cache[1]) for cache in caches.values())
    manager.retire(trunk, 0)
    assert manager.full_pool.ref_counts == {0: 1, 2: 1, 3: 1}


def test_a_state_slot_starts_from_zeros_or_from_a_snapshot():
    manager = manager_of(CacheSpec(states=(StateSpec((3, 4)), StateSpec((5,), torch.bfloat16), StateSpec((1,)))))
    states, first = list(manager.state_pool.states.values()), manager.new_sequence()
    for state in states:
        state[first.state_slot] = 1
    snapshot = manager.snapshot(first)
    for state in states:
        state[first.state_slot] = 2
    second = manager.fork(first, 0, snapshot)
    assert snapshot.bytes == 48 + 10 + 4
    assert all((state[first.state_slot] == 2).all() and (state[second.state_slot] == 1).all() for state in states)

    used = first.state_slot
    manager.retire(first, 0)
    assert manager.new_sequence().state_slot == used and not any(state[used].any() for state in states)
    with pytest.raises(ValueError, match="cannot go back to 0 tokens without a snapshot"):
        manager.fork(second, 0, None)


@pytest.mark.parametrize("model_type", ["qwen3_next", "qwen3_5_moe_text"])
def test_a_delta_net_keeps_its_state_in_its_slot_and_resumes_from_a_snapshot(model_type, tmp_path):
    saved = tiny.saved(model_type, tmp_path)
    steps, ids = Steps(optimize_and_load_gguf(saved.empty())), tiny.ids(90)
    steps.run([("other", ids[0, 50:], []), ("first", ids[0, :69], [])])
    steps.run([("first", ids[0, 69:70], [])])
    with torch.no_grad():
        expected = saved.stock(ids[:, :70], use_cache=True)[CACHE_KEYWORD].layers[1]
    first, states = steps.caches["first"], steps.manager.state_pool.states
    assert_close(states[1, 0][first.state_slot], expected.conv_states[0][0])
    assert_close(states[1, 1][first.state_slot], expected.recurrent_states[0][0])

    snapshot = steps.manager.snapshot(first)
    assert not snapshot.stock_layers
    steps.run([("first", ids[0, :9], [])])
    steps.caches["fork"], steps.lengths["fork"] = steps.manager.fork(first, 70, snapshot), 70
    assert_close(steps.run([("fork", ids[0, 70:], None)]), tiny.logits(saved.stock, ids)[0, 70:])


@pytest.mark.parametrize(
    ("window", "length", "resumable"),
    [(65, 400, 400), (65, 384, 384), (65, 383, 128), (66, 384, 128), (65, 129, 128), (200, 100, 100), (200, 500, 128)],
)
def test_a_sequence_resumes_only_where_its_window_is_whole(window, length, resumable):
    manager = manager_of(CacheSpec((PagedSpec(1, 16, 16, window),)))
    sequence = manager.new_sequence()
    [table] = sequence.sliding_tables
    table.allocate(0, 512)
    table.release(range(2, 5))
    assert table.blocks[1:6] == [1, NO_BLOCK, NO_BLOCK, NO_BLOCK, 5]
    assert sequence.last_resumable(length) == resumable
    if resumable < length:
        with pytest.raises(ValueError, match="has been freed"):
            manager.fork(sequence, length, None)


def test_generates_cache_gives_back_what_has_left_the_window(tmp_path):
    saved = tiny.saved("gpt_oss", tmp_path, sliding_window=70, max_position_embeddings=4096)
    model, ids = optimize_and_load_gguf(saved.empty()), tiny.ids(2400)
    with torch.no_grad():
        cache = model(ids, use_cache=True, logits_to_keep=1)[CACHE_KEYWORD]
    sliding, full = (layer.keys.untyped_storage().nbytes() // (2 * 32 * 4) for layer in cache.layers[:2])
    assert sliding == 69 + 256 and full >= 2400
    assert_close(in_pieces(model, ids, [900, 1, 1, 300, 1, 1196, 1]), tiny.logits(saved.stock, ids))


@torch.no_grad()
def test_layers_that_are_swapped_between_caches_keep_their_own_tokens(moe):
    model, ids = optimize_and_load_gguf(moe.empty()), tiny.ids(12, batch=2)

    def run(each):
        caches = [{CACHE_KEYWORD: DynamicCache(config=each.config)} for _ in ids]
        for row, cache in zip(ids, caches, strict=True):
            each(row[None, :9], **cache)
        first, second = (cache[CACHE_KEYWORD].layers for cache in caches)
        first[0], second[0], first[2], first[3] = second[0], first[0], first[3], first[2]
        return [each(row[None, 9:], **cache).logits for row, cache in zip(ids, caches, strict=True)]

    assert_close(run(model), run(moe.stock))


@torch.no_grad()
def test_threads_copy_one_prompts_cache_at_once(moe, monkeypatch):
    ours, stock = (each(tiny.ids(), use_cache=True) for each in (optimize_and_load_gguf(moe.empty()), moe.stock))
    reads, read = [], ContiguousLease.read

    def slow_read(*args):  # so that all threads meet in each layer
        reads.append(args[1][0])
        time.sleep(0.02)
        return read(*args)

    monkeypatch.setattr(ContiguousLease, "read", slow_read)
    with ThreadPoolExecutor(4) as pool:
        for twin in pool.map(copy.deepcopy, [ours[CACHE_KEYWORD]] * 4):
            assert_close(twin.layers[-1].keys, stock[CACHE_KEYWORD].layers[-1].keys)
    assert reads == list(range(tiny.LAYERS))


@torch.no_grad()
def test_a_paged_layer_takes_a_tensor_to_crop_and_can_lose_its_keys(moe):
    cache = optimize_and_load_gguf(moe.empty())(tiny.ids(), use_cache=True)[CACHE_KEYWORD]
    cache.crop(-torch.tensor(3))
    assert repr(cache.get_seq_length()) == "21"
    del cache.layers[0].keys
    assert not hasattr(cache.layers[0], "keys") and cache.layers[0].values.shape[2] == 21
