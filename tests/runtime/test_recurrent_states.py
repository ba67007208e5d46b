"""What users and the engine may do with the states of native recurrent layers, against the stock model."""

import copy
import subprocess
import sys

import pytest
import torch
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.compat import CACHE_KEYWORD
from ktransformers.families import family_of
from ktransformers.runtime.forward_batch import BatchEntry, ForwardBatch
from ktransformers.runtime.kv_cache.manager import KVCacheManager, StockLayers
from ktransformers.runtime.kv_cache.spec import Capacity
from ktransformers.runtime.model_runner import ModelRunner
from tests.runtime.test_model_runner import assert_close
from tests.support import families, tiny
from tests.support.specimens import specimen

KINDS = [
    "qwen3_5_moe_text",
    *(pytest.param(case, marks=pytest.mark.full) for case in ("qwen3_next", "kimi_linear", "nemotron_h", "lfm2_moe")),
]
can_record = pytest.mark.skipif(
    not hasattr(LinearAttentionLayer(), "cumulative_length_linear"),
    reason="this machine's transformers keeps no past recurrent states",
)


@pytest.fixture(scope="module", params=KINDS)
def models(request, tmp_path_factory):
    """Its states are long-lived, so a wrong one shows."""
    made = specimen(request.param, "fp32", tmp_path_factory.mktemp("model"))
    model = made.load(threads=2)
    tiny.logits(model)
    assert len(model.base_model.forward.native_layers) == model.config.num_hidden_layers
    return model, made.stock


@torch.no_grad()
def feed(model, cache, ids, **options):
    return model(ids, **{CACHE_KEYWORD: cache}, **options).logits


def test_a_cache_passes_between_ours_and_the_stock_model(models):
    model, stock = models
    ids, cache = tiny.ids(40, batch=2), DynamicCache(config=stock.config)
    pieces = zip([model, stock] * 3, ids.split([2, 9, 1, 1, 20, 7], dim=1), strict=True)
    assert_close(torch.cat([feed(each, cache, piece) for each, piece in pieces], dim=1), tiny.logits(stock, ids))


def test_a_copy_of_a_cache_goes_on_by_itself(models):
    model, stock = models
    ids, cache = tiny.ids(30), DynamicCache(config=stock.config)
    feed(model, cache, ids[:, :20])
    feed(model, copy.deepcopy(cache), ids[:, :5])
    assert_close(feed(model, cache, ids[:, 20:]), tiny.logits(stock, ids)[:, 20:])


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
def test_a_padded_batch_generates_as_stock_does(models, options):
    ids = tiny.ids(12, batch=3)
    mask = (torch.arange(12) >= torch.tensor([[0], [5], [11]])).long()
    ours, theirs = (
        each.generate(ids, attention_mask=mask, max_new_tokens=6, do_sample=False, **options) for each in models
    )
    assert torch.equal(ours, theirs)


@can_record
def test_recorded_tokens_are_rolled_back(models):
    model, stock = models
    ids, other, cache = tiny.ids(30, batch=2), tiny.ids(4, batch=2), DynamicCache(config=stock.config)
    expected = tiny.logits(stock, ids)
    cache.activate_past_recording(recurrent_states_to_keep=4)
    # Each round adds some right tokens, and then wrong ones in one call or two.
    for start, stop, wrong in [(0, 1, [2]), (1, 12, [4]), (12, 13, [0]), (13, 15, [1, 3]), (15, 30, [3])]:
        logits = feed(model, cache, torch.cat([ids[:, start:stop], other[:, : wrong[0]]], dim=1))
        for count in wrong[1:]:
            feed(model, cache, other[:, :count])
        cache.crop(-sum(wrong))
        assert_close(logits[:, : stop - start], expected[:, start:stop])


@can_record
def test_a_rollback_further_than_was_kept_is_refused_and_loses_nothing(models):
    model, stock = models
    ids, cache = tiny.ids(270), DynamicCache(config=stock.config)
    kept = 256 if stock.config.model_type == "lfm2_moe" else 2  # with only a convolution, a longer draft can be undone
    cache.activate_past_recording(recurrent_states_to_keep=2)
    feed(model, cache, ids[:, :260])
    with pytest.raises(KTransformersError, match=f"cannot go back {kept + 1} tokens.* states for {kept}"):
        cache.crop(-kept - 1)
    cache.crop(-kept)
    assert_close(feed(model, cache, ids[:, 260 - kept :]), tiny.logits(stock, ids)[:, 260 - kept :])


@can_record
def test_prompt_lookup_gives_the_greedy_answer(models):
    model, stock = models
    ids, options = tiny.ids(6).repeat(1, 4), {"max_new_tokens": 24, "do_sample": False}
    assert torch.equal(model.generate(ids, prompt_lookup_num_tokens=3, **options), stock.generate(ids, **options))


def test_a_state_of_another_model_is_refused(tmp_path):
    model = specimen("qwen3_next", "fp32", tmp_path).load()
    other = tiny.stock(families.config("qwen3_next", linear_num_value_heads=4))
    feed(other, cache := DynamicCache(config=other.config), tiny.ids(5))
    with pytest.raises(KTransformersError, match="from another model"):
        feed(model, cache, tiny.ids(1))


@pytest.mark.parametrize("fuse", [True, pytest.param(False, marks=pytest.mark.full)])
def test_time_step_min_is_no_floor_of_mambas_time_steps(fuse, tmp_path):
    stock = tiny.stock(families.config("nemotron_h"))
    stock.model.layers[0].mixer.dt_bias.data.fill_(-5)
    stock.save_pretrained(tmp_path)
    empty = tiny.empty(families.config("nemotron_h", time_step_min=0.09))
    tiny.assert_same_logits(optimize_and_load_gguf(empty, gguf_path=tmp_path, fuse=fuse), stock)


def test_the_engines_sequences_are_rolled_back_without_a_replay(models):
    model, stock = models
    runner = ModelRunner.for_engine(model, family_of(model.base_model))
    manager = KVCacheManager(runner.cache_specs(), Capacity(128, sequences=6), StockLayers(), {})
    ids, wrong, sequences = tiny.ids(30, batch=2), tiny.ids(3)[0], [manager.new_sequence() for _ in range(2)]
    expected = tiny.logits(stock, ids)
    for start, stop, undone in [(0, 20, (3, 1)), (20, 23, (1, 2)), (23, 30, (2, 3))]:
        rows = [torch.cat([row[start:stop], wrong[:count]]) for row, count in zip(ids, undone, strict=True)]
        entries = []
        for sequence, row in zip(sequences, rows, strict=True):
            manager.allocate(sequence, start, start + len(row))
            past = manager.keep_past(sequence, range(start + len(row) - 3, start + len(row)))
            entries.append(BatchEntry(sequence, start, len(row), range(stop - start), past_slots=past))
        with torch.inference_mode():
            assert_close(runner.execute(ForwardBatch(entries, torch.cat(rows))), expected[:, start:stop].flatten(0, 1))
        with pytest.raises(ValueError, match=f"cannot go back to {start} tokens, as it was kept only at"):
            manager.roll_back(sequences[0], start)
        for sequence in sequences:
            manager.roll_back(sequence, stop)
    for lengths in ([31, 32], [31], []):
        manager.keep_past(sequences[0], lengths)
        assert manager.spare_slots == 6 - len(lengths)


@pytest.mark.full
@pytest.mark.parametrize("case", KINDS)
def test_nothing_advises_packages_that_native_layers_do_not_use(case, tmp_path):
    """In a process of its own, since transformers warns only once."""
    path = families.contents(families.stock(case)).write(tmp_path / "model.gguf")
    script = (
        "import sys, torch, ktransformers; from ktransformers.engine.scheduler import Scheduler\n"
        "model, _ = ktransformers.load(sys.argv[1]); Scheduler(model)\n"
        "model.generate(torch.tensor([[9, 10, 11]]), max_new_tokens=3)"
    )
    errors = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True).stderr
    assert not [line for line in errors.splitlines() if "falling back" in line or "fast path" in line]
