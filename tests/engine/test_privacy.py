"""What one client can learn of another's text from how much of its own prompts is reused, and when."""

import pytest

from ktransformers.engine.scheduler import Scheduler
from tests.engine.conftest import KINDS
from tests.support.engine import ask, assert_as_stock, finish, prompt, start

SECRET = prompt(150)
ALL_KINDS = pytest.mark.parametrize("kind", KINDS)


def guesses(text, place):
    """The right token at that place, and a wrong one."""
    return text[: place + 1], [*text[:place], 3 if text[place] != 3 else 4]


@pytest.mark.full(but=["paged", "recurrent"])
@ALL_KINDS
def test_a_right_guess_reuses_no_more_than_a_wrong_one(kind, models):
    scheduler = Scheduler(models(kind)[0], chunk_size=50)

    def reused(guess):
        scheduler.reset()
        ask(scheduler, SECRET)
        return ask(scheduler, guess + prompt(20, 1), 1).result.cached_tokens

    text = SECRET + ask(scheduler, SECRET).ids
    for place in 5, 99, 141, 149, 150, 152:
        right, wrong = map(reused, guesses(text, place))
        assert right == wrong == place // 64 * 64


@pytest.mark.full(but=["paged", "recurrent"])
@ALL_KINDS
def test_a_guess_that_was_planted_beforehand_fares_the_same_right_or_wrong(kind, models):
    scheduler = Scheduler(models(kind)[0])
    for place in 5, 99:
        outcomes = []
        for guess in guesses(SECRET, place):
            scheduler.reset()
            ask(scheduler, guess, 1)
            ask(scheduler, SECRET)
            outcomes.append(ask(scheduler, guess + prompt(5, 1), 1).result.cached_tokens)
        assert outcomes[0] == outcomes[1]


def test_an_answer_cannot_be_followed_while_it_is_written(models):
    scheduler = Scheduler(models("paged")[0])
    writing = start(scheduler, SECRET, 20)
    for _ in range(5):
        scheduler.step()
    follower = ask(scheduler, SECRET + writing.ids, 1)
    assert follower.result.cached_tokens == 128


def test_the_wait_for_a_running_prompt_tells_no_more(models):
    scheduler = Scheduler(models("paged")[0], chunk_size=10)

    def steps_waited(guess):
        scheduler.reset()
        start(scheduler, prompt(300))
        scheduler.step()
        start(scheduler, guess)
        return next(count for count in range(100) if scheduler.step() or not scheduler.waiting)

    right, wrong = map(steps_waited, guesses(prompt(300), 153))
    assert right == wrong > 0


@pytest.mark.full(but=["paged", "recurrent"])
@ALL_KINDS
def test_each_salt_has_a_cache_of_its_own(kind, models):
    model, stock = models(kind)
    scheduler = Scheduler(model, chunk_size=64)
    salts = [None, "a", ("key", "a")]
    firsts = [start(scheduler, SECRET, cache_salt=salt) for salt in salts]
    scheduler.step()
    assert not scheduler.waiting
    finish(scheduler)
    seconds = [ask(scheduler, SECRET + firsts[0].ids + prompt(70, 1), cache_salt=salt) for salt in [*salts, "b"]]
    assert_as_stock(stock, *firsts, *seconds)
    assert [answer.result.cached_tokens for answer in firsts + seconds] == [0, 0, 0, 155, 155, 155, 0]


def test_a_long_chat_keeps_one_sequence(models):
    scheduler, history = Scheduler(models("modules")[0]), prompt(70)
    for turn in range(5):
        history += ask(scheduler, history).ids + prompt(40, turn)
    assert scheduler.stats().tokens_cached == 320
