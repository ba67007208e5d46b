"""Finds the number of tokens from which copying weights to a GPU takes less time than using them on the CPU."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

CpuSeconds = Callable[[float], float]  # for a number of tokens

_STEP = 32  # thresholds are multiples of it. Fewer tokens are usually a batch that is decoding.
_MOST_RUNS, _ENOUGH_SECONDS = 5, 0.05


@dataclass(frozen=True)
class Costs:
    """Of the two ways through one layer. The GPU's arithmetic is left out, as it is small beside the copy."""

    weight_bytes: int  # that streaming copies, however few the tokens are
    token_bytes: int  # that go to the CPU and back for each token, if the CPU computes
    cpu_seconds: CpuSeconds

    def threshold(self, bytes_per_second: float, most_tokens: int) -> int:
        """The fewest tokens for which streaming wins, or 0 if `most_tokens` are too few.

        It goes upwards, so the CPU is never timed on much more work than the copy is worth.
        """
        for tokens in range(_STEP, most_tokens + 1, _STEP):
            if self.cpu_seconds(tokens) > (self.weight_bytes - tokens * self.token_bytes) / bytes_per_second:
                return tokens
        return 0


def timed_on_demand(work_for: Callable[[int], Callable[[], object]]) -> CpuSeconds:
    """Times `work_for(tokens)` at the powers of two that are needed, and interpolates between them.

    One rate would not do: few tokens are bound by memory, and many by arithmetic.
    """
    measured = cache(lambda tokens: least_seconds(work_for(tokens)) if tokens else 0.0)

    def seconds(tokens: float) -> float:
        above = 1 << (max(1, math.ceil(tokens)) - 1).bit_length()
        if tokens == above:
            return measured(above)
        return float(np.interp(tokens, (above // 2, above), (measured(above // 2), measured(above))))

    return seconds


def least_seconds(work: Callable[[], object]) -> float:
    """The best of a few runs, since cold caches and other programs can only add time."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < _MOST_RUNS and sum(times) < _ENOUGH_SECONDS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
