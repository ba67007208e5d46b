"""Models with recurrent layers on the GPU. Their states are compared too, because logits hide much of a wrong one."""

from functools import cache

import pytest
import torch
from transformers import DynamicCache

from ktransformers.compat import CACHE_KEYWORD
from ktransformers.engine.scheduler import Scheduler
from ktransformers.errors import KTransformersWarning
from ktransformers.optimize.optimize import plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan.estimate import estimate_decode
from ktransformers.runtime.forward_batch import BatchEntry, ForwardBatch
from ktransformers.runtime.gpu.executor import GpuExecutor
from ktransformers.runtime.kv_cache.spec import MAX_RUNNING, SPARE_SLOTS
from tests.gpu.support.models import BF16_ERROR, assert_close, in_pieces, loaded, saved_in_bf16
from tests.gpu.test_engine import assert_like_stock
from tests.gpu.test_launches import matches_packed
from tests.support import families, tiny
from tests.support.engine import ask, finish, prompt, start
from tests.support.steps import Steps

QWEN = "qwen3_5_moe_text"
# Few heads, because the simulation takes them one by one. Each token takes all experts, so none can tie.
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4}
RECURRENT = {
    # With a smaller epsilon, the norm of a head near 0 costs the stock model itself 0.4 of a log-probability in bf16.
    QWEN: _EXPERTS | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "rms_norm_eps": 1e-3},
    "qwen3_next": _EXPERTS | {"linear_num_value_heads": 4},
    "kimi_linear": {"num_experts": 4, "num_experts_per_token": 4, "num_expert_group": 1, "topk_group": 1}
    | {"linear_num_heads": 2},
    "nemotron_h": {"n_routed_experts": 4, "num_experts_per_tok": 4, "mamba_num_heads": 4, "mamba_head_dim": 16},
    "lfm2_moe": _EXPERTS,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda case: saved_in_bf16(families.config(case, **RECURRENT[case]), tmp_path_factory.mktemp(case)))


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr("ktransformers.optimize.plan.vram._CHUNKS", (5,))


def on_gpu(saved, **options):
    return loaded(saved, device="cuda", gpu_experts=0, gpu_prefill_threshold=0, max_context=1024, **options)


def states_of(cache):
    held = (getattr(layer, name, {}).get(0) for layer in cache.layers for name in ("conv_states", "recurrent_states"))
    return [state.cpu().float() for state in held if state is not None]


def after(model, ids, sizes, mask=None):
    """The logits, and the states."""
    cache = DynamicCache(config=model.config)
    return in_pieces(model, ids, sizes, cache, mask), states_of(cache)


def assert_states_close(actual, expected):
    assert expected
    for ours, theirs in zip(actual, expected, strict=True):
        errors = (ours - theirs).flatten(1).norm(dim=1) / theirs.flatten(1).norm(dim=1)
        assert errors.max() < 2 * BF16_ERROR, errors


@pytest.mark.full
@pytest.mark.parametrize("case", RECURRENT)
def test_one_padded_graph_serves_every_cache(saved, case, captures):
    model, stock = on_gpu(saved(case)), saved(case).stock
    captures.clear()
    for batch, sizes in ((5, [2, 1, 1]), (6, [1])):
        ids = tiny.ids(sum(sizes), batch)
        (logits, states), (expected, stock_states) = after(model, ids, sizes), after(stock, ids, sizes)
        assert_close(logits, expected)
        assert_states_close(states, stock_states)
    assert captures == [3]


@pytest.mark.full
@pytest.mark.parametrize("case", [QWEN, "nemotron_h"])
def test_padding_and_chunks(saved, case, short_chunks):
    model, ids, sizes = on_gpu(saved(case)), tiny.ids(12, batch=3), [3, 8, 1]
    mask = (torch.arange(12) >= torch.tensor([[0], [4], [10]])).long()
    logits, states = after(model, ids, sizes, mask)
    alone = [after(saved(case).stock, row[seen][None], 12) for row, seen in zip(ids, mask.bool(), strict=True)]
    assert_close(logits[mask.bool()], torch.cat([each[0] for each, _ in alone]))
    assert_states_close(states, [torch.cat(each) for each in zip(*(states for _, states in alone), strict=True)])


@pytest.mark.full(but=["0"])
@pytest.mark.parametrize("failures", [0, 1, 2])
def test_the_check_of_a_graph_advances_no_state_twice(saved, failures, monkeypatch, recwarn):
    """The whole graph may be wrong, and then the piecewise one too: each takes two steps."""
    ids, capture, modes = tiny.ids(4, batch=2), GpuExecutor._capture, []
    expected = after(on_gpu(saved(QWEN), use_cuda_graph=False), ids, [2, 1, 1])
    model = on_gpu(saved(QWEN))

    def spoiled(self, frame, is_whole):
        replay = capture(self, frame, is_whole)
        modes.append(is_whole)
        return (lambda: (replay(), replay())) if len(modes) <= failures else replay

    monkeypatch.setattr(GpuExecutor, "_capture", spoiled)
    torch.testing.assert_close(after(model, ids, [2, 1, 1]), expected, atol=0.02, rtol=0)
    assert modes == [True, False][: failures + 1]
    assert sum(issubclass(each.category, KTransformersWarning) for each in recwarn) == bool(failures)


@pytest.mark.full
@pytest.mark.parametrize("case", RECURRENT)
def test_the_engine_batches_and_reuses_a_prefix(saved, case):
    scheduler = Scheduler(on_gpu(saved(case)), chunk_size=8)
    first = start(scheduler, prompt(12), 4)
    scheduler.step()
    others = [start(scheduler, prompt(length, length), 3) for length in (5, 2)]
    finish(scheduler)
    later = ask(scheduler, first.prompt + first.ids + prompt(2), 2)
    assert_like_stock(saved(case).stock, first, *others, later)
    assert later.result.cached_tokens >= len(first.prompt) - 1


@pytest.mark.full
@pytest.mark.parametrize(("cached", "new", "padding"), [(0, 7, 0), (2, 1, 0), (0, 3, 1)])
@torch.no_grad()
def test_past_slots_get_the_states_before_the_last_tokens(saved, cached, new, padding, short_chunks):
    """Across the end of a chunk, in a graph, and where the first of those tokens is padding."""
    steps, ids = Steps(on_gpu(saved(QWEN))), tiny.ids(cached + new)
    sequence, pool = steps.manager.new_sequence(), steps.manager.state_pool
    for table in sequence.block_tables.values():
        table.origin = padding
        table.allocate(padding, cached + new)
    if cached:
        steps.runner.execute(ForwardBatch([BatchEntry(sequence, 0, cached)], ids[0, :cached]))
    past_slots = dict(enumerate(pool.free[:new], cached))
    for state in pool.states.values():
        for slot in past_slots.values():
            state[slot].fill_(torch.nan)
    entry = BatchEntry(sequence, cached, new, padding=padding, past_slots=past_slots)
    steps.runner.execute(ForwardBatch([entry], ids[0, cached:]))

    for length, slot in (past_slots | {cached + new: sequence.state_slot}).items():
        states = [state[None].float() for state in pool.save(slot).values()]
        if length > padding:
            assert_states_close(states, after(saved(QWEN).stock, ids[:, padding:length], length)[1])
        else:
            assert not any(state.any() for state in states)


@pytest.mark.full
def test_beam_search_moves_the_states_at_each_step(gpu, saved):
    settings = {"num_beams": 2, "min_new_tokens": 4, "max_new_tokens": 4, "length_penalty": 0.0, "output_scores": True}
    output = on_gpu(saved(QWEN)).generate(tiny.ids(3).to(gpu.device), return_dict_in_generate=True, **settings)
    ids = output.sequences.cpu()
    score = tiny.logits(saved(QWEN).stock, ids).log_softmax(-1)[0, 2:-1].gather(1, ids[0, 3:, None]).sum()
    assert abs(output.sequences_scores.item() - score) < 0.15


@pytest.mark.full
@pytest.mark.parametrize("case", ["kimi_linear", "nemotron_h", "lfm2_moe"])
def test_packed_weights_read_the_gates_shuffled_copy(case, tmp_path):
    matches_packed(families.config(case, **RECURRENT[case]), tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("tokens", [1, 5])
def test_the_host_never_waits_inside_recurrent_layers(gpu, saved, tokens, no_host_sync):
    model = on_gpu(saved(QWEN))
    cache = DynamicCache(config=model.config)
    in_pieces(model, tiny.ids(3), [2, 1], cache)
    embeddings = torch.randn(1, tokens, model.config.hidden_size).to(gpu.device, torch.bfloat16)
    with torch.no_grad(), no_host_sync():
        hidden = model.model(inputs_embeds=embeddings, **{CACHE_KEYWORD: cache}).last_hidden_state
    assert hidden.isfinite().all() and cache.get_seq_length() == 3 + tokens


@pytest.mark.full
def test_the_plan_counts_the_engines_states_and_its_snapshots_are_in_ram(gpu, saved):
    plan = plan_pretrained(saved(QWEN).folder, None, None, Options(device="cuda", max_context=1024))[1]
    steps = Steps(on_gpu(saved(QWEN)))
    blocks = sum(cache.nbytes for pool in steps.runner.gpu_pools().values() for cache in pool.caches.values())
    slot = sum(state[0].nbytes for state in steps.manager.state_pool.states.values())
    assert plan.budgets[gpu.device].cache == blocks + (MAX_RUNNING + SPARE_SLOTS) * slot
    snapshot = steps.manager.snapshot(steps.manager.new_sequence())
    assert snapshot.bytes == slot and all(state.is_cpu for state in snapshot.states.values())


@pytest.mark.full
@pytest.mark.parametrize(("case", "launches"), [(QWEN, 15 + 12 + 15), ("nemotron_h", 10 + 5 + 7 + 5)])
def test_the_estimate_counts_the_parts_that_each_layer_has(saved, case, launches):
    estimate = estimate_decode(*plan_pretrained(saved(case).folder, None, None, Options(device="cuda")))
    assert estimate.parts["launches"] == pytest.approx(launches * 2.5e-6)


@pytest.mark.full
def test_latent_experts_are_not_deferred_into_another_layers_projection(saved):
    models = (on_gpu(saved("nemotron_h"), deferred_experts=count) for count in (0, 3))
    assert torch.equal(*(in_pieces(model, tiny.ids(2), 1) for model in models))
