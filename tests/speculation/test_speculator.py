"""N-gram lookup and the choice of draft lengths, without a model. The only clock here is a made-up one."""

import random
from types import SimpleNamespace

import pytest
import torch

from ktransformers.runtime.gpu_resources import GRAPH_SIZES
from ktransformers.runtime.kv_cache.spec import MAX_DECODE_TOKENS
from ktransformers.speculation import speculator as speculating
from ktransformers.speculation.ngram import NgramMatcher
from ktransformers.speculation.proposer import Speculation
from ktransformers.speculation.speculator import DraftState, Speculator
from ktransformers.speculation.step_times import StepTimes
from tests.support import tiny
from tests.support.proposers import Oracle

NGRAMS = Speculation(ngram=True)


def like_a_moe(rows):
    return rows**0.5


def noise(length, seed=0, vocabulary=tiny.VOCABULARY - 1):
    return random.Random(seed).choices(range(vocabulary), k=length)


def decode(speculator, texts, start, cost=like_a_moe):
    """Plays a model that says those texts. Returns the gain, and each step's rows with the first text's length."""
    running = {DraftState(text[:start]): text for text in texts}
    first, steps = next(iter(running)), []

    def advance(state):
        places = torch.arange(state.num_computed, len(state.tokens) - 1.0)[:, None]
        speculator.advance(state, len(state.tokens) - 1, places + 1)  # as hidden states

    for state in running:
        advance(state)
    while running:
        speculator.propose(
            speculator.plan({state: len(text) - len(state.tokens) - 1 for state, text in running.items()})
        )
        steps.append((sum(1 + len(state.draft) for state in running), len(first.tokens)))
        speculator.record_step(running, cost(steps[-1][0]))
        for state, text in list(running.items()):
            for guess in [*state.draft, None]:
                state.tokens.append(text[len(state.tokens)])
                if state.tokens[-1] != guess:
                    break
            advance(state)
            if len(state.tokens) == len(text):
                del running[state]
    return (len(texts[0]) - start) * cost(len(texts)) / sum(cost(rows) for rows, _ in steps), steps


@pytest.mark.parametrize("ids", [(0, 1), (5, 300, 0xD800, 250_000)])
def test_the_match_is_the_longest_one(ids):
    tokens = [ids[each] for each in noise(200, vocabulary=len(ids))]
    matcher = NgramMatcher(tokens[:1])
    for end in range(2, len(tokens)):
        guess = matcher.draft(1)
        assert matcher.append(tokens[end - 1]) == (guess == [tokens[end - 1]])
        matches = [
            (n, at)
            for at in range(end)
            for n in range(1, min(at, 24) + 1)
            if tokens[at - n : at] == tokens[end - n : end]
        ]
        longest = max((length for length, _ in matches), default=0)
        assert matcher._length == longest
        assert not longest or matcher.draft(1)[0] in {tokens[at] for length, at in matches if length == longest}


def test_a_loop_goes_round_again():
    assert NgramMatcher([9, 1, 2, 3, 1, 2]).draft(7) == [3, 1, 2, 3, 1, 2, 3]


def test_a_copy_goes_on_after_an_edit_though_a_later_match_is_as_long():
    passage = [*range(10), 50, 60, 11, 12, 13]
    matcher = NgramMatcher([*passage, 60, 99, 0])
    for token in [*range(1, 10), 51, 60]:
        matcher.append(token)
    assert matcher.draft(3) == [11, 12, 13]


@pytest.mark.parametrize("exponent", [0.1, 0.9])
def test_step_times_follow_the_rows_and_not_the_machines_load(exponent):
    times, chance = StepTimes(), random.Random(0)
    for step in range(600):
        rows = chance.choice([1, 1, 1, 2, 3, 6, 12, 30]) if step < 300 else 1 if step < 450 else chance.choice([1, 12])
        load = (1 if step < 400 else 3) * chance.lognormvariate(0, 0.05) * (100 if step % 97 == 0 else 1)
        times.record(rows, 0.01 * load * rows**exponent)
    assert [times.cost(rows) for rows in (2, 12)] == pytest.approx([2**exponent, 12**exponent], rel=0.2)


def test_a_copy_soon_gets_long_drafts_and_new_text_gets_none():
    passage = noise(400)
    gain, steps = decode(Speculator(NGRAMS, 300), [passage + noise(300, 1) + passage], 400)
    assert sum(rows - 1 for rows, length in steps if length < 700) < 5
    copying = [rows for rows, length in steps if length > 700]
    assert max(copying[:7]) >= 16 and 48 <= max(copying) <= MAX_DECODE_TOKENS and gain > 1.6


@pytest.mark.parametrize("streams", [1, 8])
def test_matches_that_mislead_cost_next_to_nothing(streams):
    """With so few tokens to choose from, there is always a match of several."""
    texts = [noise(700, seed, vocabulary=4) for seed in range(streams)]
    assert decode(Speculator(NGRAMS, 300), texts, 100)[0] > 0.97


def test_drafts_stop_where_rows_cost_as_much_as_steps():
    passage = noise(1200)
    edited = [token + (place % 20 == 0) for place, token in enumerate(passage)]
    assert decode(Speculator(NGRAMS, 300), [passage + edited], 1200)[0] > 1.5
    assert decode(Speculator(NGRAMS, 300), [passage + edited], 1200, cost=lambda rows: rows)[0] > 0.93


def test_the_capture_of_a_graph_does_not_pass_for_the_cost_of_rows():
    times = StepTimes()
    for rows, seconds in [(1, 90), (1, 1), (4, 90), (1, 1), (6, 9), (1, 1), (8, 90), (1, 1)]:
        times.record(rows, seconds)
    assert times.cost(8) == StepTimes().cost(8)


def test_all_drafts_together_keep_to_the_rows_of_a_step():
    steps = decode(Speculator(NGRAMS, 300), [noise(200, seed) * 2 for seed in range(4)], 200)[1]
    assert max(steps)[0] == MAX_DECODE_TOKENS


@pytest.fixture
def oracle(monkeypatch):
    """Each of its passes takes `seconds`."""

    class Timed(Oracle):
        seconds = 0.1

        def propose(self, requests):
            clock.now += self.seconds * max(request.count for request in requests)
            return super().propose(requests)

    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(speculating, "time", clock)
    return Timed([noise(900)], needs_hidden_states=True)


def test_a_proposer_is_left_alone_while_it_is_wrong_and_then_comes_back(oracle):
    oracle.is_wrong = lambda place: place < 600
    steps = decode(Speculator(Speculation(True, oracle), 300), oracle.texts, 10)[1]
    assert sum(rows > 1 for rows, length in steps if length < 600) < 20
    assert min(rows for rows, length in steps if 750 < length < 890) >= 4
    history, hidden = oracle.histories[-1]  # from a cache of its own, which has grown several times
    assert (history, hidden.tolist()) == (oracle.texts[0][: len(history)], list(range(len(history))))


def test_a_proposer_that_is_right_but_too_slow_is_not_asked(oracle):
    oracle.seconds = 1.5
    decode(Speculator(Speculation(True, oracle), 300), oracle.texts, 10)
    assert 0 < len(oracle.histories) < 16


def test_neither_a_slow_first_call_nor_catching_up_counts_against_a_proposer(oracle):
    oracle.is_wrong, propose = lambda place: 100 < place < 400, oracle.propose

    def slow_at_times(requests):
        oracle.seconds = 5 if not oracle.histories or len(requests[0].tokens) > 9 else 0.1
        return propose(requests)

    oracle.propose = slow_at_times
    steps = decode(Speculator(Speculation(True, oracle), 300), oracle.texts, 10)[1]
    assert min(rows for rows, length in steps if 30 < length < 90 or 600 < length < 890) > 2


def test_a_long_match_takes_over_from_the_proposer(oracle):
    oracle.texts = [noise(200) * 2]
    steps = decode(Speculator(Speculation(True, oracle), 300), oracle.texts, 10)[1]
    assert min(rows for rows, length in steps if length < 190) > 1
    assert max(steps)[0] > 16


def test_an_empty_draft_counts_against_the_proposer(oracle):
    calls = []
    oracle.propose = lambda requests: calls.extend(each for each in requests if each.count) or [[]]
    decode(Speculator(Speculation(True, oracle), 300), oracle.texts, 600)
    assert 0 < len(calls) < 30


@pytest.mark.full
@pytest.mark.parametrize("streams", [2, 8])
def test_a_sequence_that_loops_does_not_stall_the_others(streams):
    texts = [*(noise(300, seed, vocabulary=50_000) for seed in range(streams - 1)), [7] * 9000]
    rows = [rows for rows, length in decode(Speculator(NGRAMS, 50_000), texts, 100)[1] if length < 300]
    assert streams < min(rows[5:]) and like_a_moe(max(rows)) <= 1.51 * like_a_moe(streams)


def test_the_largest_step_with_drafts_has_a_graph():
    assert GRAPH_SIZES[-1] == MAX_DECODE_TOKENS
