"""The order in which a simulated GPU does its work.

The main stream runs each step at once. The side stream runs its steps as late as it may, so that a missing wait for
it gives a wrong answer. The opposite mistake, overwriting from the side what the main stream may still use, raises.
"""

import threading
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch


def span_of(tensor):
    """The addresses from its first element to the end of its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous() or not tensor.numel():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def run_steps(steps):
    with torch.inference_mode():  # which may write to any tensor
        for step in steps:
            step()


class Stream:
    def __init__(self, is_late):
        self.is_late = is_late
        self.pending = deque()
        self.length = 0  # of all that was ever enqueued

    def enqueue(self, step):
        self.length += 1
        if self.is_late:
            self.pending.append(step)
        else:
            step()

    def run_to(self, position):
        count = position - (self.length - len(self.pending))
        run_steps(self.pending.popleft() for _ in range(count))

    def drain(self):
        self.run_to(self.length)


@dataclass
class Mark:
    stream: Stream
    position: int

    def reach(self):
        self.stream.run_to(self.position)


class Streams:
    """One GPU's."""

    forbids_syncs = False

    class _Choice(threading.local):
        stream = None
        graph = None

    def __init__(self):
        self.main, self.side = Stream(is_late=False), Stream(is_late=True)
        self._choice = self._Choice()
        self._uses = WeakKeyDictionary()  # storage -> span -> the main stream's position after its last use
        self._known_done = 0  # the position of the main stream that the side stream is sure to come after

    @property
    def current(self):
        return self._choice.stream or self.main

    @property
    def is_capturing(self):
        return self._choice.graph is not None

    @property
    def runs_at_once(self):
        return not (self.is_capturing or self.current.is_late)

    def enqueue(self, step, used=(), written=()):
        if self.is_capturing:
            return self._choice.graph.append(step)
        if self.current is self.side:
            self._check_overwriting(written)
        else:
            for tensor in used:
                self._uses.setdefault(tensor.untyped_storage(), {})[span_of(tensor)] = self.main.length + 1
        return self.current.enqueue(step)

    def mark(self):
        return Mark(self.current, self.current.length)

    def wait_for(self, mark):
        if mark.stream is self.current or self.is_capturing:
            return
        if mark.stream is self.main:
            self._known_done = max(self._known_done, mark.position)
        self.current.enqueue(mark.reach)

    def sync_host(self, cause):
        """The host waits for the current stream."""
        if self.is_capturing:
            raise RuntimeError(f"{cause} synchronizes with the host, which is not permitted during a capture")
        if Streams.forbids_syncs:
            raise RuntimeError(f"{cause} is a synchronizing operation")
        self.current.drain()
        if self.current is self.main:
            self._known_done = self.main.length

    @contextmanager
    def using(self, stream):
        outer, self._choice.stream = self._choice.stream, stream
        try:
            yield
        finally:
            self._choice.stream = outer

    @contextmanager
    def capturing(self):
        assert not self.is_capturing, "captures cannot be nested"
        self._choice.graph = []
        try:
            yield self._choice.graph
        finally:
            self._choice.graph = None

    def _check_overwriting(self, tensors):
        for tensor in tensors:
            start, end = span_of(tensor)
            for (other_start, other_end), position in self._uses.get(tensor.untyped_storage(), {}).items():
                if position > self._known_done and start < other_end and other_start < end:
                    raise RuntimeError("the side stream overwrites memory without waiting for the main stream's use")
