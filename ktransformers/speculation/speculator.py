"""Chooses each step's drafts, for the scheduler and for `generate` alike.

A step goes: `plan`, `propose`, the model's pass, `record_step`, the sampling, and `advance` for each sequence. Each
position is sampled as it would be without speculation, and a draft token is accepted if it equals that sample.
"""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from operator import index, mul

import torch

from ktransformers.errors import first_line, warn
from ktransformers.kernels.gpu_faults import check_gpus
from ktransformers.runtime.kv_cache.manager import SequenceCache
from ktransformers.runtime.kv_cache.spec import BLOCK_SIZE, MAX_DECODE_TOKENS, CacheSpec
from ktransformers.speculation.acceptance import AcceptanceRates, DraftCounts
from ktransformers.speculation.ngram import NgramMatcher
from ktransformers.speculation.proposer import Speculation
from ktransformers.speculation.proposer_cache import PoolViews, ProposerCache, beside_the_model
from ktransformers.speculation.step_times import StepTimes

_MAX_PROPOSED = 8  # by an MTP head or a draft model, which takes a pass for each
_LEAST_GAIN = 1.03  # a smaller one is within the error of the estimates
_MOST_SLOWDOWN = 1.5  # of a sequence that waits for the rows of the others' drafts
_LEAST_CHANCE = 0.1  # of a token that is worth considering
_NEARLY = 0.8  # a draft's first token may fall so far short of paying, since later rows cost less
_DEPTH_UNIT = 2048  # each fourfold depth from here on has its own step times, as attention takes a growing share
_TIMED_CALLS = 5
_STALE_STEPS = 256

# N-gram tokens are classed by the strength of the match before them: 1, 2, 3, 4-5, 6-7, 8-11, 12-15, 16-31 and more.
# The priors and their weights are fitted to a small model's prose and code rewrites.
_MATCH_CLASSES = (0, 0, 1, 2, 3, 3, 4, 4, *[5] * 4, *[6] * 4, *[7] * 16, 8)
_NGRAM_RATES = (0.15, 0.35, 0.5, 0.55, 0.7, 0.83, 0.89, 0.94, 0.975), (16, 12, 8, 8, 8, 12, 16, 32, 64), 256
# A proposer's are classed as the first of a draft, the second, and the rest. Hopeful priors make sure it is tried.
_PROPOSER_RATES = (0.8, 0.8, 0.75), (4, 4, 4), 128


class DraftState:
    """What speculation keeps of one sequence."""

    def __init__(self, tokens: Sequence[int]) -> None:
        """The caller appends the output to `tokens`."""
        self.tokens = tokens
        self.forced: Sequence[int] = ()  # the caller sets this, if a grammar allows only these tokens next
        self.counts = DraftCounts()
        self.num_computed = 0
        self.draft: list[int] = []  # of the step that is under way
        self.uses_proposer = False  # for that draft
        self.proposer_cache: ProposerCache | None = None
        self.proposer_rates = AcceptanceRates(*_PROPOSER_RATES)
        self._matcher: NgramMatcher | None = None
        self._ngram_rates = AcceptanceRates(*_NGRAM_RATES)

    def look_up(self, most: int, uses_ngrams: bool, least_first: float) -> tuple[list[int], list[float]]:
        """The draft that costs nothing to make, and its `Chances`. Its first token must have at least that chance."""
        forced = list(self.forced[:most])
        chances = [1.0] * len(forced)
        if not uses_ngrams or not (strength := (matcher := self._updated_matcher()).strength):
            return forced, chances
        if forced and matcher.draft(len(forced)) != forced:
            return forced, chances
        chance, kind, rate = 1.0, -1, 0.0
        for length in range(strength + len(forced), strength + most):
            if kind != (kind := _match_class(length)):
                rate = self._ngram_rates.rate(kind, len(self.tokens))
            if (chance := chance * rate) < (_LEAST_CHANCE if chances else least_first):
                break
            chances.append(chance)
        return matcher.draft(len(chances)), chances

    def proposer_chances(self, most: int) -> list[float]:
        rates = [self.proposer_rates.rate(kind, len(self.tokens)) for kind in range(3)]
        return list(accumulate((rates[min(place, 2)] for place in range(most)), mul))

    def _updated_matcher(self) -> NgramMatcher:
        """Each new token shows whether a draft would have been right, so these rates are learnt without drafting."""
        if self._matcher is None:
            self._matcher = NgramMatcher(self.tokens)
        matcher = self._matcher
        for place in range(len(matcher), len(self.tokens)):
            length, is_hit = matcher.strength, matcher.append(self.tokens[place])
            if length:
                self._ngram_rates.record(_match_class(length), place, is_hit)
        return matcher


Chances = dict[DraftState, list[float]]  # for each token of a draft, that it and all before are accepted


class Speculator:
    """It learns the model's step times, so keep one for as long as the model."""

    def __init__(self, speculation: Speculation, vocab_size: int) -> None:
        self.is_on = speculation.is_on
        self.counts = DraftCounts()  # of all sequences
        self._uses_ngrams, self._proposer, self._vocab_size = speculation.ngram, speculation.proposer, vocab_size
        own_specs = self._proposer.cache_specs if self._proposer else {}
        self.cache_specs: dict[int, CacheSpec] = beside_the_model(own_specs)  # for the model's `KVCacheManager`
        self._may_lag = not any(each.window for spec in own_specs.values() for each in spec.paged)
        self._views = PoolViews()
        self._step_times: defaultdict[int, StepTimes] = defaultdict(StepTimes)
        self._pass_seconds: deque[float] = deque(maxlen=_TIMED_CALLS)  # of the proposer
        self._steps_without_proposer = 0

    @property
    def needs_hidden_states(self) -> bool:
        return self._proposer is not None and self._proposer.needs_hidden_states

    def attach(self, state: DraftState, cache: SequenceCache, num_cached: int) -> None:
        """Puts the proposer's rows into a cache that has `cache_specs`. Without this, they get a cache of their own."""
        state.num_computed, state.draft = num_cached, []
        state.proposer_cache = ProposerCache(self._views.of(cache), num_cached) if self._proposer else None

    def plan(self, most: Mapping[DraftState, int], most_in_all: int = MAX_DECODE_TOKENS) -> dict[DraftState, int]:
        """The draft lengths that promise the most tokens a second. Sequences without a draft are left out.

        `most` has all sequences that decode in this step, each with the longest draft that it may have. The model has
        computed all their tokens but the last.
        """
        room, times = max(0, min(most_in_all, MAX_DECODE_TOKENS - len(most))), self._times_for(most)
        plain_cost = times.cost(len(most))
        break_even = len(most) * (times.cost(len(most) + 1) / plain_cost - 1)  # the chance at which one more row pays
        drafts, looked_up = {}, {}
        for state, longest in most.items():
            drafts[state], looked_up[state] = state.look_up(min(longest, room), self._uses_ngrams, _NEARLY * break_even)
        if not self._proposer and not any(drafts.values()):  # as in most steps of prose
            return {}
        speed, lengths = _best_lengths(looked_up, times, 0, room)
        plain, users = lengths, set[DraftState]()
        if self._proposer:
            pass_cost = self._pass_cost(times)
            passes = min(1 if pass_cost is None else _MAX_PROPOSED, room)  # a single pass is enough to time it
            proposed = {state: state.proposer_chances(min(longest, passes)) for state, longest in most.items()}
            with_proposer = _best_passes(looked_up, proposed, times, pass_cost or 0, room)
            if with_proposer[0] > speed:
                speed, lengths, users = with_proposer
        if speed < _LEAST_GAIN * len(most) / plain_cost:
            lengths = {}
        for state, draft in drafts.items():
            state.uses_proposer, length = state in users, lengths.get(state, 0)
            state.draft = draft[: min(length, plain.get(state, 0)) if state.uses_proposer else length]
        return lengths

    def propose(self, lengths: Mapping[DraftState, int]) -> None:
        """Sets each `state.draft`, which may come out shorter. The lengths are `plan`'s, or lower down to 0."""
        for state, length in lengths.items():
            del state.draft[length:]
        if not (asked := {state: length for state, length in lengths.items() if state.uses_proposer and length}):
            return
        lag = max(state.num_computed - self._cache_of(state).num_cached for state in asked)
        start, passes = time.perf_counter(), 1
        for (state, count), draft in zip(asked.items(), self._ask(asked), strict=True):
            passes = max(passes, min(len(draft) + 1, count))  # it takes a pass to have doubts
            if draft:
                state.draft = draft
            else:  # it keeps the draft that was looked up
                state.proposer_rates.record(0, len(state.tokens), is_hit=False)
                state.uses_proposer = False
        if lag <= _MAX_PROPOSED:  # or else it has spent the time on catching up
            self._pass_seconds.append((time.perf_counter() - start) / passes)
        self._steps_without_proposer = 0

    def record_step(self, states: Collection[DraftState], seconds: float) -> None:
        """The time of a pass in which all sequences decoded. Sampling costs the same with and without drafts."""
        self._times_for(states).record(sum(1 + len(state.draft) for state in states), seconds)
        self._steps_without_proposer += 1
        if self._steps_without_proposer % _STALE_STEPS == 0:  # it may be idle only because it was once held up
            self._pass_seconds.clear()

    def advance(self, state: DraftState, num_computed: int, hidden_states: torch.Tensor | None = None) -> None:
        """After any pass, once its tokens are appended. The model's cache now holds so many of them.

        `hidden_states` are [tokens, hidden size], of the pass's tokens up to there, if `needs_hidden_states`.
        """
        before, state.num_computed = state.num_computed, num_computed
        has_drafted = bool(state.draft)
        if has_drafted:
            self._count(state, before + 1)
        if not self._proposer:
            return
        cache = self._cache_of(state)
        if hidden_states is not None and self._proposer.needs_hidden_states:
            cache.add_hidden_states(hidden_states)
        # Other sequences may take over a prompt or a whole block at any time, and a window's blocks may be freed.
        is_prefill = not has_drafted and num_computed - before > 1
        if is_prefill or cache.num_cached // BLOCK_SIZE < num_computed // BLOCK_SIZE or not self._may_lag:
            self.catch_up(state)

    def catch_up(self, state: DraftState) -> None:
        """Has the proposer write the rows of all computed tokens, as before the sequence goes to the prefix cache."""
        if self._proposer and self._cache_of(state).num_cached < state.num_computed:
            self._ask({state: 0})

    def _count(self, state: DraftState, start: int) -> None:
        draft, state.draft = state.draft, []
        sampled = state.tokens[start : start + len(draft)]
        pairs = enumerate(zip(draft, sampled, strict=False))
        accepted = next((place for place, (guess, token) in pairs if guess != token), len(sampled))
        counts = DraftCounts(1, len(draft), accepted)
        self.counts += counts
        state.counts += counts
        if state.uses_proposer and self._proposer:
            for place in range(min(accepted + 1, len(sampled))):
                state.proposer_rates.record(min(place, 2), len(state.tokens), place < accepted)
            if not self._proposer.needs_hidden_states:
                self._cache_of(state).num_cached = min(start + min(accepted, len(draft) - 1), state.num_computed)

    def _cache_of(self, state: DraftState) -> ProposerCache:
        assert self._proposer
        if state.proposer_cache is None:
            state.proposer_cache = ProposerCache.private(self._proposer.cache_specs)
        return state.proposer_cache

    def _ask(self, counts: Mapping[DraftState, int]) -> list[list[int]]:
        """A proposer that fails is turned off."""
        if proposer := self._proposer:
            try:
                requests = [self._cache_of(s).request(s.tokens, s.num_computed, count) for s, count in counts.items()]
                pairs = zip(proposer.propose(requests), requests, strict=True)
                drafts = [list(map(index, draft[: request.count])) for draft, request in pairs]
                if strays := [token for draft in drafts for token in draft if not 0 <= token < self._vocab_size]:
                    raise ValueError(f"it proposed the id {strays[0]}, which is not in the vocabulary")
                return drafts
            except Exception as error:  # a GPU's errors, or a lack of memory
                check_gpus(error)
                self._proposer = None
                warn(f"{proposer.name} has failed, and drafts no more: {type(error).__name__}: {first_line(error)}")
        return [[] for _ in counts]

    def _times_for(self, states: Collection[DraftState]) -> StepTimes:
        depth = sum(state.num_computed for state in states) // len(states)
        return self._step_times[((depth // _DEPTH_UNIT).bit_length() + 1) // 2]

    def _pass_cost(self, times: StepTimes) -> float | None:
        """In steps of one row. One call does not tell, as it may have been the first."""
        if len(self._pass_seconds) < 2:
            return None
        return statistics.median_low(self._pass_seconds) / unit if (unit := times.unit_seconds) else 0


def _match_class(length: int) -> int:
    return _MATCH_CLASSES[min(length, len(_MATCH_CLASSES) - 1)]


def _best_passes(
    looked_up: Chances, proposed: Chances, times: StepTimes, pass_cost: float, room: int
) -> tuple[float, dict[DraftState, int], set[DraftState]]:
    """The highest expected speed with the proposer, its draft lengths, and the sequences that the proposer serves."""
    best: tuple[float, dict[DraftState, int], set[DraftState]] = 0, {}, set()
    for passes in range(1, _MAX_PROPOSED + 1):
        chances = {state: each[:passes] for state, each in proposed.items()}
        if better := {state: each for state, each in chances.items() if sum(each) > sum(looked_up[state][:passes])}:
            speed, lengths = _best_lengths(looked_up | better, times, passes * pass_cost, room)
            if speed <= best[0]:
                break
            best = speed, lengths, set(better)
    return best


def _best_lengths(
    chances: Chances, times: StepTimes, extra_cost: float, room: int
) -> tuple[float, dict[DraftState, int]]:
    """The highest expected speed, and its draft lengths. Rows all cost the same, so the likeliest tokens go first."""
    rows, tokens = len(chances), float(len(chances))
    ranked = sorted(((chance, state) for state, each in chances.items() for chance in each), key=lambda pair: -pair[0])
    best_speed, best_count = tokens / (times.cost(rows) + extra_cost), 0
    gains, most_cost = dict.fromkeys(chances, 1.0), _MOST_SLOWDOWN * times.cost(rows)  # for a token of any sequence
    for count, (chance, state) in enumerate(ranked[:room], 1):
        tokens += chance
        gains[state] += chance
        cost = times.cost(rows + count) + extra_cost
        if (speed := tokens / cost) > best_speed and cost <= most_cost * min(gains.values()):
            best_speed, best_count = speed, count
    lengths: dict[DraftState, int] = {}
    for _, state in ranked[:best_count]:
        lengths[state] = lengths.get(state, 0) + 1
    return best_speed, lengths
