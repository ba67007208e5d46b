import random
import sys

import pytest
import torch

from ktransformers import KTransformersError
from ktransformers.engine.engine import Engine
from ktransformers.engine.requests import ContextExceeded, EngineClosed, QueueFull
from ktransformers.engine.sampler import SamplingParams
from ktransformers.engine.scheduler import Scheduler
from tests.engine.conftest import KINDS
from tests.support import tiny
from tests.support.engine import Answer, ask, assert_as_stock, finish, prompt, start

POISON = tiny.VOCABULARY - 1


def test_a_long_prompt_holds_up_neither_an_answer_nor_a_short_prompt(models):
    model, stock = models("paged")
    scheduler = Scheduler(model, chunk_size=64)
    writing = start(scheduler, prompt(5), 30)
    scheduler.step()
    long = start(scheduler, prompt(400, 1))
    scheduler.step()
    short = start(scheduler, prompt(8, 2))
    for _ in range(3):
        scheduler.step()
    assert [len(answer.ids) for answer in (writing, long, short)] == [5, 0, 3]
    finish(scheduler)
    assert_as_stock(stock, writing, long, short)


def test_a_stream_of_short_prompts_cannot_starve_a_long_one(models):
    scheduler = Scheduler(models("paged")[0], chunk_size=40)
    long = start(scheduler, prompt(200), 1)
    for seed in range(1, 11):
        start(scheduler, prompt(40, seed), 1)
        scheduler.step()
    assert long.ids


@pytest.mark.full(but=["paged"])
@pytest.mark.parametrize("kind", KINDS)
def test_answers_that_outgrow_the_cache_take_turns(kind, models):
    model, stock = models(kind)
    scheduler = Scheduler(model, max_total_tokens=320)
    answers = [start(scheduler, prompt(62, seed), 70 if seed < 2 else 10) for seed in range(4)]
    finish(scheduler)
    assert_as_stock(stock, *answers)
    assert scheduler.stats().preemptions
    assert {answer.result.cached_tokens for answer in answers} == {0}


def test_a_seed_gives_the_same_answer_alone_and_in_company(models):
    scheduler, sampling = Scheduler(models("paged")[0]), SamplingParams(temperature=1.5, presence_penalty=0.5)
    alone = ask(scheduler, prompt(10), 12, sampling, seed=1)
    answers = [start(scheduler, prompt(10), 12, sampling, seed=seed) for seed in (2, 1, None)]
    finish(scheduler)
    assert [answer.ids == alone.ids for answer in answers] == [False, True, False]


def test_what_ends_an_answer(models):
    scheduler = Scheduler(models("paged")[0], max_context=20)
    whole = ask(scheduler, prompt(10), None)
    assert (whole.result.finish_reason, whole.result.output_tokens) == ("length", 10)
    stopped = ask(scheduler, prompt(10), stop_token_ids=[whole.ids[1]])
    assert (stopped.result.finish_reason, stopped.result.output_tokens, stopped.ids) == ("stop", 2, whole.ids[:1])


def test_cancelling_a_waiting_request_touches_no_other(models):
    model, stock = models("paged")
    scheduler = Scheduler(model, max_running=1)
    first, second, third = (start(scheduler, prompt(10, seed)) for seed in range(3))
    scheduler.step()
    second.request.cancelled.set()
    scheduler.step()
    assert (second.result.finish_reason, second.ids, first.result) == ("cancelled", [], None)
    finish(scheduler)
    assert_as_stock(stock, first, third)


def poison_with_nan(model):
    def hook(module, args, out):
        return out.masked_fill(args[0][..., None] == POISON, torch.nan)

    return model.model.embed_tokens.register_forward_hook(hook)


def poison_with_an_exception(model):
    """After the layers, which have changed their caches by then."""

    def hook(module, args, kwargs, out):
        if POISON in kwargs.get("input_ids", ()):
            raise ZeroDivisionError("on purpose")

    return model.model.register_forward_hook(hook, with_kwargs=True)


@pytest.mark.full(but=["paged-poison_with_nan", "modules-poison_with_an_exception", "recurrent-poison_with_nan"])
@pytest.mark.parametrize("poison", [poison_with_nan, poison_with_an_exception])
@pytest.mark.parametrize("kind", KINDS)
def test_a_failure_stays_inside_its_request(kind, poison, models):
    model, stock = models(kind)
    scheduler = Scheduler(model, chunk_size=200)
    writing = start(scheduler, prompt(20), 10)
    for _ in range(4):
        scheduler.step()
    failing = start(scheduler, [*prompt(40, 1), POISON, *prompt(40)])
    reading = start(scheduler, prompt(90, 2))
    with poison(model):
        finish(scheduler)
    assert failing.result.finish_reason == "error"
    assert ("non-finite" if poison is poison_with_nan else "on purpose") in str(failing.result.error)
    retry = ask(scheduler, failing.prompt)
    assert_as_stock(stock, writing, reading, retry)
    assert retry.result.cached_tokens == 0


def test_a_listener_that_raises_fails_only_its_request(models):
    model, stock = models("paged")
    scheduler = Scheduler(model)
    bad, good = start(scheduler, prompt(10)), start(scheduler, prompt(10, 1))
    bad.on_token = lambda token: 1 / 0
    finish(scheduler)
    assert isinstance(bad.result.error, ZeroDivisionError)
    assert_as_stock(stock, good)


@pytest.mark.full(but=["modules-0"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 8))])
@pytest.mark.parametrize("kind", KINDS)
def test_random_traffic_in_a_small_cache(kind, seed, models):
    model, stock = models(kind)
    scheduler, chance, answers = Scheduler(model, max_total_tokens=448, chunk_size=48), random.Random(seed), []
    for number in range(24):
        earlier = chance.choice(answers) if answers else Answer([])
        past = (earlier.prompt + earlier.ids)[: chance.choice([0, 64, chance.randrange(200), 250])]
        answers.append(start(scheduler, past + prompt(chance.randrange(1, 80), number), chance.randrange(1, 12)))
        if chance.random() < 0.2:
            chance.choice(answers).request.cancelled.set()
        for _ in range(chance.randrange(5)):
            scheduler.step()
    finish(scheduler)
    assert_as_stock(stock, *(answer for answer in answers if answer.result.finish_reason != "cancelled"))
    assert len(ask(scheduler, prompt(440, 99), None).ids) == 8  # which takes every page


@pytest.mark.parametrize(
    ("tokens", "settings", "message"),
    [
        ([], {}, "the prompt is empty"),
        ([5, 300], {}, "the prompt has the token id 300, and the model's go from 0 to 299"),
        ([-1], {}, "token id -1"),
        ([2**70], {}, "token id 1180591620717411303424"),
        ([5], {"sampling": SamplingParams(logit_bias={300: 1})}, "logit_bias has the token id 300"),
        ([5], {"max_tokens": 0}, "at least 1"),
        ([5] * 512, {}, "the prompt has 512 tokens, and the context holds 512"),
    ],
)
def test_bad_requests(tokens, settings, message, models):
    with pytest.raises(KTransformersError, match=message):
        start(Scheduler(models("paged")[0]), tokens, **settings)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_context": 513}, "the model's context holds 512"),
        ({"max_context": 200, "max_total_tokens": 100}, "would not fit"),
        ({"max_total_tokens": 10**12}, r"takes 1024.0 TB, .* and cpu has .* free .* It fits with --max-total-tokens"),
    ],
)
def test_limits_that_cannot_be_met(limits, message, models):
    with pytest.raises(KTransformersError, match=message):
        Scheduler(models("paged")[0], **limits)


@pytest.fixture
def engine(models):
    engine = Engine(models("paged")[0], max_running=2, max_waiting=3)
    yield engine
    engine.close()


def test_the_engine_takes_all_of_a_submission_or_none(engine, models):
    answers = [Answer(prompt(10, seed)) for seed in range(6)]
    with pytest.raises(QueueFull, match="the limit is 5"):
        engine.submit([answer.request for answer in answers])
    with pytest.raises(ContextExceeded):
        engine.submit([answers[5].request, Answer(prompt(600)).request])
    engine.submit([answer.request for answer in answers[:5]])
    assert all(answer.is_done.wait(60) for answer in answers[:5])
    assert_as_stock(models("paged")[1], *answers[:5])
    assert answers[5].result is None


def test_closing_ends_every_request(engine):
    answers = [Answer(prompt(10, seed), None) for seed in range(5)]
    engine.submit([answer.request for answer in answers])
    engine.close()
    assert (answers[-1].result.finish_reason, engine.failure.done()) == ("cancelled", False)
    assert all(answer.result for answer in answers)
    with pytest.raises(EngineClosed):
        engine.submit([answers[0].request])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_engine_that_dies_leaves_no_request_hanging(engine):
    answers = [Answer(prompt(10, seed)) for seed in range(3)]
    answers[0].on_token = lambda token: sys.exit()
    engine.submit([answer.request for answer in answers])
    assert all(answer.is_done.wait(60) for answer in answers)
    with pytest.raises(EngineClosed):
        engine.submit([Answer(prompt(10)).request])


def test_the_engine_outlives_a_failure_between_requests(engine, models, monkeypatch):
    def refuse(*args):
        raise MemoryError

    lost, later = Answer(prompt(10)), Answer(prompt(10))
    with monkeypatch.context() as patch:
        patch.setattr("ktransformers.engine.prefix_cache.PrefixCache.keep", refuse)
        engine.submit([lost.request])
        assert lost.is_done.wait(60)
    engine.submit([later.request])
    assert later.is_done.wait(60)
    assert isinstance(lost.result.error, MemoryError)
    assert_as_stock(models("paged")[1], later)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_panic_stops_the_engine_and_ends_every_request(engine, monkeypatch):
    class Panic(BaseException):
        """As from a library in Rust."""

    def panic(token):
        raise Panic

    answers = [Answer(prompt(10, seed), None) for seed in range(5)]
    monkeypatch.setattr(answers[0], "on_token", panic)
    engine.submit([answer.request for answer in answers])
    assert "internal error (Panic)" in str(failure := engine.failure.result(60))
    engine.close()
    assert [answer.result.error for answer in answers] == [failure] * 5
