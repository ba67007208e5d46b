"""Where modules live when no rule says: on the default device, or with their layer on one of several GPUs."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch

from ktransformers.optimize.layers import layer_index


@dataclass(frozen=True)
class Homes:
    default: torch.device
    starts: Mapping[int, torch.device] = field(default_factory=dict)  # each holds from that layer on

    def of(self, key: str) -> torch.device:
        if (layer := layer_index(key)) is None:
            return self.default
        start = max((start for start in self.starts if start <= layer), default=None)
        return self.default if start is None else self.starts[start]


def split_layers(layer_bytes: Sequence[int], room: Mapping[torch.device, int]) -> Homes:
    """Gives each GPU a run of layers in proportion to its room. One with none gets none."""
    first = next(iter(room))
    gpus = [gpu for gpu in room if room[gpu] > 0]
    if not gpus or not any(layer_bytes):
        return Homes(first)
    scale = sum(layer_bytes) / sum(room[gpu] for gpu in gpus)
    ends = list(accumulate(room[gpu] * scale for gpu in gpus))
    middles = (end - size / 2 for end, size in zip(accumulate(layer_bytes), layer_bytes, strict=True))
    return Homes(first, {layer: gpus[bisect_right(ends[:-1], middle)] for layer, middle in enumerate(middles)})
