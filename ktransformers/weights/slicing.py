"""How a layer's experts are divided among NUMA nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from ktransformers.kernels.cpu import native
from ktransformers.weights.packed import TILE_COLUMNS, Homes, PackedMatrix
from ktransformers.weights.tensor import LazyTensor

_IMBALANCE = 1 / 16  # of an even share. So much is accepted to save a narrow slice.


@dataclass(frozen=True)
class Slicing:
    bounds: Sequence[int]  # of the slices, in the intermediate dimension
    homes: Homes  # for each slice: node i holds its experts from homes[i] to homes[i + 1]

    def share(self, node: int) -> float:
        """Of the layer's weights."""
        slices = zip(pairwise(self.bounds), self.homes, strict=True)
        held = sum((stop - start) * (homes[node + 1] - homes[node]) for (start, stop), homes in slices)
        return held / (self.bounds[-1] * self.homes[0][-1])


def slice_experts(down: LazyTensor, nodes: Sequence[native.Node]) -> Slicing:
    """In proportion to the nodes' cores.

    The intermediate dimension can be cut only between the tiles of `down`, and may have as few as two or three. So
    the tiles are lined up, the first of every expert before the second of any, and each node takes a run of that line.
    A run that ends within a tile makes that tile a slice, whose experts lie on two nodes or more.
    """
    if not nodes:
        return Slicing([0, down.columns], [()])
    count, width = down.shape[0], TILE_COLUMNS[down.type.name]
    tiles, cores = -(-down.columns // width), [0, *accumulate(node.cores for node in nodes)]

    def cut_near(tile: float) -> int:
        is_near_an_edge = abs(tile - round(tile)) <= _IMBALANCE * tiles / len(nodes)
        return round(tile) * count if is_near_an_edge else round(tile * count)

    cuts = [cut_near(tiles * before / cores[-1]) for before in cores]
    edges = sorted({edge for cut in cuts for edge in (cut // count, -(-cut // count))})
    homes = [[min(max(cut - edge * count, 0), count) for cut in cuts] for edge in edges[:-1]]
    return Slicing([min(edge * width, down.columns) for edge in edges], homes)


class SlicedMatrix:
    """One projection of a layer's experts, for a GPU to put together again."""

    def __init__(self, parts: Sequence[PackedMatrix], by_columns: bool) -> None:
        first = parts[0]
        self.parts, self.type, self.orders = parts, first.type, first.orders
        self.rows = first.rows if by_columns else sum(part.rows for part in parts)
        self.columns = sum(part.columns for part in parts) if by_columns else first.columns
        self._bands = -(-self.rows // 16) if by_columns else 1

    def bytes(self) -> list[torch.Tensor]:
        """Each part's, as [experts, bands, bytes]. Joined along the last dimension, they are the whole matrices'."""
        return [part.bytes().view(part.count, self._bands, -1) for part in self.parts]
