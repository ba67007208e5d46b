"""Decode steps with drafts. They replay decode's graphs, and leave nothing of a rejected draft behind."""

from functools import cache

import pytest
import torch

from ktransformers.runtime.forward_batch import BatchEntry, ForwardBatch
from ktransformers.runtime.gpu_resources import GRAPH_SIZES
from ktransformers.runtime.kv_cache.spec import MAX_DECODE_TOKENS
from tests.gpu.support.models import SMALL, assert_close, loaded, saved_in_bf16
from tests.gpu.test_experts import gpu_ids
from tests.gpu.test_recurrent_layers import QWEN, RECURRENT
from tests.support import families, tiny
from tests.support.deferral import deferring
from tests.support.steps import Steps

# Each token takes all experts, so that no routing near-tie excuses a position.
TWO_EXPERTS = {"num_local_experts": 2}
CONFIGS = {
    "plain": lambda: tiny.config("qwen3_moe", **TWO_EXPERTS, **SMALL),
    "sliding": lambda: tiny.config("gpt_oss", sliding_window=4, **TWO_EXPERTS, **SMALL),
    "latent": lambda: tiny.config("deepseek_v3", n_routed_experts=2, n_group=1, topk_group=1, **SMALL),
    "delta net": lambda: families.config(QWEN, **RECURRENT[QWEN]),
    "mamba": lambda: families.config("nemotron_h", **RECURRENT["nemotron_h"]),
}
TOLERANCE = 0.06  # of each position's logits. A wrong token in the cache costs several times that.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind: saved_in_bf16(CONFIGS[kind](), tmp_path_factory.mktemp("model")))


class Verifier:
    """Takes each row of `ids` through the model as a sequence of its own."""

    def __init__(self, model, ids, prompt_lengths):
        self.ids, self.steps = ids, Steps(model)
        self.steps.run([(row, ids[row, :length], []) for row, length in enumerate(prompt_lengths)])
        self.logits = {}  # by row and position

    @torch.no_grad()
    def step(self, *parts, prefill=None):
        """Each part has a row, its right tokens and the wrong ones after them. `prefill` has a row and a count."""
        manager, lengths, entries, inputs = self.steps.manager, self.steps.lengths, [], []
        for row, right, wrong in [*parts, *([(*prefill, 0)] if prefill else [])]:
            entry = BatchEntry(
                self.steps.caches[row], lengths[row], right + wrong, is_decoding=len(entries) < len(parts)
            )
            for table in entry.cache.block_tables.values():
                table.allocate(entry.num_cached, entry.length)
            if wrong and manager.needs_snapshots:
                entry.past_slots = manager.keep_past(entry.cache, [lengths[row] + right])
            tokens = self.ids[row, entry.num_cached : entry.length].clone()
            tokens[right:] = (tokens[right:] + 1) % tiny.VOCABULARY
            entries.append((row, right, entry))
            inputs.append(tokens)
        batch = ForwardBatch([entry for *_, entry in entries], torch.cat(inputs))
        all_logits = self.steps.runner.execute(batch).cpu().float().split([len(each) for each in inputs])
        for (row, right, entry), logits in zip(entries, all_logits, strict=True):
            self.logits |= {(row, lengths[row] + token): logits[token] for token in range(right)}
            lengths[row] += right
            if entry.past_slots:
                manager.roll_back(entry.cache, lengths[row])

    def beside(self, all_logits):
        """Its own logits, and those of the same positions."""
        return torch.stack(list(self.logits.values())), torch.stack([all_logits[place] for place in self.logits])

    def assert_matches(self, stock):
        actual, expected = self.beside(tiny.logits(stock, self.ids))
        errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() < TOLERANCE, errors


def on_gpu(saved, **options):
    return loaded(saved, **{"device": "cuda", "gpu_experts": 1, "max_context": 1024} | options)


@pytest.mark.full
@pytest.mark.parametrize("kind", CONFIGS)
def test_one_graph_serves_its_tokens_however_sequences_share_them(saved, kind, captures, launched):
    verifier = Verifier(on_gpu(saved(kind)), tiny.ids(16, batch=2), [2, 3])
    captures.clear()
    verifier.step((0, 2, 1), (1, 1, 1))  # and a row of padding
    launched.clear()
    verifier.step((0, 1, 0), (1, 2, 3))
    verifier.step((1, 5, 0))
    verifier.step((1, 1, 1), (0, 3, 1))
    verifier.assert_matches(saved(kind).stock)
    assert captures == [4] and not launched


@pytest.mark.full
@pytest.mark.parametrize("kind", ["sliding", "latent"])
def test_the_largest_graph_crosses_blocks_and_windows(saved, kind, captures):
    verifier = Verifier(on_gpu(saved(kind)), tiny.ids(80), [9])
    captures.clear()
    verifier.step((0, 58, MAX_DECODE_TOKENS - 58))
    verifier.step((0, 2, 0))
    verifier.assert_matches(saved(kind).stock)
    assert captures == [1, 1]


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "graphs"),
    [({"attention_backend": "torch"}, 3), ({"handoff": "blocking"}, 2), ({"use_cuda_graph": False}, 0)],
    ids=str,
)
def test_without_a_whole_graph(saved, options, graphs, captures):
    verifier = Verifier(on_gpu(saved("sliding"), **options), tiny.ids(12, batch=2), [5, 2])
    captures.clear()
    verifier.step((0, 2, 1), (1, 1, 1))
    verifier.step((0, 1, 0), (1, 4, 1))
    verifier.assert_matches(saved("sliding").stock)
    assert captures == [2] * graphs


@pytest.mark.full
@pytest.mark.parametrize("kind", ["plain", "delta net"])
def test_a_prompt_in_the_same_step_stays_outside_the_graph(saved, kind, captures):
    verifier = Verifier(on_gpu(saved(kind)), tiny.ids(16, batch=2), [2, 2])
    captures.clear()
    verifier.step((0, 2, 1), prefill=(1, 4))
    verifier.step((0, 3, 0), prefill=(1, 7))
    verifier.assert_matches(saved(kind).stock)
    assert captures == [2]


@pytest.mark.full
def test_all_steps_that_drafts_can_make_keep_their_graphs(saved, captures, monkeypatch):
    verifier = Verifier(on_gpu(saved("plain"), gpu_experts=2), tiny.ids(160), [2])
    before = len(captures) - 1  # the engine's probe has decoded one token
    # Only the graphs count here, so the simulated kernels need not run, and no replay can be compared.
    monkeypatch.setattr("tests.gpu.support.execution.execute", lambda *launch: None)
    monkeypatch.setattr("ktransformers.runtime.gpu.executor.require_close", lambda *_: None)
    for drafts in [*range(MAX_DECODE_TOKENS), 0]:
        verifier.step((0, 1, drafts))
    assert len(captures) - before == len(GRAPH_SIZES)


@pytest.mark.full
def test_drafts_defer_their_experts_as_other_decoded_tokens_do(tmp_path):
    saved, ids = saved_in_bf16(tiny.config("qwen3_moe", **TWO_EXPERTS), tmp_path), tiny.ids(13)
    verifier = Verifier(on_gpu(saved, gpu_experts=0, deferred_experts=1), ids, [5])
    verifier.step((0, 3, 2))
    verifier.step((0, 5, 0))
    with deferring(saved.stock, 1, first_token=5):
        actual, expected = verifier.beside(tiny.logits(saved.stock, ids))
    _, exact = verifier.beside(tiny.logits(saved.stock, ids))
    assert_close(actual, expected)
    assert tiny.relative_error(actual, exact) > 2 * tiny.relative_error(actual, expected)


@pytest.mark.full
def test_drafts_neither_stream_experts_nor_refresh_them(qwen, monkeypatch):
    model = on_gpu(qwen, gpu_experts=3, gpu_prefill_threshold=8, refresh_gpu_experts=True, use_cuda_graph=False)
    verifier = Verifier(model, tiny.ids(26), [2])
    before = gpu_ids(model)
    verifier.step((0, 12, 0))
    verifier.step(prefill=(0, 2))  # after which a refresh would show
    assert gpu_ids(model) == before
    verifier.step(prefill=(0, 10))
    assert gpu_ids(model) != before
