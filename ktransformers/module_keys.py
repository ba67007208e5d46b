"""Layer numbers in module keys, and how a set of them is written: "0-29,40"."""

import re
from collections.abc import Iterable
from itertools import groupby

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def layer_index(key: str) -> int | None:
    """The first number in the key: 3 in `model.layers.3.mlp`."""
    number = _NUMBER.search(key)
    return int(number[0]) if number else None


def with_layers(key: str, layers: str) -> str:
    return _NUMBER.sub(layers, key, count=1)


def fold(layers: Iterable[int]) -> str:
    """[0, 1, 2, 5] as "0-2,5"."""
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(sorted(layers)), lambda p: p[1] - p[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
