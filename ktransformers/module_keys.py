"""Layer numbers in module keys, and sets of them written as "0-29,40"."""

import re
import reprlib
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from ktransformers.errors import KTransformersError

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:([-\u2013])\s*(\d{1,9})?\s*)?")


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


@dataclass(frozen=True)
class LayerSet:
    ranges: tuple[range, ...]

    def __contains__(self, layer: int | None) -> bool:
        return layer is not None and any(layer in span for span in self.ranges)

    @classmethod
    def parse(cls, value: object) -> "LayerSet":
        """Takes 3, "0-29", "30-", "0-3,7" or a list of such. Both ends of a range belong to it."""
        problem = KTransformersError(
            f'{reprlib.repr(value)} is not a set of layers, such as 3, "0-29", "30-" or "0-3,7".'
        )
        items = value if isinstance(value, list) else [value]
        if not items or not all(isinstance(item, int | str) for item in items):
            raise problem
        ranges = []
        for text in ",".join(map(str, items)).split(","):
            if (parts := _RANGE.fullmatch(text)) is None:
                raise problem
            first, dash, last = parts.groups()
            ranges.append(range(int(first), sys.maxsize if dash and not last else int(last or first) + 1))
        if not all(ranges):
            raise problem
        return cls(tuple(ranges))
