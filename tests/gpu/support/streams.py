"""The order in which a simulated GPU does its work, chosen so that a missing dependency shows.

The default stream runs each step at once, and the others as late as they may. While the default stream lags, the others
run as early as they may. A graph's replays alternate between those two orders. Overwriting, from another stream, what
the default stream may still use raises.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

import torch

STEP_SECONDS = 5e-6  # on the simulated clock


def span_of(tensor):
    """The addresses from its first element to the end of its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous() or not tensor.numel():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def spoil(tensor):
    """All bits set: NaN in every floating type. Integers are far out of range."""
    tensor.untyped_storage().fill_(0xFF if tensor.is_floating_point() else 1 if tensor.dtype == torch.bool else 0x5B)
    return tensor


@dataclass(frozen=True)
class Node:
    kind: str  # "triton", "torch", "copy" or "driver"
    name: str
    run: Callable[[], object]


class Queue:
    """One stream's steps. A `Counter` of queues stands for a point in time: so many steps of each are done."""

    def __init__(self):
        self.pending = deque()  # (the point that a step waits for, the step)
        self.after = Counter()  # what the next step waits for, on other queues
        self.length = 0  # of all that was ever enqueued
        self.seconds = 0.0  # when the last step ends, on the simulated clock

    @property
    def done(self):
        return self.length - len(self.pending)

    @property
    def end(self):
        return self.after | Counter({self: self.length})

    @property
    def is_ready(self):
        return bool(self.pending) and all(queue.done >= count for queue, count in self.pending[0][0].items())

    def append(self, step):
        self.pending.append((self.after, step))
        self.length += 1

    def wait_for(self, point):
        self.after = self.after | point  # a new one, since pending steps hold the old


def steps_to(point, early=()):
    """Takes the steps that lead to that point off their queues, and before each those of `early` that are ready."""
    for queue, count in point.items():
        while queue.done < count:
            if ready := next((other for other in early if other.is_ready), queue.is_ready and queue):
                yield ready.pending.popleft()[1]
            else:
                yield from steps_to(queue.pending[0][0], early)


class Capture:
    """The nodes of one graph, on a queue for each stream that takes part."""

    def __init__(self, origin, pool, thread):
        self.origin, self.pool, self.thread = origin, pool, thread
        self.queues = {origin: Queue()}
        self.nodes = []
        self.tensors = []  # in RAM, that the nodes use
        self.blocks = set()  # that they use besides
        self.is_invalidated = False

    @property
    def is_joined(self):
        end = self.queues[self.origin].end
        return all(end[queue] == queue.length for queue in self.queues.values())

    def orders(self):
        """With the branches as late as they may be, and as early."""
        queues = list(self.queues.values())
        contents, last = [queue.pending.copy() for queue in queues], Counter({queues[0]: queues[0].length})
        orders = []
        for early in ((), queues[1:]):
            for queue, pending in zip(queues, contents, strict=True):
                queue.pending = pending.copy()
            orders.append([*steps_to(last, early), *steps_to(queues[0].end)])
        return orders
