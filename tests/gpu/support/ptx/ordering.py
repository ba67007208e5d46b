"""Finds races on global memory: two warps access one byte, one of them writes, and nothing orders the two.

As in the PTX memory model, a barrier orders the warps of one program. An atomic that releases, and a later one on the
same address that acquires, order what came before the first and what comes after the second. So a program that
publishes its results needs a barrier before its atomic, and one that reads them needs a barrier after its own.

Accesses are logged, and compared when the launch has ended. What is found does not depend on the order of programs.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tests.gpu.support.ptx.fault import Fault


class _Access(NamedTuple):
    """By one instruction. Its index in the log is its time."""

    places: np.ndarray
    size: int
    warps: np.ndarray  # numbered through the whole grid
    kind: str  # read, write or atomic
    barriers: np.ndarray  # for each program, the time at its last barrier
    instruction: object


def _merged(*clocks):
    """A clock has, for some programs and warps, a time before which all their accesses are known to have happened."""
    merged = {}
    for clock in clocks:
        merged |= {key: time for key, time in clock.items() if time > merged.get(key, 0)}
    return merged


class Ordering:
    def __init__(self, grid, warps_per_program):
        self.instruction = None  # the one that is running
        self._grid, self._warps_per_program = grid, warps_per_program
        self._log = []
        self._times = defaultdict(list)  # by region
        self._barriers = np.zeros(np.prod(grid), int)
        self._released = defaultdict(dict)  # by address: a clock
        self._acquired = defaultdict(list)  # by program: the time, the warp and the clock

    def synchronize(self, programs):
        self._barriers = self._barriers.copy()
        self._barriers[programs] = len(self._log)

    def note(self, region, places, size, warps, kind):
        self._times[region].append(len(self._log))
        self._log.append(_Access(places, size, warps, kind, self._barriers, self.instruction))

    def note_atomic(self, region, places, size, address, warp, order):
        time, program = len(self._log), warp // self._warps_per_program
        self.note(region, places, size, np.array([warp]), "atomic")
        if order in ("acquire", "acq_rel"):
            self._acquired[program].append((time, warp, self._released[address]))
        if order in ("release", "acq_rel"):
            own = {("program", program): self._barriers[program], ("warp", warp): time + 1}
            self._released[address] = _merged(self._released[address], own, *self._clocks(time, warp))

    def check(self):
        for times in self._times.values():
            if any(self._log[time].kind != "read" for time in times):
                for pair in self._conflicts(times):
                    if not self._is_ordered(*pair):
                        earlier, later = self._describe(*pair[:2]), self._describe(*pair[2:])
                        raise Fault(f"race on global memory: nothing orders {earlier} and {later}")

    def _conflicts(self, times):
        """Pairs of accesses by different warps that must be ordered, each as a time and a warp, the earlier first.

        Since order is transitive, it is enough to pair each access with the writes just before and after it.
        """
        accesses = [self._log[time] for time in times]
        unit = min(access.size for access in accesses)
        cells = np.concatenate([(a.places[:, None] // unit + np.arange(a.size // unit)).ravel() for a in accesses])
        order = cells.argsort(kind="stable")
        counts = [len(access.places) * (access.size // unit) for access in accesses]
        cells, time = cells[order], np.repeat(times, counts)[order]
        warp = np.concatenate([access.warps.repeat(access.size // unit) for access in accesses])[order]
        writes = np.flatnonzero(np.repeat([access.kind != "read" for access in accesses], counts)[order])

        every = np.arange(len(cells))
        before = writes[(writes.searchsorted(every) - 1).clip(0)]
        after = writes[writes.searchsorted(every).clip(max=len(writes) - 1)]
        first, second = np.concatenate([before, every]), np.concatenate([every, after])
        is_pair = (first < second) & (cells[first] == cells[second]) & (warp[first] != warp[second])
        first, second = first[is_pair], second[is_pair]
        pairs = np.stack([time[first], warp[first], time[second], warp[second]], 1)
        is_new = np.diff(pairs, axis=0, prepend=-1).any(1)  # most repeats are neighbours
        return sorted(set(map(tuple, pairs[is_new].tolist())))

    def _clocks(self, time, warp):
        """What a warp had acquired by then, itself or through a barrier."""
        program = warp // self._warps_per_program
        barrier = self._log[time].barriers[program]
        return [clock for at, by, clock in self._acquired[program] if at < barrier or (by == warp and at <= time)]

    def _is_ordered(self, time, warp, later_time, later_warp):
        program, later = warp // self._warps_per_program, self._log[later_time]
        if self._log[time].kind == later.kind == "atomic":
            return True
        if program == later_warp // self._warps_per_program and time < later.barriers[program]:
            return True
        keys = ("program", program), ("warp", warp)
        return any(time < clock.get(key, 0) for clock in self._clocks(later_time, later_warp) for key in keys)

    def _describe(self, time, warp):
        program, warp = divmod(warp, self._warps_per_program)
        access, index = self._log[time], tuple(map(int, np.unravel_index(program, self._grid)))
        return f"the {access.kind} {access.instruction} by warp {warp} of program {index}"
