import pytest

from ktransformers.engine.scheduler import Scheduler
from tests.engine.conftest import KINDS
from tests.support.engine import ask, assert_as_stock, finish, prompt, start


@pytest.mark.parametrize(
    ("kind", "regenerated", "edited"),
    [("paged", 149, 64), ("modules", 149, 64), ("recurrent", 128, 64), ("sliding", 128, 64)],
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
    assert [answer.result.cached_tokens for answer in answers] == [0, 105, regenerated, edited]


@pytest.mark.parametrize(("shared", "reused"), [(1, 0), (63, 0), (64, 64), (65, 64), (128, 128)])
def test_a_branch_reuses_whole_blocks_and_leaves_the_trunk_alone(shared, reused, models):
    model, stock = models("paged")
    scheduler = Scheduler(model)
    trunk = ask(scheduler, prompt(140))
    branch = ask(scheduler, trunk.prompt[:shared] + prompt(30, 1))
    later = ask(scheduler, trunk.prompt + prompt(3, 2))
    assert_as_stock(stock, branch, later)
    assert (branch.result.cached_tokens, later.result.cached_tokens) == (reused, 128)


def test_two_next_turns_leave_the_page_that_they_start_in_alone(models):
    model, stock = models("paged")
    scheduler = Scheduler(model)
    first = ask(scheduler, prompt(100))
    turns = [start(scheduler, first.prompt + first.ids + prompt(9, seed)) for seed in (1, 2)]
    finish(scheduler)
    assert_as_stock(stock, *turns)
    assert [turn.result.cached_tokens for turn in turns] == [105, 105]


@pytest.mark.parametrize("kind", KINDS)
def test_side_requests_leave_the_chat_and_the_oldest_goes_first(kind, models):
    scheduler = Scheduler(models(kind)[0], max_total_tokens=512)

    def cached(length, seed):
        return ask(scheduler, prompt(length, seed)).result.cached_tokens

    assert [cached(150, 0), cached(250, 1), cached(30, 2), cached(30, 3), cached(30, 4)] == [0] * 5
    assert cached(250, 1) >= 192
    assert cached(150, 0) <= 64


def test_a_chat_may_fill_the_whole_cache_and_still_be_reused(models):
    model, stock = models("paged")
    scheduler = Scheduler(model, max_total_tokens=128)
    first = ask(scheduler, prompt(100))
    second = ask(scheduler, first.prompt + first.ids + prompt(4, 1), None)
    assert_as_stock(stock, second)
    assert (second.result.cached_tokens, second.result.finish_reason, len(second.ids)) == (105, "length", 18)


@pytest.mark.parametrize("kind", ["paged", "recurrent"])
def test_requests_with_one_prompt_read_it_once(kind, models):
    model, stock = models(kind)
    scheduler = Scheduler(model, chunk_size=64)
    answers = [start(scheduler, prompt(300)) for _ in range(4)]
    finish(scheduler)
    assert_as_stock(stock, *answers)
    assert min(answer.result.cached_tokens for answer in answers[1:]) > 300 - 64


@pytest.mark.parametrize(("taken", "steps"), [(0, [130]), (1, [64, 66]), (2, [64, 64, 2])])
def test_spare_slots_take_a_prompts_snapshots_within_one_step(taken, steps, models, monkeypatch):
    model, stock = models("recurrent")
    scheduler, sizes = Scheduler(model, max_running=1), []
    del scheduler._kv_cache.state_pool.free[:taken]  # as if other prompts needed them
    execute = scheduler._runner.execute
    monkeypatch.setattr(
        scheduler._runner, "execute", lambda batch: sizes.append(len(batch.input_ids)) or execute(batch)
    )
    first = ask(scheduler, prompt(130), 1)
    assert sizes == steps
    later = [ask(scheduler, first.prompt[:shared] + prompt(9, shared)) for shared in (129, 100)]
    assert [answer.result.cached_tokens for answer in later] == [128, 64]
    assert_as_stock(stock, first, *later)


def test_eviction_frees_the_snapshots_of_the_tokens_that_it_frees(models):
    model, stock = models("recurrent")
    scheduler = Scheduler(model, max_total_tokens=256, chunk_size=64)
    first = ask(scheduler, prompt(200), 1)
    ask(scheduler, prompt(70, 1), 1)
    assert list(scheduler._cache._kept[0].snapshots) == [64, 128]
    again = ask(scheduler, first.prompt[:130] + prompt(5, 2))
    assert again.result.cached_tokens == 128
    assert_as_stock(stock, again)


def test_a_snapshot_is_taken_where_prompts_have_parted(models):
    model, stock = models("recurrent")
    scheduler = Scheduler(model)
    answers = [ask(scheduler, prompt(100) + prompt(50, seed)) for seed in (1, 2, 3)]
    assert_as_stock(stock, *answers)
    assert [answer.result.cached_tokens for answer in answers] == [0, 0, 64]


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


@pytest.mark.parametrize("kind", ["recurrent", "sliding"])
@pytest.mark.parametrize("length", [256, 259])
def test_a_next_turn_reuses_all_but_a_block_however_the_last_is_rewritten(kind, length, models):
    model, stock = models(kind)
    scheduler = Scheduler(model, chunk_size=24)
    first = ask(scheduler, prompt(length), 387 - length)  # it ends just after a block
    without_reasoning, without_stop_string = first.prompt[:-2], first.prompt + first.ids[:-4]
    for history in without_stop_string, without_reasoning, first.prompt:
        turn = ask(scheduler, history + prompt(5, 1), 2)
        assert_as_stock(stock, turn)
        assert turn.result.cached_tokens >= len(history) - 64


def test_snapshots_stay_spread_over_a_long_prompt(models):
    scheduler = Scheduler(models("recurrent")[0], chunk_size=16)
    ask(scheduler, prompt(400))
    assert 100 < ask(scheduler, [*prompt(400)[:250], 3]).result.cached_tokens <= 250


def test_snapshots_keep_to_their_share_of_memory(models, monkeypatch):
    monkeypatch.setattr("ktransformers.kernels.devices.available_memory", lambda device: 8_000_000)
    scheduler = Scheduler(models("recurrent")[0], max_total_tokens=4096)
    for seed in range(28):  # their pages fit, and their snapshots of 18 kB do not
        ask(scheduler, prompt(70, seed), 1)
    assert scheduler.stats().tokens_cached < 28 * 128
    assert [ask(scheduler, prompt(70, seed)).result.cached_tokens for seed in (27, 0)] == [64, 0]


def test_a_cancelled_prompt_is_taken_up_where_it_stopped(models):
    model, stock = models("paged")
    scheduler = Scheduler(model, chunk_size=150)
    impatient = start(scheduler, prompt(200))
    scheduler.step()
    impatient.request.cancelled.set()
    retry = ask(scheduler, prompt(200))
    assert_as_stock(stock, retry)
    assert (impatient.result.finish_reason, retry.result.cached_tokens) == ("cancelled", 128)
