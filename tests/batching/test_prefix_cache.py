import pytest

from ktransformers.engine.batching.scheduler import Scheduler
from tests.batching.conftest import KINDS
from tests.support.engine import ask, assert_as_stock, finish, prompt, start


@pytest.mark.parametrize(
    ("kind", "regenerated", "edited"),
    [("paged", 149, 120), ("modules", 149, 120), ("recurrent", 142, 105), ("sliding", 142, 105)],
)
def test_continue_regenerate_and_edit_a_turn(kind, regenerated, edited, models):
    model, stock = models(kind)
    scheduler = Scheduler(model)
    first = ask(scheduler, prompt(100))
    second = ask(scheduler, first.prompt + first.ids + prompt(44, 1))
    again = ask(scheduler, second.prompt)
    changed = ask(scheduler, second.prompt[:120] + prompt(20, 2))
    answers = first, second, again, changed
    assert_as_stock(stock, *answers)
    assert [answer.ending.cached_tokens for answer in answers] == [0, 105, regenerated, edited]


@pytest.mark.parametrize("shared", [1, 63, 64, 65, 128])
def test_a_branch_leaves_the_page_that_it_starts_in_alone(shared, models):
    model, stock = models("paged")
    scheduler = Scheduler(model)
    trunk = ask(scheduler, prompt(140))
    branch = ask(scheduler, trunk.prompt[:shared] + prompt(30, 1))
    later = ask(scheduler, trunk.prompt + prompt(3, 2))
    assert_as_stock(stock, branch, later)
    assert (branch.ending.cached_tokens, later.ending.cached_tokens) == (shared, 140)


@pytest.mark.parametrize("kind", KINDS)
def test_side_requests_leave_the_chat_and_the_oldest_goes_first(kind, models):
    scheduler = Scheduler(models(kind)[0], max_total_tokens=512)

    def cached(length, seed):
        return ask(scheduler, prompt(length, seed)).ending.cached_tokens

    assert [cached(150, 0), cached(250, 1), cached(30, 2), cached(30, 3), cached(30, 4)] == [0] * 5
    assert cached(250, 1) > 240
    assert cached(150, 0) <= 64


def test_a_chat_may_fill_the_whole_cache_and_still_be_reused(models):
    model, stock = models("paged")
    scheduler = Scheduler(model, max_total_tokens=128)
    first = ask(scheduler, prompt(100))
    second = ask(scheduler, first.prompt + prompt(10, 1), None)
    assert_as_stock(stock, second)
    assert (second.ending.cached_tokens, second.ending.reason, len(second.ids)) == (100, "length", 18)


@pytest.mark.parametrize("kind", ["paged", "recurrent"])
def test_requests_with_one_prompt_read_it_once(kind, models):
    model, stock = models(kind)
    scheduler = Scheduler(model, chunk_size=64)
    answers = [start(scheduler, prompt(300)) for _ in range(4)]
    finish(scheduler)
    assert_as_stock(stock, *answers)
    assert min(answer.ending.cached_tokens for answer in answers[1:]) > 300 - 64


def test_a_snapshot_is_taken_where_prompts_have_parted(models):
    model, stock = models("recurrent")
    scheduler = Scheduler(model)
    answers = [ask(scheduler, prompt(100) + prompt(50, seed)) for seed in (1, 2, 3)]
    assert_as_stock(stock, *answers)
    assert [answer.ending.cached_tokens for answer in answers] == [0, 0, 100]


def test_a_turn_that_can_resume_does_not_wait_for_a_prompt_that_starts_alike(models):
    model, stock = models("recurrent")
    scheduler = Scheduler(model, chunk_size=200)
    first = ask(scheduler, prompt(200))
    start(scheduler, first.prompt[:150] + prompt(200, 1))
    second = start(scheduler, first.prompt + first.ids + prompt(3, 2))
    scheduler.step()
    assert second.ids
    finish(scheduler)
    assert_as_stock(stock, second)


def test_snapshots_stay_spread_over_a_long_prompt(models):
    scheduler = Scheduler(models("recurrent")[0], chunk_size=16)
    ask(scheduler, prompt(400))
    assert 100 < ask(scheduler, [*prompt(400)[:250], 3]).ending.cached_tokens <= 250


def test_snapshots_keep_to_their_share_of_memory(models, monkeypatch):
    monkeypatch.setattr("ktransformers.kernels.devices.available_memory", lambda device: 600_000)
    scheduler = Scheduler(models("recurrent")[0], max_total_tokens=1024)
    for seed in range(6):
        ask(scheduler, prompt(20, seed))
    assert [ask(scheduler, prompt(20, seed)).ending.cached_tokens for seed in (5, 0)] == [12, 0]


def test_a_cancelled_prompt_is_taken_up_where_it_stopped(models):
    model, stock = models("paged")
    scheduler = Scheduler(model, chunk_size=50)
    impatient = start(scheduler, prompt(200))
    scheduler.step()
    impatient.request.cancelled.set()
    retry = ask(scheduler, prompt(200))
    assert_as_stock(stock, retry)
    assert (impatient.ending.reason, retry.ending.cached_tokens) == ("cancelled", 50)
