"""A constraint that takes its time delays only its own answer."""

import threading

import pytest

from ktransformers.engine import scheduler as scheduling
from ktransformers.engine.cancellation import cancelled
from ktransformers.engine.sampler import SamplingParams
from ktransformers.engine.scheduler import Scheduler
from tests.engine.conftest import KINDS
from tests.support.engine import ask, assert_as_stock, finish, prompt, start


class Gate:
    """Allows every token. After `tokens` of them it blocks until it is opened: in `prepare`, or in `restrict`."""

    forced_tokens = ()

    def __init__(self, tokens, blocks_in="restrict", error=None):
        self.tokens, self.blocks_in, self.error = tokens, blocks_in, error
        self.is_reached, self.is_open = threading.Event(), threading.Event()
        self.restrictions = 0

    @property
    def is_ready(self):
        return self.tokens != 0

    def prepare(self):
        self._pass("prepare")

    def restrict(self, scores):
        self._pass("restrict")
        self.restrictions += 1

    def advance(self, token):
        self.tokens -= 1

    def _pass(self, method):
        if method == self.blocks_in and not self.is_ready:
            self.cancelled = cancelled.get()
            self.is_reached.set()
            assert self.is_open.wait(20)
            if self.error:
                raise self.error


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tokens", "blocks_in"), [(0, "restrict"), (2, "restrict"), (2, "prepare")])
def test_others_go_on_and_it_catches_up(models, kind, tokens, blocks_in):
    model, stock = models(kind)
    scheduler, gate = Scheduler(model), Gate(tokens, blocks_in)
    slow, other = start(scheduler, prompt(62), constraint=gate), start(scheduler, prompt(9, 1), 10)
    for _ in range(10):
        scheduler.step()
    assert (len(slow.ids), other.result.finish_reason) == (tokens, "length")
    gate.is_open.set()
    finish(scheduler)
    assert_as_stock(stock, slow, other)


@pytest.mark.parametrize("kind", ["paged", "recurrent"])
def test_it_draws_each_token_once_though_it_is_paused_meanwhile(models, kind):
    model, gate, settings = models(kind)[0], Gate(2), {"sampling": SamplingParams(temperature=1.5), "seed": 1}
    scheduler = Scheduler(model, max_total_tokens=256)
    other, slow = start(scheduler, prompt(60, 1), 140), start(scheduler, prompt(9), constraint=gate, **settings)
    while not other.result:
        scheduler.step()
    scheduler.step()
    assert (scheduler.stats().preemptions, len(slow.ids)) == (1, 2)
    gate.is_open.set()
    finish(scheduler)
    assert gate.restrictions == len(slow.ids)
    assert slow.ids == ask(Scheduler(model), prompt(9), **settings).ids


def test_alone_it_is_waited_for_until_it_is_cancelled(models, monkeypatch):
    monkeypatch.setattr(scheduling, "_IDLE_SECONDS", 60)
    scheduler, gate = Scheduler(models("paged")[0]), Gate(0)
    slow = start(scheduler, prompt(9), constraint=gate)
    scheduler.step()
    threading.Timer(0.1, gate.is_open.set).start()
    scheduler.step()
    assert len(slow.ids) == 1

    gate.tokens = 0
    gate.is_open.clear()
    gate.is_reached.clear()
    scheduler.step()
    assert gate.is_reached.wait(20)
    slow.request.cancelled.set()
    scheduler.step()
    assert slow.result.finish_reason == "cancelled"
    assert gate.cancelled.is_set()
    gate.is_open.set()


@pytest.mark.parametrize("blocks_in", ["prepare", "restrict"])
def test_its_error_fails_no_other(models, blocks_in):
    model, stock = models("paged")
    scheduler, gate = Scheduler(model), Gate(2, blocks_in, ValueError())
    gate.is_open.set()
    failing, other = start(scheduler, prompt(9), constraint=gate), start(scheduler, prompt(9, 1))
    finish(scheduler)
    assert (failing.result.error, len(failing.ids)) == (gate.error, 2)
    assert_as_stock(stock, other)
