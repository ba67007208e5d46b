"""Samples the next token. The distribution is that of transformers' logits processors, but nothing is fully sorted."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from ktransformers.errors import KTransformersError
from ktransformers.kernels.cpu import as_array

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

_GROUP = 256
_FLOORS = (1e-3, 1e-5, 1e-7, 0.0)  # cutoffs relative to the top token; top-p sorts only what is above one


@dataclass(frozen=True)
class SamplingParams:
    """The fields are in the order in which they apply. The defaults leave the distribution unchanged."""

    logit_bias: Mapping[int, float] = field(default_factory=dict, kw_only=True)
    repetition_penalty: float = 1.0  # for the prompt's tokens too
    frequency_penalty: float = field(default=0.0, kw_only=True)
    presence_penalty: float = field(default=0.0, kw_only=True)
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        for name, kind, low, high in (
            ("repetition_penalty", float, 1e-6, 1e6),
            ("frequency_penalty", float, -2, 2),
            ("presence_penalty", float, -2, 2),
            ("temperature", float, 0, 1e6),
            ("top_k", int, 0, math.inf),
            ("top_p", float, 0, 1),
            ("min_p", float, 0, 1),
        ):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, (int, kind)) or not low <= value <= high:
                wanted = f"a whole number of at least {low}" if kind is int else f"a number from {low:g} to {high:g}"
                raise KTransformersError(f"{name} must be {wanted}, not {value!r:.40}.")


class Sampler:
    """One request's sampling state. With a seed, its tokens do not depend on other requests."""

    def __init__(self, sampling: SamplingParams, prompt: Iterable[int] = (), seed: int | None = None) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(None if seed is None else seed % 2**64)
        self._seen = np.unique(np.fromiter(prompt, np.intp))
        self._output_counts: Counter[int] = Counter()
        self._biased = np.fromiter(sampling.logit_bias, np.intp)
        self._biases = np.fromiter(sampling.logit_bias.values(), np.float32)

    def sample(self, logits: torch.Tensor, restrict: Callable[[Floats], None] | None = None) -> int:
        """Samples from logits of shape [vocab_size], on any device, and records the token for the penalties."""
        ids, weights = self.candidates(logits, restrict)
        if self._sampling.temperature == 0:
            token = int(ids[0])
        else:
            # Sample a group of tokens, and then a token in it: a cumulative sum over the whole vocabulary is slow.
            start = _GROUP * self._sample_index(np.add.reduceat(weights, np.arange(0, len(weights), _GROUP)))
            token = int(ids[start + self._sample_index(weights[start : start + _GROUP])])
        if self._sampling.repetition_penalty != 1 and token not in self._seen:
            self._seen = np.append(self._seen, token)
        self._output_counts[token] += 1
        return token

    def candidates(self, logits: torch.Tensor, restrict: Callable[[Floats], None] | None = None) -> tuple[Ids, Floats]:
        """The tokens that pass top-k, top-p and min-p, and their probabilities relative to the largest."""
        sampling = self._sampling
        scores = self._penalized(as_array(logits.cpu()))
        if restrict:
            restrict(scores := scores.copy())
        best = scores.argmax()  # or the first NaN
        if not math.isfinite(scores[best]):  # -inf for another token only rules that token out
            raise KTransformersError("the logits hold a NaN or an infinity, or rule out every token.")
        if sampling.temperature == 0:
            return np.array([best]), np.ones(1, np.float32)

        peak = scores[best]
        if 0 < sampling.top_k < len(scores):
            ids = _top_k(scores, sampling.top_k)
            scores = scores[ids]
        else:
            ids = _all_ids(len(scores))
        with np.errstate(over="ignore", under="ignore"):
            weights = scores - peak  # the rest is in place, as allocating costs more than the arithmetic
            weights /= np.float32(max(sampling.temperature, 1e-30))
            np.exp(weights, out=weights)

        # Top-p and min-p both keep the most probable tokens, so the smaller of their counts applies.
        count = len(ids) if sampling.top_p == 1 else _nucleus_size(weights, sampling.top_p)
        if sampling.min_p:
            count = min(count, int(np.count_nonzero(weights >= sampling.min_p)))
        if (count := max(count, 1)) >= len(ids):
            return ids, weights
        kept = _largest(scores, count)
        return ids[kept], weights[kept]

    def _sample_index(self, weights: Floats) -> int:
        """Samples an index in proportion to the weights. It never returns one whose weight is 0."""
        ends = weights.cumsum(dtype=np.float64)
        return int(ends.searchsorted(self._random.random() * ends[-1], side="right"))

    def _penalized(self, scores: Floats) -> Floats:
        sampling = self._sampling
        counts_matter = sampling.frequency_penalty or sampling.presence_penalty
        if sampling.repetition_penalty == 1 and not counts_matter and not sampling.logit_bias:
            return scores
        scores = scores.copy()
        scores[self._biased] += self._biases
        seen, penalty = scores[self._seen], np.float32(sampling.repetition_penalty)
        with np.errstate(over="ignore"):
            scores[self._seen] = np.where(seen < 0, seen * penalty, seen / penalty)
        if counts_matter:
            generated, counts = (
                np.fromiter(self._output_counts, np.intp),
                np.fromiter(self._output_counts.values(), np.float32),
            )
            scores[generated] -= counts * sampling.frequency_penalty + sampling.presence_penalty
        return scores


def compute_logprobs(logits: torch.Tensor, token: int, count: int) -> tuple[float, list[tuple[int, float]]]:
    """Returns the logprob of `token`, and the ids and logprobs of the `count` most probable tokens."""
    everything = logits.float().log_softmax(-1)
    values, ids = everything.topk(min(count, len(everything)))
    return everything[token].item(), list(zip(ids.tolist(), values.tolist(), strict=True))


@cache
def _all_ids(count: int) -> Ids:
    ids = np.arange(count)
    ids.flags.writeable = False
    return ids


def _nucleus_size(weights: Floats, top_p: float) -> int:
    """How many of the largest weights it takes to reach `top_p` of their sum."""
    wanted = top_p * weights.sum(dtype=np.float64)
    for floor in _FLOORS:
        head = weights.compress(weights > floor)
        if head.sum(dtype=np.float64) >= wanted:
            break
    return int(np.sort(head)[::-1].cumsum(dtype=np.float64).searchsorted(wanted)) + 1


def _top_k(scores: Floats, k: int) -> Ids:
    """Ties stay. None is below the k-th largest of the groups' maxima, and few others are above that."""
    if len(scores) < k * _GROUP:
        return np.flatnonzero(scores >= _nth_largest(scores, k))
    maxima = np.maximum.reduceat(scores, np.arange(0, len(scores), _GROUP))
    ids = np.flatnonzero(scores >= _nth_largest(maxima, k))
    return ids[scores[ids] >= _nth_largest(scores[ids], k)]


def _nth_largest(scores: Floats, n: int) -> np.float32:
    return np.partition(scores, -n)[-n]


def _largest(scores: Floats, count: int) -> Ids:
    """The indices of the `count` largest scores. Of equal ones the last win, as in transformers' ascending sort."""
    last = _nth_largest(scores, count)
    kept = scores >= last
    if surplus := np.count_nonzero(kept) - count:
        kept[np.flatnonzero(scores == last)[:surplus]] = False
    return np.flatnonzero(kept)
