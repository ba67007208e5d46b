"""The state of programs that run in lockstep, so that each NumPy call serves them all."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tests.gpu.support.ptx.collectives import WARP
from tests.gpu.support.ptx.memory import GlobalMemory, SharedMemory


def warp_dtype(threads):
    """Has a bit for each warp."""
    return np.min_scalar_type(2 ** (threads // WARP) - 1)


@dataclass(repr=False)
class Programs:
    """A mask broadcasts to [programs, threads]. It is None if all threads are active."""

    ids: np.ndarray  # their flat indices in the grid
    slots: np.ndarray  # in `shared`
    threads: int
    registers: dict
    memory: GlobalMemory
    shared: SharedMemory
    copies: list  # the groups of unfinished copies, oldest first. The last is not committed yet.
    positions: np.ndarray  # [threads]: the next instruction, which is the same in all these programs

    def __post_init__(self):
        self.shape, self.size = (len(self.ids), self.threads), len(self.ids) * self.threads

    @cached_property
    def warps(self):
        """Each thread's, numbered through the whole grid."""
        return ((self.ids[:, None] * self.threads + np.arange(self.threads)) // WARP).astype(np.int32)

    @cached_property
    def warp_bits(self):
        return (1 << self.warps.astype(int) % (self.threads // WARP)).astype(warp_dtype(self.threads))

    def full(self, values):
        if values.shape == self.shape:
            return values
        full = np.empty(self.shape, values.dtype)
        full[:] = values
        return full

    def active(self, values, mask):
        """A flat array of the active threads' values."""
        return self.full(values).ravel() if mask is None else self.full(values)[self.full(mask)]

    def spread(self, values, mask):
        """The reverse of `active`."""
        if mask is None:
            return np.ascontiguousarray(values).reshape(self.shape)
        full = np.zeros(self.shape, values.dtype)
        full[self.full(mask)] = values
        return full

    def part(self, rows, positions):
        """Some of them, which go their own way from here."""
        slots = self.slots[rows]
        registers = {name: values[rows] if len(values) > 1 else values for name, values in self.registers.items()}
        copies = [[self.shared.part_of(copy, slots) for copy in group] for group in self.copies]
        return replace(self, ids=self.ids[rows], slots=slots, registers=registers, copies=copies, positions=positions)
