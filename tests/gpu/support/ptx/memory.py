"""Global and shared memory, with their checks. The data of an access is [threads, bytes]."""

import ctypes
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from tests.gpu.support.ptx.fault import Fault

_WIDEST = 16  # access, in bytes


def _gather(array, places, size):
    return array.reshape(-1, size).take(places // size, 0)


def _scatter(array, places, rows):
    row = f"V{rows.shape[1] * rows.itemsize}"
    array.view(row).put(places // rows.shape[1], np.ascontiguousarray(rows).view(row))


def _require_alignment(addresses, size):
    if np.bitwise_or.reduce(addresses) % size:
        raise Fault(f"misaligned access of {size} bytes")


class _Region:
    """The addresses of one tensor, or of several that overlap."""

    def __init__(self, start, end):
        self.start, self.end, self.origin = start, end, start - start % _WIDEST
        size = end + -end % _WIDEST - self.origin
        self.bytes = np.frombuffer((ctypes.c_uint8 * size).from_address(self.origin), np.uint8)


class GlobalMemory:
    """The tensors of one launch, where they lie in RAM. Every access is reported to `ordering`."""

    def __init__(self, spans, ordering):
        merged = []
        for start, end in sorted(span for span in spans if span[0] < span[1]):
            if merged and start < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        self._regions, self._starts = [_Region(*span) for span in merged], [start for start, _ in merged]
        self.ordering = ordering

    def read(self, addresses, size, warps):
        data = np.empty((len(addresses), size), np.uint8)
        for region, threads, places in self._locate(addresses, size):
            data[threads] = _gather(region.bytes, places, size)
            self.ordering.note(region, places, size, warps[threads], "read")
        return data

    def write(self, addresses, data, warps):
        for region, threads, places in self._locate(addresses, data.shape[1]):
            _scatter(region.bytes, places, data[threads])
            self.ordering.note(region, places, data.shape[1], warps[threads], "write")

    def update(self, addresses, function, operands, warps, order):
        """Atomically, one thread after another. Returns the old values."""
        old, size = np.empty_like(operands), operands.itemsize
        for thread, (address, warp) in enumerate(zip(addresses.tolist(), warps.tolist(), strict=True)):
            ((region, _, places),) = self._locate(addresses[thread : thread + 1], size)
            values, index = region.bytes.view(operands.dtype), places[0] // size
            old[thread] = values[index]
            values[index] = function(old[thread], operands[thread])
            self.ordering.note_atomic(region, places, size, address, warp, order)
        return old

    def _locate(self, addresses, size):
        """For each region that is accessed: it, the threads that do so, and the places in its bytes."""
        _require_alignment(addresses, size)
        threads = slice(None)
        while len(left := addresses[threads]):
            lowest = int(left.min())
            index = bisect_right(self._starts, lowest) - 1
            if index < 0:
                raise Fault("out-of-bounds access, below every tensor")
            region = self._regions[index]
            if lowest + size > region.end:
                offset, length = lowest - region.start, region.end - region.start
                raise Fault(f"out-of-bounds access of {size} bytes, {offset} bytes into a tensor of {length}")
            is_inside = left <= region.end - size
            if is_inside.all():
                yield region, threads, left - region.origin
                return
            threads = np.arange(len(addresses))[threads]
            yield region, threads[is_inside], left[is_inside] - region.origin
            threads = threads[~is_inside]


class Copy(NamedTuple):
    places: np.ndarray
    data: np.ndarray
    warps: np.ndarray


class SharedMemory:
    """That of several programs, each in a slot. A warp is given as a bit.

    For each byte it knows the warps that have read and written it since their program's last barrier. Triton lets
    several warps store one value in one place, so a store that changes nothing is no race.
    """

    def __init__(self, slots, size, warp_dtype):
        self._size, self._stride = size, size + -size % _WIDEST + _WIDEST
        self._bytes = np.full(slots * self._stride, 0xFF, np.uint8)  # NaN in every floating type
        self._readers, self._writers = np.zeros((2, len(self._bytes)), warp_dtype)
        self._is_awaited = np.zeros(len(self._bytes), bool)  # a copy to it is under way

    def place(self, slots, addresses):
        """An address outside the slot becomes its last few bytes, which are out of bounds too."""
        is_inside = (addresses >= 0) & (addresses < self._size)
        return slots[:, None] * self._stride + np.where(is_inside, addresses, self._stride - _WIDEST)

    def read(self, places, size, warps):
        self._check(places, size)
        writers = _gather(self._writers, places, size)
        if writers.any() and ((writers != 0) & (writers & warps[:, None] == 0)).any():
            raise Fault("race on shared memory: it reads what another warp wrote, with no barrier between")
        self._mark(self._readers, places, size, warps)
        return _gather(self._bytes, places, size)

    def write(self, places, data, warps):
        size = data.shape[1]
        self._check(places, size)
        self._check_overwriting(places, size, warps, _gather(self._bytes, places, size) != data)
        _scatter(self._bytes, places, data)
        if (is_lost := _gather(self._bytes, places, size) != data).any():
            # Triton 3.8 has all of a warp's threads store their sum, which each may have rounded in its own way.
            stores, is_lost = places << 32 | warps, is_lost.any(1)
            if not np.isin(stores[is_lost], stores[~is_lost]).all():
                raise Fault("race on shared memory: warps store different values in one place")
        self._mark(self._writers, places, size, warps)

    def start_copy(self, places, data, warps):
        self._check(places, data.shape[1])
        self._check_overwriting(places, data.shape[1], warps, True)
        _scatter(self._is_awaited, places, np.ones(data.shape, bool))
        return Copy(places, data, warps)

    def finish_copy(self, copy):
        places, data, warps = copy
        _scatter(self._is_awaited, places, np.zeros(data.shape, bool))
        _scatter(self._bytes, places, data)
        self._mark(self._writers, places, data.shape[1], warps)

    def part_of(self, copy, slots):
        is_kept = np.isin(copy.places // self._stride, slots)
        return Copy(*(array[is_kept] for array in copy))

    def synchronize(self, slots):
        for marks in (self._readers, self._writers):
            marks.reshape(-1, self._stride)[slots] = 0

    def _check(self, places, size):
        _require_alignment(places, size)
        if (places % self._stride).max() + size > self._size:
            raise Fault(f"out-of-bounds access to the {self._size} bytes of shared memory")
        if _gather(self._is_awaited, places, size).any():
            raise Fault("race on shared memory: a copy to it has not been waited for")

    def _check_overwriting(self, places, size, warps, is_changed):
        users = _gather(self._readers, places, size) | _gather(self._writers, places, size)
        if users.any() and ((users & ~warps[:, None] != 0) & is_changed).any():
            raise Fault("race on shared memory: it overwrites what another warp used, with no barrier between")

    @staticmethod
    def _mark(marks, places, size, warps):
        while len(places):  # of the warps that mark one place at once, only one succeeds
            _scatter(marks, places, _gather(marks, places, size) | warps[:, None])
            is_lost = np.bitwise_and.reduce(_gather(marks, places, size).T.copy()) & warps == 0
            places, warps = places[is_lost], warps[is_lost]
