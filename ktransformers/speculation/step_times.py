"""How a decode step's time grows with its rows, learnt from the steps that run anyway."""

import math
from itertools import accumulate

# The exponent of the rows in the time, for each doubling from one row on. These are a MoE's on a CPU: a few more rows
# read more experts, and many are bound by arithmetic.
_PRIOR = (0.5, 0.5, 0.55, 0.65, 0.75, 0.85, 0.9, 1.0)
_PRIOR_VARIANCE = 0.25**2
_NOISE_VARIANCE = 0.2**2  # of the log2 of the ratio of two steps' times
_LEAST_VARIANCE = 0.05**2  # so that an exponent goes on following the machine
_LARGEST_ERROR = 0.6  # in log2. A step that is slower still has most likely met another process.
_EXPONENTS = 0.02, 1.5
_RELAX_STEPS = 256


class StepTimes:
    """The curve is straight between powers of two, on logarithmic axes.

    Only the ratio of two neighbouring steps' times bends it, so a change in the machine's load or in the depth does
    not pass for the cost of rows.
    """

    def __init__(self) -> None:
        self._exponents = list(_PRIOR)
        self._variances = [_PRIOR_VARIANCE] * len(_PRIOR)
        self._rows = 0  # of the last step
        self._log_seconds = 0.0  # of the last steps with so many rows
        self._seen_rows: set[int] = set()
        self._steps = 0
        self._integrate()

    @property
    def unit_seconds(self) -> float | None:
        """What a cost of 1 takes now."""
        return 2**self._log_seconds / self.cost(self._rows) if self._rows else None

    def cost(self, rows: int) -> float:
        """In steps of one row."""
        octave = min(rows.bit_length(), len(_PRIOR)) - 1
        return self._costs[octave] * (rows / (1 << octave)) ** self._exponents[octave]

    def record(self, rows: int, seconds: float) -> None:
        log_seconds = math.log2(max(seconds, 1e-9))
        expected = self._log_seconds + math.log2(self.cost(rows) / self.cost(self._rows)) if self._rows else None
        if rows not in self._seen_rows:
            self._seen_rows.add(rows)
            if expected is None or log_seconds > expected + _LARGEST_ERROR:  # memory or a graph was made for it
                return
        if expected is not None:
            log_seconds = min(log_seconds, expected + _LARGEST_ERROR)
            if rows == self._rows:
                log_seconds = (log_seconds + expected) / 2
            else:
                self._learn(rows, max(log_seconds - expected, -_LARGEST_ERROR))
        self._rows, self._log_seconds = rows, log_seconds
        self._steps += 1
        if self._steps % _RELAX_STEPS == 0:
            self._relax()

    def _learn(self, rows: int, error: float) -> None:
        """A Kalman filter's update, with the exponents taken as independent."""
        new, old = math.log2(rows), math.log2(self._rows)
        octaves = range(int(min(new, old)), min(math.ceil(max(new, old)), len(_PRIOR)))
        shares = {each: _clamp(new - each, 0, 1) - _clamp(old - each, 0, 1) for each in octaves}
        variance = _NOISE_VARIANCE + sum(self._variances[each] * share**2 for each, share in shares.items())
        for each, share in shares.items():
            gain = self._variances[each] * share / variance
            self._exponents[each] = _clamp(self._exponents[each] + gain * error, *_EXPONENTS)
            self._variances[each] = max(self._variances[each] * (1 - gain * share), _LEAST_VARIANCE)
        self._integrate()

    def _relax(self) -> None:
        """Rows that seem too dear are never run, so nothing else would correct a wrong measurement of them."""
        for each, prior in enumerate(_PRIOR):
            self._exponents[each] -= 0.1 * max(self._exponents[each] - prior, 0)
            self._variances[each] += 0.1 * (_PRIOR_VARIANCE - self._variances[each])
        self._integrate()

    def _integrate(self) -> None:
        self._costs = [2.0**log for log in accumulate(self._exponents, initial=0.0)]


def _clamp(value: float, low: float, high: float) -> float:
    return max(low, min(value, high))
