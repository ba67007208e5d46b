"""Measures how fast the threads read RAM, and in how many streams each of them should read it."""

import time
from bisect import insort
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle

import numpy as np

from ktransformers import machine
from ktransformers.kernels.cpu import native, share_threads_with_torch

_STREAMS = (1, 2, 4, 8)
_PROBE_BYTES = 1 << 30  # well past the CPU's caches
_LEAST_TUNED_BYTES = 256 << 20  # a smaller model stays largely in those caches
_TUNING_BYTES_PER_THREAD = 32 << 20
_LEAST_ROUNDS, _TUNING_SECONDS = 7, 1.0
_LEAST_GAIN = 1.02  # for which more streams are taken. They cost a few instructions.
_MATRICES, _COLUMNS, _PANEL_ROWS = 8, 2048, 16


class BandwidthProbe:
    """Memory that is only there to be read. Each NUMA node has its own."""

    def __init__(self, cpu: native.Cpu) -> None:
        share_threads_with_torch(cpu)
        nodes = _node_cpus(cpu)
        size = min(_PROBE_BYTES, machine.available_memory() // (2 * len(nodes)))
        self._parts = [(local, np.frombuffer(memoryview(_matrices(local, size)), np.uint8)) for local in nodes]

    @classmethod
    def if_it_fits(cls, cpu: native.Cpu) -> "BandwidthProbe | None":
        """At its whole size, and with as much memory left. A smaller one might measure the CPU's caches."""
        with suppress(MemoryError):
            return cls(cpu) if machine.available_memory() >= 2 * _PROBE_BYTES * len(_node_cpus(cpu)) else None
        return None

    def measure(self) -> float:
        """Bytes a second in a plain loop, with the best number of streams."""
        return sum(
            max(memory.nbytes / _seconds(local, streams, local.read_through, memory) for streams in _STREAMS)
            for local, memory in self._parts
        )


def read_bandwidth(cpu: native.Cpu) -> float:
    """Bytes a second on the threads of `cpu`, in the best of a few passes."""
    probe = BandwidthProbe(cpu)
    return max(probe.measure() for _ in range(3))


def tune_streams(cpu: native.Cpu, weight_bytes: int) -> None:
    """Sets `cpu.streams` by timing a product. It takes no more memory than the weights that are about to be loaded."""
    local = _node_cpus(cpu)[0]
    wanted = min(max(_TUNING_BYTES_PER_THREAD * local.threads, _LEAST_TUNED_BYTES), _PROBE_BYTES)
    if (size := min(wanted, weight_bytes, machine.available_memory() // 2)) < _LEAST_TUNED_BYTES:
        return
    with suppress(MemoryError):  # which loading will meet too, and explain
        matrices, token = _matrices(local, size), np.ones((1, _COLUMNS), np.float32)
        indices = cycle(range(_MATRICES))  # so that each has left the caches when its turn comes again
        seconds: dict[int, list[float]] = {streams: [] for streams in _STREAMS}
        deadline = time.perf_counter() + _TUNING_SECONDS
        while not all(map(_has_settled, seconds.values())):
            if time.perf_counter() > deadline:
                return  # other programs are in the way, and a wrong choice would last
            for streams, own in seconds.items():
                insort(own, _seconds(local, streams, local.linear, matrices, next(indices), token))
        best = min(own[0] for own in seconds.values())
        cpu.streams = next(streams for streams, own in seconds.items() if own[0] <= _LEAST_GAIN * best)


def _has_settled(seconds: list[float]) -> bool:
    """Whether the shortest of those sorted times agree. A disturbance only ever adds time."""
    return len(seconds) >= _LEAST_ROUNDS and seconds[2] <= 1.04 * seconds[0]


def _node_cpus(cpu: native.Cpu) -> list[native.Cpu]:
    """The threads of each NUMA node, or all."""
    nodes = [native.Cpu(cpu.isa, node.threads, nodes=[node]) for node in cpu.nodes if node.threads]
    return nodes or [native.Cpu(cpu.isa, cpu.threads)]


def _matrices(cpu: native.Cpu, size: int) -> native.Matrix:
    """About so many bytes of Q4_K, in the same kind of pages as a model's weights."""
    panel_bytes = native.packed_bytes("Q4_K", 1, _PANEL_ROWS, _COLUMNS)
    matrices = native.Matrix("Q4_K", _MATRICES, max(1, size // (_MATRICES * panel_bytes)) * _PANEL_ROWS, _COLUMNS)
    cpu.pack(matrices, 0, 0, np.zeros((_PANEL_ROWS, panel_bytes // _PANEL_ROWS), np.uint8))  # this gets all the pages
    return matrices


def _seconds(cpu: native.Cpu, streams: int, read: Callable[..., object], *arguments: object) -> float:
    cpu.streams = streams
    start = time.perf_counter()
    read(*arguments)
    return time.perf_counter() - start
