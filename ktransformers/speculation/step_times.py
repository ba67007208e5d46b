"""How a decode step's time grows with its rows, learnt from the steps that run anyway."""

import math
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

# The exponent of the rows in the time, for each doubling from one row on. These are a MoE's on a CPU: a few more rows
# read more experts, and many are bound by arithmetic.
_PRIOR = np.array([0.5, 0.5, 0.55, 0.65, 0.75, 0.85, 0.9])
_OCTAVES = np.arange(len(_PRIOR))
_PRIOR_COVARIANCE = 0.2**2 * 0.6 ** abs(_OCTAVES - _OCTAVES[:, None])  # neighbours tend to be off alike
_NOISE_VARIANCE = 0.2**2  # of the log2 of the ratio of two steps' times
_LARGEST_ERROR = 0.6  # in log2. A step that is slower still has most likely met another process.
_EXPONENTS = 0.02, 1.5
_RELAX_STEPS = 256


class StepTimes:
    """The curve is straight between powers of two, on logarithmic axes.

    Only the ratio of two neighbouring steps' times bends it, so a change in the machine's load or in the depth does
    not pass for the cost of rows.
    """

    def __init__(self) -> None:
        self._covariance = _PRIOR_COVARIANCE
        self._set_exponents(_PRIOR)
        self._rows = 0  # of the last step
        self._log_seconds = 0.0  # of the last steps with so many rows
        self._seen_sizes: set[int] = set()
        self._steps = 0

    @property
    def unit_seconds(self) -> float | None:
        """What a cost of 1 takes now."""
        return 2**self._log_seconds / self.cost(self._rows) if self._rows else None

    def cost(self, rows: int) -> float:
        """In steps of one row."""
        octave = min(rows.bit_length(), len(self._exponents)) - 1
        return self._costs[octave] * (rows / (1 << octave)) ** self._exponents[octave]

    def record(self, rows: int, seconds: float) -> None:
        log_seconds = math.log2(max(seconds, 1e-9))
        if rows == self._rows:
            self._log_seconds += min(log_seconds - self._log_seconds, _LARGEST_ERROR) / 2
        else:
            self._change_rows(rows, log_seconds)
        self._steps += 1
        if self._steps % _RELAX_STEPS == 0:
            self._relax()

    def _change_rows(self, rows: int, log_seconds: float) -> None:
        expected = self._log_seconds + math.log2(self.cost(rows) / self.cost(self._rows)) if self._rows else None
        # The first step of a size allocates memory, and on a GPU it captures a graph. There are two in each doubling.
        if (size := math.ceil(2 * math.log2(rows) - 0.2)) not in self._seen_sizes:
            self._seen_sizes.add(size)
            if expected is None or log_seconds > expected + _LARGEST_ERROR:
                return
        if expected is not None:
            log_seconds = min(log_seconds, expected + _LARGEST_ERROR)
            self._learn(rows, max(log_seconds - expected, -_LARGEST_ERROR))
        self._rows, self._log_seconds = rows, log_seconds

    def _learn(self, rows: int, error: float) -> None:
        """A Kalman filter's update."""
        crossed = (math.log2(rows) - _OCTAVES).clip(0, 1) - (math.log2(self._rows) - _OCTAVES).clip(0, 1)
        spread = self._covariance @ crossed
        gain = spread / (crossed @ spread + _NOISE_VARIANCE)
        self._covariance = self._covariance - np.outer(gain, spread)
        self._set_exponents((self._exponents + gain * error).clip(*_EXPONENTS))

    def _relax(self) -> None:
        """Rows that seem too dear are never run, so nothing else would correct a wrong measurement of them."""
        self._covariance = 0.9 * self._covariance + 0.1 * _PRIOR_COVARIANCE
        self._set_exponents(self._exponents - 0.1 * (self._exponents - _PRIOR).clip(0))

    def _set_exponents(self, exponents: NDArray[np.float64]) -> None:
        self._exponents: list[float] = exponents.tolist()
        self._costs = [2.0**log for log in accumulate(self._exponents, initial=0.0)]
