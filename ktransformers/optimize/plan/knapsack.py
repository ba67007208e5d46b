"""Shares one GPU's spare bytes among its layers' experts, so that a decode step takes the least time."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ktransformers.optimize.plan.step_time import Floats


class LayerCosts(NamedTuple):
    seconds: Floats  # with 0, 1, ... and all of its experts on the GPU
    expert_bytes: int  # of one, on the GPU
    ram_bytes: int  # that it gives back once all are there


def choose_counts(layers: Sequence[LayerCosts], room: int, ram_shortage: int = 0) -> list[int]:
    """How many experts of each layer go to the GPU. Whole layers go first, until `ram_shortage` is given back.

    This is the greedy solution of a multiple-choice knapsack: it keeps making the move that saves most time for each
    byte. A move may be of many experts, since a layer's last expert also saves its hand-off. The result is the best
    for the bytes that it has used when the first move does not fit, and smaller moves then fill the rest.
    """
    counts = [0] * len(layers)
    for index, layer in sorted(enumerate(layers), key=lambda pair: -_savings(pair[1], 0)[-1]):
        count = len(layer.seconds) - 1
        if ram_shortage > 0 and (size := count * layer.expert_bytes) <= room:
            counts[index], room, ram_shortage = count, room - size, ram_shortage - layer.ram_bytes

    moves: list[tuple[float, int, int, int]] = []  # each layer's best. Among equals, the emptiest layer's is first.

    def offer_move(index: int) -> None:
        savings = _savings(layers[index], counts[index])[: room // layers[index].expert_bytes]
        if savings.max(initial=0) > 0:
            heapq.heappush(moves, (-float(savings.max()), counts[index], index, 1 + int(savings.argmax())))

    for index in range(len(layers)):
        offer_move(index)
    while moves:
        *_, index, added = heapq.heappop(moves)
        if (size := added * layers[index].expert_bytes) <= room:
            counts[index], room = counts[index] + added, room - size
        offer_move(index)
    return counts


def _savings(layer: LayerCosts, count: int) -> NDArray[np.float32]:
    """Seconds a byte, of adding 1, 2, ... experts to `count`. In fp32, so that rounding errors break no ties."""
    saved = layer.seconds[count] - layer.seconds[count + 1 :]
    return (saved / (layer.expert_bytes * np.arange(1, len(saved) + 1))).astype(np.float32)
