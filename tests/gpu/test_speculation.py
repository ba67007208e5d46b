"""Speculation from end to end, in the engine and under `generate`, with the layers on a GPU."""

from functools import cache

import pytest
import torch
from transformers import DynamicCache

from ktransformers.compat import CACHE_KEYWORD
from ktransformers.engine.scheduler import Scheduler
from ktransformers.runtime.gpu.executor import GpuExecutor
from ktransformers.runtime.kv_cache.spec import MAX_RUNNING, SPARE_SLOTS
from ktransformers.speculation.proposer import Speculation
from ktransformers.speculation.speculator import Speculator
from tests.gpu.support.models import assert_close, in_pieces, saved_in_bf16
from tests.gpu.test_verification import CONFIGS, TOLERANCE, on_gpu
from tests.support import tiny
from tests.support.engine import ask, finish, prompt, start
from tests.support.proposers import Oracle

KINDS = ["plain", "sliding", "latent", "delta net"]
PROMPT, NEW = prompt(3, seed=1), 9
NEAR_TIE = 0.1  # between two logits. Steps of other sizes round differently, and may then choose the other token.
SPLIT = r"""
- match: {name: 'mlp.experts$'}
  replace: {class: ktransformers.operators.experts.KTransformersExperts, kwargs: {generate_device: cpu}}
  recursive: false
- match: {name: '^model.layers.1($|\.)'}
  replace: {class: default, kwargs: {generate_device: cpu}}
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind: saved_in_bf16(CONFIGS[kind](), tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def plain(saved):
    """The output of the stock loop, without drafts."""
    return cache(lambda kind: generate(on_gpu(saved(kind), speculation="off")))


@pytest.fixture
def steps(monkeypatch):
    """For each decode step, the new tokens of each sequence. Drafts follow from the assumed times alone."""
    seen, decode = [], GpuExecutor._decode

    def recording(self, batch, inputs):
        seen.append([entry.num_new for entry in batch.entries])
        return decode(self, batch, inputs)

    monkeypatch.setattr(GpuExecutor, "_decode", recording)
    monkeypatch.setattr(Speculator, "record_step", lambda *_: None)
    return seen


def generate(model, tokens=PROMPT, new=NEW, **settings):
    settings = {"eos_token_id": None, "output_logits": True, "return_dict_in_generate": True} | settings
    return model.generate(torch.tensor([tokens], device=model.device), max_new_tokens=new, **settings)


def knowing(output, wrong_place):
    return Speculation(proposer=Oracle(output.sequences.tolist(), is_wrong=lambda place: place == wrong_place))


def speculating(saved, output, wrong_place=6, **options):
    model = on_gpu(saved, **options)
    model.speculation = knowing(output, wrong_place)
    return model


def assert_same_tokens(tokens, plain):
    for token, expected, logits in zip(tokens, plain.sequences[0, -NEW:].tolist(), plain.logits, strict=False):
        if token != expected:
            assert logits[0, expected] - logits[0, token] < NEAR_TIE
            break


def assert_like_stock(output, stock):
    """At every position, and so after each rejected draft too."""
    actual = torch.cat(output.logits).cpu()
    expected = tiny.logits(stock, output.sequences.cpu())[0, -len(actual) - 1 : -1]
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < TOLERANCE, errors


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_the_engine_gives_the_tokens_of_a_run_without_drafts(saved, plain, kind, steps, captures):
    scheduler = Scheduler(speculating(saved(kind), plain(kind)))
    steps.clear()
    before = sum(captures)
    answer = ask(scheduler, PROMPT, NEW)
    assert (answer.result.error, len(answer.ids)) == (None, NEW)
    assert_same_tokens(answer.ids, plain(kind))
    assert sum(captures) - before == len(steps) < NEW - 1 < sum(map(sum, steps))  # some drafts failed, and some did not


@pytest.mark.full(but=["plain"])
@pytest.mark.parametrize("kind", KINDS)
def test_generate_does_too_and_leaves_a_cache_to_go_on_from(saved, plain, kind, steps, captures):
    model = speculating(saved(kind), plain(kind))
    steps.clear()
    before, output = sum(captures), generate(model)
    assert output.sequences.device == output.logits[-1].device == model.device
    assert_same_tokens(output.sequences[0, -NEW:].tolist(), plain(kind))
    assert_like_stock(output, saved(kind).stock)
    assert sum(captures) - before == len(steps) < NEW - 1 < sum(map(sum, steps))

    ids, kv_cache = output.sequences.cpu(), output[CACHE_KEYWORD]
    assert_close(in_pieces(model, ids[:, -1:], 1, kv_cache), tiny.logits(saved(kind).stock, ids)[:, -1:])
    for layer in kv_cache.layers:
        for state in getattr(layer, "recurrent_states", {}).values():
            assert state.untyped_storage().nbytes() == state.nbytes  # and not all the slots of the drafts


@pytest.mark.full
def test_drafts_cross_a_block_while_a_window_frees_the_one_before(saved, steps):
    model, tokens = on_gpu(saved("sliding"), max_context=128), prompt(61)
    pools = model.model.forward.gpu_pools().values()
    model.speculation = Speculation(proposer=Oracle())  # whose drafts are wrong
    output = generate(model, tokens, 9)
    assert_like_stock(output, saved("sliding").stock)
    assert max(map(sum, steps)) > 1 and sorted(len(pool.ref_counts) for pool in pools) == [1, 2]
    del output
    assert all(len(pool.free) == pool.num_blocks == 2 for pool in pools)


@pytest.mark.full
def test_a_prompt_with_padding(saved, steps):
    model = on_gpu(saved("plain"))
    model.speculation = Speculation(proposer=Oracle())
    output = generate(model, [0, 0, *PROMPT], 4, attention_mask=torch.tensor([[0, 0, 1, 1, 1]], device=model.device))
    output.sequences = output.sequences[:, 2:]
    assert_like_stock(output, saved("plain").stock)
    assert max(map(sum, steps)) > 1


@pytest.mark.full
def test_two_sequences_share_a_graph_with_their_drafts(saved, plain, steps):
    scheduler = Scheduler(speculating(saved("delta net"), plain("delta net"), wrong_place=5))
    answers = [start(scheduler, PROMPT, new) for new in (5, 4)]
    finish(scheduler)
    for answer in answers:
        assert answer.result.error is None
        assert_same_tokens(answer.ids, plain("delta net"))
    assert any(len(step) == 2 and min(step) > 1 for step in steps)


@pytest.mark.full
def test_generate_samples_with_the_gpus_generator_and_runs_processors_there(saved, steps):
    model, outputs = on_gpu(saved("plain")), []
    settings = {"do_sample": True, "top_k": 3, "repetition_penalty": 1.3, "min_new_tokens": 2, "eos_token_id": 2}
    for _ in range(2):
        model.speculation = knowing(outputs[0], wrong_place=5) if outputs else Speculation()
        torch.manual_seed(0)
        outputs.append(generate(model, new=6, **settings))
    assert outputs[0].sequences.tolist() == outputs[1].sequences.tolist() and max(map(sum, steps)) > 1


@pytest.mark.full
@pytest.mark.parametrize("watched", ["", "model", "model.embed_tokens", "model.layers.1", "lm_head"])
def test_a_hook_sees_no_drafts(saved, watched, steps):
    model, calls = on_gpu(saved("plain")), []
    model.speculation = Speculation(proposer=Oracle())
    model.get_submodule(watched).register_forward_hook(lambda *_: calls.append(None))
    generate(model, PROMPT[:2], 3)
    assert len(calls) == 3 and steps == [[1]] * 2


@pytest.mark.full
def test_the_drafts_of_generate_take_no_more_states_than_the_plan_has(saved, monkeypatch):
    model, slots = on_gpu(saved("delta net")), []
    monkeypatch.setattr(Speculator, "plan", lambda self, most: most)
    monkeypatch.setattr("tests.gpu.support.execution.execute", lambda *launch: None)

    def stop(self, entries, inputs):
        slots.extend([entries[0].num_new, *{len(state) for state in entries[0].cache.states.values()}])
        raise KeyboardInterrupt

    def draft_all(self, lengths):
        for state, length in lengths.items():
            state.draft = [5] * length

    monkeypatch.setattr(Speculator, "propose", draft_all)
    monkeypatch.setattr(GpuExecutor, "_decode", stop)
    monkeypatch.setattr("ktransformers.optimize.hooks._maximum", lambda _: 0)
    with pytest.raises(KeyboardInterrupt):
        generate(model, new=60, **{CACHE_KEYWORD: DynamicCache(config=model.config)})
    assert slots == [MAX_RUNNING + SPARE_SLOTS - 2] * 2


@pytest.mark.full
def test_layers_on_a_gpu_and_on_the_cpu(saved, plain, rules, steps):
    model = speculating(saved("plain"), plain("plain"), rules=rules(SPLIT), gpu_experts=0)
    assert [device.type for device in model.model.forward.native.devices.values()] == [model.device.type, "cpu"]
    assert_like_stock(generate(model), saved("plain").stock)
    assert max(map(sum, steps)) > 1


@pytest.mark.full
def test_a_draft_model_on_the_cpu_drafts_for_a_gpu(saved, plain, steps):
    model = on_gpu(saved("plain"), draft_model=saved("plain").folder)
    assert model.speculation.proposer.model.device.type == "cpu"
    expected = plain("plain")
    steps.clear()
    assert_same_tokens(generate(model).sequences[0, -NEW:].tolist(), expected)
    assert_same_tokens(ask(Scheduler(model), PROMPT, NEW).ids, expected)
    assert len(steps) < 2 * (NEW - 1)
