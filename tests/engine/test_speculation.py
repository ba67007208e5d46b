"""Whatever is drafted, the answers and the prefix cache are those without speculation."""

from functools import partial

import pytest
import torch

from ktransformers import load
from ktransformers.engine import scheduler as scheduling
from ktransformers.engine.sampler import SamplingParams
from ktransformers.engine.scheduler import Scheduler
from ktransformers.errors import KTransformersWarning
from ktransformers.speculation.proposer import Speculation
from tests.engine.test_scheduler import POISON, poison_with_nan
from tests.engine.test_slow_constraints import Gate
from tests.support import tiny
from tests.support.engine import GREEDY, ask, assert_as_stock, finish, prompt, start
from tests.support.proposers import Oracle, tokens_in_rows, untimed

KINDS = ["paged", "recurrent", "windows"]
LIVELY = SamplingParams(
    1.2, 1.5, 50, 0.95, logit_bias={7: 2.0, POISON: -100}, frequency_penalty=0.3, presence_penalty=0.2
)


@pytest.fixture(scope="module")
def model_of(models, tmp_path_factory):
    saved = tiny.saved("gpt_oss", tmp_path_factory.mktemp("windows"), with_tokenizer=True, sliding_window=8)
    windows = load(saved.folder, speculation="off")[0]
    return lambda kind: windows if kind == "windows" else models(kind)[0]


def speculating(model, proposer=None, **limits):
    return untimed(Scheduler(model, speculation=Speculation(proposer is None, proposer), **limits))


def outcome(answer):
    result = answer.result
    return answer.tokens, result.finish_reason, result.output_tokens, result.cached_tokens, result.error


def text_of(answer):
    return answer.prompt + answer.ids


def cached(scheduler):
    return sorted((each.tokens, list(each.snapshots), len(each.blocks)) for each in scheduler._cache._kept)


class Pushy:
    """A constraint that allows anything, and yet says that a text is forced. That makes drafts of any length."""

    is_ready = True

    def __init__(self, tokens):
        self.forced_tokens = tokens

    def restrict(self, scores):
        pass

    def advance(self, token):
        self.forced_tokens = self.forced_tokens[1:]


@pytest.mark.full(but=["recurrent-sampled", "windows-greedy"])
@pytest.mark.parametrize("sampling", [GREEDY, LIVELY], ids=["greedy", "sampled"])
@pytest.mark.parametrize("kind", KINDS)
def test_answers_and_the_cache_are_those_without_drafts(kind, sampling, model_of):
    def converse(scheduler):
        first = [start(scheduler, prompt(length, length), 36, sampling, seed=length) for length in (40, 120)]
        finish(scheduler)
        prompts = text_of(first[0]) + prompt(5), [*text_of(first[1])[:140], 5]
        return first + [ask(scheduler, each, 10, sampling, seed=1) for each in prompts]

    expected = converse(plain := Scheduler(model_of(kind)))
    oracle = Oracle(map(text_of, expected), lambda place: place % 11 == 0)
    answers = converse(scheduler := speculating(model_of(kind), oracle))
    assert list(map(outcome, answers)) == list(map(outcome, expected))
    assert cached(scheduler) == cached(plain)
    assert all(tokens_in_rows(each) == list(each.tokens) for each in scheduler._cache._kept)
    counts = scheduler.stats().draft_counts
    assert counts.drafted > counts.accepted == sum(each.result.draft_counts.accepted for each in answers) > 40


@pytest.mark.full(but=["recurrent"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_long_draft_is_cut_at_any_token(kind, model_of):
    """It crosses a block's end, where a recurrent model takes a snapshot."""
    ask_for = partial(ask, tokens=prompt(56), sampling=LIVELY, seed=0)
    plain, scheduler = Scheduler(model_of(kind)), speculating(model_of(kind), max_running=1)
    expected = ask_for(plain, max_tokens=18)
    for wrong in (1, 7, 8, 9, 10, 16):
        scheduler.reset()
        forced = [token + (place == wrong) for place, token in enumerate(expected.ids)]
        answer = ask_for(scheduler, max_tokens=18, constraint=Pushy(forced))
        assert (outcome(answer), cached(scheduler)) == (outcome(expected), cached(plain))
        assert answer.result.draft_counts.accepted >= 14


@pytest.mark.full(but=["recurrent-stop_token", "paged-listener", "paged-context"])
@pytest.mark.parametrize("ending", ["stop_token", "listener", "cancelled", "max_tokens", "context"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_that_ends_inside_a_draft_leaves_nothing_of_the_rest(kind, ending, model_of):
    model, settings = model_of(kind), {"sampling": LIVELY, "seed": 0}
    ids = ask(Scheduler(model), prompt(58), 16, **settings).ids
    assert ids[9] not in ids[:9]
    limits = {"max_context": 68} if ending == "context" else {}
    settings |= {"stop_token": {"stop_token_ids": [ids[9]]}, "max_tokens": {"max_tokens": 10}}.get(ending, {})

    def run(scheduler):
        answer = start(scheduler, prompt(58), constraint=Pushy(ids), **{"max_tokens": 16} | settings)

        def on_token(token):
            answer.tokens.append(token)
            if ending == "cancelled" and len(answer.tokens) == 10:
                answer.request.cancelled.set()
            return ending == "listener" and len(answer.tokens) == 10

        answer.on_token = on_token
        finish(scheduler)
        return outcome(answer), cached(scheduler)

    assert run(scheduler := speculating(model, **limits)) == run(Scheduler(model, **limits))
    assert (scheduler.stats().draft_counts.drafts, len(cached(scheduler)[0][0])) == (1, 58 + 9)


def test_a_model_speculates_by_default_and_repeats_itself_in_few_steps(tmp_path):
    saved = tiny.saved("qwen3_moe", tmp_path, with_tokenizer=True)
    scheduler = untimed(Scheduler(load(saved.folder)[0]))
    answer, steps = start(scheduler, prompt(9), 150, SamplingParams(temperature=0, logit_bias={7: 100})), 0
    while not answer.result:
        scheduler.step()
        steps += 1
    assert (answer.ids, steps < 15) == ([7] * 150, True)


def test_layers_that_run_as_modules_get_no_drafts(models):
    answer = ask(speculating(models("modules")[0]), prompt(9), constraint=Pushy([7] * 6))
    assert answer.result.draft_counts.drafts == 0
    assert_as_stock(models("modules")[1], answer)


@pytest.mark.full(but=["paged"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_draft_takes_only_the_blocks_that_are_left(kind, model_of):
    """Both drafts reach past the end of a block, and one block is free."""
    plain = [ask(Scheduler(model_of(kind)), prompt(length, length), 12) for length in (58, 60)]
    scheduler = speculating(model_of(kind), max_total_tokens=256)
    answers = [start(scheduler, each.prompt, 12, constraint=Pushy([*each.ids[:2], *[POISON] * 6])) for each in plain]
    scheduler.step()
    taken = (pool := scheduler._kv_cache.full_pool).take()
    scheduler.step()
    pool.release([taken])
    stats = scheduler.stats()
    assert (stats.draft_counts.drafted, stats.preemptions, stats.tokens_in_use) == (7 + 3, 0, 128)
    finish(scheduler)
    assert [each.tokens for each in answers] == [each.tokens for each in plain]


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_a_draft_takes_no_block_from_the_prefix_cache(kind, model_of):
    """The cache is full, as on any server after a while. The draft reaches into a block that the answer never needs."""

    def next_turn(scheduler):
        first = ask(scheduler, prompt(180), 4)
        ask(scheduler, prompt(58, 1), 20, LIVELY, seed=0, constraint=Pushy([POISON] * 20), stop_token_ids=[stop])
        return outcome(ask(scheduler, text_of(first) + prompt(3), 1))

    stop = ask(Scheduler(model_of(kind)), prompt(58, 1), 3, LIVELY, seed=0).ids[-1]
    scheduler = speculating(model_of(kind), max_total_tokens=256)
    assert next_turn(scheduler) == next_turn(Scheduler(model_of(kind), max_total_tokens=256))
    assert scheduler.stats().draft_counts.drafted >= 9


@pytest.mark.full
def test_a_draft_takes_no_sliding_block_from_the_prefix_cache(model_of):
    scheduler = speculating(model_of("windows"))
    ask(scheduler, prompt(300), 1)
    answer = start(scheduler, prompt(58, 1), 20, constraint=Pushy([POISON] * 20))
    scheduler.step()
    [table] = scheduler._cache._kept[0].cache.sliding_tables
    blocks, table.pool.free = list(table.blocks), []
    scheduler.step()
    assert (table.blocks, len(answer.ids), scheduler.stats().draft_counts.drafted) == (blocks, 2, 64 - 59)


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_a_preempted_sequence_goes_on_drafting(kind, model_of):
    expected = [ask(Scheduler(model_of(kind)), prompt(62, seed), 120, LIVELY, seed=0) for seed in range(2)]
    scheduler = speculating(model_of(kind), Oracle(map(text_of, expected)), max_total_tokens=256)
    answers = [start(scheduler, each.prompt, 120, LIVELY, seed=0) for each in expected]
    finish(scheduler)
    assert (list(map(outcome, answers)), scheduler.stats().preemptions > 0) == (list(map(outcome, expected)), True)
    assert all(each.result.draft_counts.accepted == each.result.draft_counts.drafted > 80 for each in answers)


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_an_mtp_head_outlasts_a_sequence_that_resumes_without_a_prefill(kind, model_of):
    """All of it is still cached, so no pass has given a hidden state yet."""
    expected = ask(Scheduler(model_of(kind)), prompt(9), 30)
    scheduler = speculating(model_of(kind), Oracle([text_of(expected)], needs_hidden_states=True))
    answer = start(scheduler, expected.prompt, 30)
    scheduler.step()
    scheduler._preempt(scheduler.running[0])
    finish(scheduler)
    assert (answer.tokens, answer.result.draft_counts.accepted > 15) == (expected.tokens, True)


def test_a_proposer_gets_the_hidden_state_before_each_token(models):
    model, stock = models("paged")
    expected = ask(Scheduler(model), prompt(100), 40)
    oracle = Oracle([text_of(expected)], lambda place: place % 5 == 0, needs_hidden_states=True)
    scheduler = speculating(model, oracle, chunk_size=48)
    for hit in (0, 99):
        assert ask(scheduler, prompt(100), 40).result.cached_tokens == hit
        history, values = oracle.histories[-1]
        assert history == text_of(expected)[: len(history)] and len(history) > 130
        with torch.no_grad():
            before = stock.model(torch.tensor([history])).last_hidden_state[0, :, 0].roll(1)
        before[[0, hit]] = 0
        torch.testing.assert_close(values, before, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("propose", "message"),
    [
        (lambda requests: 1 / 0, "ZeroDivisionError"),
        (lambda requests: [[tiny.VOCABULARY] for _ in requests], "the id 300, which is not in the vocabulary"),
        (lambda requests: [[-1] for _ in requests], "the id -1"),
        (lambda requests: [[1.5] for _ in requests], "TypeError"),
        (lambda requests: [], "ValueError"),
    ],
)
def test_a_failing_proposer_is_turned_off_and_fails_no_request(propose, message, models):
    model, stock = models("paged")
    scheduler = speculating(model, oracle := Oracle())
    oracle.propose = propose
    answers = [start(scheduler, prompt(9, seed)) for seed in range(2)]
    with pytest.warns(KTransformersWarning, match=f"the oracle has failed.*{message}") as warnings:
        finish(scheduler)
    assert len(warnings) == 1
    assert_as_stock(stock, *answers)


@pytest.mark.parametrize("kind", ["paged", pytest.param("recurrent", marks=pytest.mark.full)])
def test_a_draft_that_breaks_its_pass_fails_no_request(kind, models):
    model, stock = models(kind)
    scheduler = speculating(model)
    with poison_with_nan(model):
        answer = ask(scheduler, prompt(9), 12, constraint=Pushy([POISON] * 12))
    assert_as_stock(stock, answer)


@pytest.mark.parametrize("kind", ["paged", "recurrent"])
def test_a_late_mask_ends_a_draft_and_holds_up_nobody(kind, models):
    model, stock = models(kind)
    expected = ask(Scheduler(model), prompt(9), 12)
    scheduler, gate = speculating(model, Oracle([text_of(expected)])), Gate(2)
    slow, other = start(scheduler, prompt(9), 12, constraint=gate), start(scheduler, prompt(9, 1), 10)
    for _ in range(10):
        scheduler.step()
    assert (len(slow.ids), other.result.finish_reason) == (2, "length")
    gate.is_open.set()
    finish(scheduler)
    assert (slow.tokens, gate.restrictions) == (expected.tokens, 12)
    assert_as_stock(stock, other)


def test_a_mask_that_comes_in_time_lets_the_draft_go_on(models, monkeypatch):
    monkeypatch.setattr(scheduling, "_IDLE_SECONDS", 60)
    expected, gate = ask(Scheduler(models("paged")[0]), prompt(9), 4), Gate(2)
    gate.is_open.set()
    gate.forced_tokens = expected.ids[1:]
    answer = ask(speculating(models("paged")[0]), prompt(9), 4, constraint=gate)
    assert (answer.tokens, answer.result.draft_counts.accepted) == (expected.tokens, 2)


def test_a_proposers_cache_and_the_slots_for_drafts_are_counted(models):
    make = partial(Scheduler, models("recurrent")[0], max_total_tokens=512, max_running=1)
    plain, drafting = make().limits, make(speculation=Speculation(proposer=Oracle())).limits
    assert drafting.cache_bytes - plain.cache_bytes == 512 * Oracle.cache_specs[0].paged[0].token_bytes
    assert (plain.capacity.spare_slots, drafting.capacity.spare_slots) == (2, 17)
    assert drafting.working_bytes - plain.working_bytes > 15 * 3 * 4 * 16 * 16 * 4
