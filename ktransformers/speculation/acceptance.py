"""How likely a draft's tokens are to be accepted, from what has lately happened in the same sequence."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class DraftCounts:
    drafts: int = 0
    drafted: int = 0  # tokens
    accepted: int = 0

    def __add__(self, other: "DraftCounts") -> "DraftCounts":
        return DraftCounts(self.drafts + other.drafts, self.drafted + other.drafted, self.accepted + other.accepted)

    def __str__(self) -> str:
        return f"{self.accepted:,} of {self.drafted:,} draft tokens accepted"


class AcceptanceRates:
    """For each class of token, the chance that it is accepted if those before it were.

    Old results fade, so a rate drifts back to its prior. That is how a proposer that has stopped paying is tried again.
    """

    def __init__(self, priors: Sequence[float], prior_weights: Sequence[float], half_life: float) -> None:
        """A prior counts as so many results. The half-life is in tokens of the sequence."""
        self._priors, self._weights, self._fading = priors, prior_weights, 0.5 ** (1 / half_life)
        self._results = [(0.0, 0.0, 0)] * len(priors)  # hits and trials, as of a length of the sequence

    def rate(self, kind: int, length: int) -> float:
        hits, trials, then = self._results[kind]
        left, weight = self._fading ** (length - then), self._weights[kind]
        return (hits * left + self._priors[kind] * weight) / (trials * left + weight)

    def record(self, kind: int, length: int, is_hit: bool) -> None:
        hits, trials, then = self._results[kind]
        left = self._fading ** (length - then)
        self._results[kind] = hits * left + is_hit, trials * left + 1, length
