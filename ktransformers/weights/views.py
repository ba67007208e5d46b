"""Lazy rearrangements of tensors. Whatever only moves whole rows keeps quantized weights as they are."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from ktransformers.errors import KTransformersError
from ktransformers.kernels.cpu import as_array, native
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.types import F32, Rows, WeightType

RowIndex = NDArray[np.int64]


class Selected(LazyTensor):
    """Row i is the source's row `source_rows(i)`."""

    def __init__(self, source: LazyTensor, shape: tuple[int, ...], source_rows: Callable[[RowIndex], RowIndex]) -> None:
        super().__init__(source.name, source.type, shape)
        self.source = source
        self.source_rows = source_rows

    def read(self, start: int, stop: int) -> Rows:
        rows = self.source_rows(np.arange(start, stop))
        first = int(rows.min())
        return self.source.read(first, int(rows.max()) + 1)[rows - first]


class Joined(LazyTensor):
    """The parts concatenated along `dim`, which is not the last. Parts of different types are read as F32."""

    def __init__(self, parts: Sequence[LazyTensor], dim: int) -> None:
        first = parts[0]
        _check_alike(parts, lambda shape: shape[:dim] + shape[dim + 1 :])
        shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
        super().__init__(first.name, first.type if len({part.type for part in parts}) == 1 else F32, shape)
        self.parts = parts
        self.dim = dim
        # The rows cycle through the parts, with a run from each.
        repeats = max(1, int(np.prod(shape[:dim])))
        self._run_starts = [0, *accumulate(part.rows // repeats for part in parts)]

    def read(self, start: int, stop: int) -> Rows:
        pieces = []
        while start < stop:
            cycle, place = divmod(start, self._run_starts[-1])
            index = int(np.searchsorted(self._run_starts, place, side="right")) - 1
            part, (run_start, run_stop) = self.parts[index], self._run_starts[index : index + 2]
            first = cycle * (run_stop - run_start) + place - run_start
            count = min(stop - start, run_stop - place)
            rows = part.read(first, first + count)
            pieces.append(rows if part.type == self.type else self.type.encode(part.type.decode(rows)))
            start += count
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class Reshaped(LazyTensor):
    """The same rows under other leading dimensions."""

    def __init__(self, source: LazyTensor, shape: tuple[int, ...]) -> None:
        super().__init__(source.name, source.type, shape)
        self.source = source

    def read(self, start: int, stop: int) -> Rows:
        return self.source.read(start, stop)


class Transposed(LazyTensor):
    """The last two dimensions swapped. That cuts across blocks, so quantized weights become F32."""

    def __init__(self, source: LazyTensor) -> None:
        *leading, rows, columns = source.shape
        super().__init__(source.name, source.type if source.type.dtype else F32, (*leading, columns, rows))
        self.source = source

    def read(self, start: int, stop: int) -> Rows:
        height, width = self.shape[-2:]
        first, last = start // height, (stop - 1) // height
        matrices = self.source.decode(first * width, (last + 1) * width).view(-1, width, height)
        return self.type.encode(matrices.mT.flatten(0, 1)[start - first * height : stop - first * height])


class Computed(LazyTensor):
    """Any other function of tensors. It is computed whole, and kept until its last row is read."""

    def __init__(
        self, name: str, kind: WeightType, shape: tuple[int, ...], compute: Callable[[], torch.Tensor]
    ) -> None:
        super().__init__(name, kind, shape)
        self._compute = compute
        self._values: torch.Tensor | None = None

    def read(self, start: int, stop: int) -> Rows:
        values = self._compute().reshape(self.rows, self.columns) if self._values is None else self._values
        self._values = values if stop < self.rows else None
        return self.type.encode(values[start:stop])


class Quantized(LazyTensor):
    """Float weights, rounded to a block type as they are read."""

    def __init__(self, source: LazyTensor, kind: WeightType, cpu: native.Cpu) -> None:
        super().__init__(source.name, kind, source.shape)
        self.source = source
        self._cpu = cpu

    @property
    def stored_type(self) -> WeightType:
        return self.source.type

    def read(self, start: int, stop: int) -> Rows:
        return self._cpu.quantize(self.type.name, as_array(self.source.decode(start, stop)))


def stack(parts: Sequence[LazyTensor]) -> LazyTensor:
    _check_alike(parts, lambda shape: shape)
    return Joined([Reshaped(part, (1, *part.shape)) for part in parts], dim=0)


def transpose(tensor: LazyTensor) -> LazyTensor:
    return tensor.source if isinstance(tensor, Transposed) else Transposed(tensor)


def split_in_two(tensor: LazyTensor, *, interleaved: bool) -> tuple[LazyTensor, LazyTensor]:
    """[count, 2 * rows, columns] as two [count, rows, columns]: each matrix's halves, or its even and odd rows."""
    count, rows, columns = tensor.shape[0], tensor.shape[1] // 2, tensor.shape[2]
    shape = (count, rows, columns)
    if interleaved:
        return Selected(tensor, shape, lambda row: 2 * row), Selected(tensor, shape, lambda row: 2 * row + 1)
    if isinstance(tensor, Joined) and [part.shape for part in tensor.parts] == [shape, shape]:
        return tensor.parts[0], tensor.parts[1]  # each in its own type
    return (
        Selected(tensor, shape, lambda row: row + row // rows * rows),
        Selected(tensor, shape, lambda row: row + row // rows * rows + rows),
    )


def _check_alike(parts: Sequence[LazyTensor], aspect: Callable[[tuple[int, ...]], object]) -> None:
    first = parts[0]
    for part in parts:
        if len(part.shape) != len(first.shape) or aspect(part.shape) != aspect(first.shape):
            raise KTransformersError(
                f"{part.name} has the shape {list(part.shape)}, which does not go with {first.name}'s "
                f"{list(first.shape)}."
            )
