"""Weights in the kernels' layout, the one copy that stays in memory, and their slices for NUMA nodes."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from ktransformers import machine
from ktransformers.errors import KTransformersError
from ktransformers.kernels.cpu import as_array, native, needs_gradient
from ktransformers.kernels.gpu.slices import Slices
from ktransformers.weights.tensor import ColumnOrder, LazyTensor, row_chunks
from ktransformers.weights.types import WeightType

Progress = Callable[[int], None]  # called with each number of weights that has been loaded
NodeBounds = Sequence[Sequence[int]]  # of each of several matrices, as PackedMatrix takes them

TILE_COLUMNS = native.tile_columns()  # for each type that has a kernel

_TRANSPOSED_KERNEL_TOKENS = 8  # that kernel decodes the weights again for every eight tokens
_IMBALANCE = 1 / 16  # of a node's even part of the experts. So much is accepted to avoid a narrow slice.


@dataclass(eq=False)
class PackedMatrix:
    """`count` matrices of [rows, columns]: one for a linear layer, one an expert for a MoE projection."""

    cpu: native.Cpu
    type: WeightType
    count: int
    rows: int
    columns: int
    orders: ColumnOrder | None = None
    # NUMA node i holds the matrices from [i] to [i + 1]. By default, a share of them, or of a single one's rows.
    node_bounds: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.is_reordered = self.orders is not None
        self.native = native.Matrix(self.type.name, self.count, self.rows, self.columns, self.orders, self.node_bounds)

    def linear(self, x: torch.Tensor, index: int = 0) -> torch.Tensor:
        """x @ matrix.T in the kernel."""
        if needs_gradient(x):
            return self.linear_in_torch(x, index)
        return torch.from_numpy(self.cpu.linear(self.native, index, as_array(x)))

    def linear_each(self, x: torch.Tensor) -> torch.Tensor:
        """x[i] @ matrix[i].T, from [count, tokens, columns] to [count, tokens, rows]."""
        if needs_gradient(x):
            return self.linear_each_in_torch(x)
        return torch.from_numpy(self.cpu.linear_each(self.native, as_array(x)))

    def transposed_linear_each(self, x: torch.Tensor) -> torch.Tensor:
        """x[i] @ matrix[i] in fp32, from [count, tokens, rows] to [count, tokens, columns]."""
        if needs_gradient(x) or x.shape[1] > _TRANSPOSED_KERNEL_TOKENS:
            return torch.stack([part.float() @ self.dequantize(index=index) for index, part in enumerate(x)])
        return torch.from_numpy(self.cpu.linear_each(self.native, as_array(x), transposed=True))

    def linear_in_torch(self, x: torch.Tensor, index: int = 0) -> torch.Tensor:
        """The reference: fp32 throughout, dequantizing a few megabytes at a time."""
        weights = (self.dequantize(torch.arange(*chunk), index) for chunk in row_chunks(self.rows, self.columns))
        return torch.cat([torch.nn.functional.linear(x.float(), rows) for rows in weights], dim=-1)

    def linear_each_in_torch(self, x: torch.Tensor) -> torch.Tensor:
        return torch.stack([self.linear_in_torch(part, index) for index, part in enumerate(x)])

    def dequantize(self, rows: torch.Tensor | None = None, index: int = 0) -> torch.Tensor:
        """The given rows, or all, as fp32 [*rows.shape, columns]."""
        rows = torch.arange(self.rows) if rows is None else rows
        return torch.from_numpy(self.cpu.dequantize(self.native, index, as_array(rows, torch.int64)))

    def bytes(self) -> torch.Tensor:
        """[count, the bytes of one], for copying to a GPU. It keeps the memory alive, and must not be written to."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that torch has no read-only tensors
            return torch.frombuffer(memoryview(self.native), dtype=torch.uint8).view(self.count, -1)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedMatrix":
        return self  # never changed after loading

    def __reduce__(self) -> Any:
        raise KTransformersError("an optimized model cannot be pickled. Load it from its weight files instead.")


class ShuffledMatrix:
    """`cat(parts)[order]`, for parts that differ in type. It serves a linear layer as one PackedMatrix would."""

    def __init__(self, parts: Sequence[PackedMatrix], order: torch.Tensor) -> None:
        self.parts = parts
        self.order = order
        self.type = parts[0].type
        self.rows = len(order)
        self.columns = parts[0].columns

    def linear(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([part.linear(x) for part in self.parts], dim=-1).index_select(-1, self.order)

    def linear_in_torch(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([part.linear_in_torch(x) for part in self.parts], dim=-1).index_select(-1, self.order)

    def dequantize(self, rows: torch.Tensor | None = None) -> torch.Tensor:
        return torch.cat([part.dequantize() for part in self.parts])[self.order if rows is None else self.order[rows]]


def packed_bytes(tensor: LazyTensor) -> int:
    return native.packed_bytes(tensor.type.name, *_dimensions(tensor))


def column_orders(tensor: LazyTensor) -> ColumnOrder | None:
    """[count, columns], or None if every matrix has its columns in their own order."""
    count, rows, columns = _dimensions(tensor)
    orders = [tensor.column_order(index * rows) for index in range(count)] if tensor.is_reordered else []
    if all(order is None for order in orders):
        return None
    return np.stack([np.arange(columns, dtype=np.int32) if order is None else order for order in orders])


def pack_by_rows(
    cpu: native.Cpu, tensor: LazyTensor, bounds: Sequence[int], progress: Progress, node_bounds: NodeBounds = ((),)
) -> list[PackedMatrix]:
    """One PackedMatrix for each range of rows between `bounds`."""
    count, rows, columns = _dimensions(tensor)
    orders = column_orders(tensor)
    matrices = [
        PackedMatrix(cpu, tensor.type, count, stop - start, columns, orders, on_nodes)
        for (start, stop), on_nodes in zip(pairwise(bounds), node_bounds, strict=True)
    ]
    for index in range(count):
        for matrix, bound in zip(matrices, bounds, strict=False):
            first = index * rows + bound
            for start, stop in row_chunks(matrix.rows, columns):
                cpu.pack(matrix.native, index, start, tensor.read(first + start, first + stop))
                progress((stop - start) * columns)
    _gather(cpu, matrices, packed_bytes(tensor))
    return matrices


def pack_by_columns(
    cpu: native.Cpu, tensor: LazyTensor, bounds: Sequence[int], progress: Progress, node_bounds: NodeBounds = ((),)
) -> list[PackedMatrix]:
    """One PackedMatrix for each range of columns between `bounds`, which lie on block boundaries.

    Columns stay as they are read: the caller is responsible for their order.
    """
    count, rows, columns = _dimensions(tensor)
    matrices = [
        PackedMatrix(cpu, tensor.type, count, rows, stop - start, node_bounds=on_nodes)
        for (start, stop), on_nodes in zip(pairwise(bounds), node_bounds, strict=True)
    ]
    for index in range(count):
        for start, stop in row_chunks(rows, columns):
            stored = tensor.read(index * rows + start, index * rows + stop)
            for matrix, (left, right) in zip(matrices, pairwise(bounds), strict=True):
                cpu.pack(matrix.native, index, start, tensor.type.cut(stored, left, right))
            progress((stop - start) * columns)
    _gather(cpu, matrices, packed_bytes(tensor))
    return matrices


def _gather(cpu: native.Cpu, matrices: Sequence[PackedMatrix], size: int) -> None:
    """Reading the weights fills a node with cached files, and Linux then takes pages from others rather than evict."""
    for index, node in enumerate(cpu.nodes):
        if (machine.available_on_node(node.id) or 0) > size:  # or moving would push other weights out to swap
            for matrix in matrices:
                cpu.gather(matrix.native, index)


def _dimensions(tensor: LazyTensor) -> tuple[int, int, int]:
    count, rows, columns = (1, *tensor.shape)[-3:]
    return count, rows, columns


@dataclass(frozen=True)
class Slicing:
    bounds: Sequence[int]  # of the slices, in the intermediate dimension
    node_bounds: NodeBounds  # for each slice: node i holds its experts from node_bounds[i] to node_bounds[i + 1]

    def fraction(self, node: int) -> float:
        """The part of the layer's weights that the node holds."""
        slices = zip(pairwise(self.bounds), self.node_bounds, strict=True)
        held = sum((stop - start) * (experts[node + 1] - experts[node]) for (start, stop), experts in slices)
        return held / (self.bounds[-1] * self.node_bounds[0][-1])


def slice_experts(down: LazyTensor, nodes: Sequence[native.Node]) -> Slicing:
    """Divides a layer's experts among NUMA nodes, in proportion to their cores.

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
    node_bounds = [[min(max(cut - edge * count, 0), count) for cut in cuts] for edge in edges[:-1]]
    return Slicing([min(edge * width, down.columns) for edge in edges], node_bounds)


class SlicedMatrix:
    """One projection of a layer's experts, as its slices. A GPU puts them together again."""

    def __init__(self, parts: Sequence[PackedMatrix], by_columns: bool) -> None:
        first = parts[0]
        self.parts, self.type, self.orders = parts, first.type, first.orders
        self.rows = first.rows if by_columns else sum(part.rows for part in parts)
        self.columns = sum(part.columns for part in parts) if by_columns else first.columns
        self._bands = -(-self.rows // 16) if by_columns else 1
        self._header_bytes = 16 * first.type.header_bytes if by_columns else 0

    def bytes(self) -> Slices:
        return Slices([part.bytes().view(part.count, self._bands, -1) for part in self.parts], self._header_bytes)
