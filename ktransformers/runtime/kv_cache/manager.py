"""The cache of a batch whose sequences come and go. Its owner decides which pages each one has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ktransformers.kernels.gpu.attention import BLOCK_SIZE
from ktransformers.runtime.kv_cache.adapter import RowLayout, aligned_zeros


@dataclass(frozen=True)
class Feed:
    """One sequence's part in a ragged batch."""

    tokens: Sequence[int]
    cached: int
    pages: list[int]  # for the native layers; a page has the same number in all of them
    cache: Any  # a stock one, for the other layers


class Pages(Protocol):
    """Of all the native layers on one device."""

    def copy(self, source: int, target: int) -> None: ...


class CpuPages:
    """The system gives a page its memory when it is first written."""

    def __init__(self, layouts: Mapping[int, RowLayout], count: int) -> None:
        self.layers = {
            index: aligned_zeros((count, layout.heads, BLOCK_SIZE, layout.width), layout.dtype)
            for index, layout in layouts.items()
        }

    def copy(self, source: int, target: int) -> None:
        for pages in self.layers.values():
            pages[target] = pages[source]
