"""Lazy views of tensors. Whatever only moves whole rows keeps quantized weights as they are."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from ktransformers.errors import KTransformersError
from ktransformers.kernels.cpu import as_array, native
from ktransformers.weights.tensor import ColumnOrder, LazyTensor
from ktransformers.weights.types import F32, INTEGERS, GroupType, Rows, WeightType, group_type, pack_nibbles

RowIndex = NDArray[np.int64]


class Selected(LazyTensor):
    """Row i is the source's row `source_rows(i)`."""

    def __init__(self, source: LazyTensor, shape: tuple[int, ...], source_rows: Callable[[RowIndex], RowIndex]) -> None:
        super().__init__(source.name, source.type, shape)
        self.source = source
        self.source_rows = source_rows
        self.is_reordered = source.is_reordered

    def column_order(self, row: int) -> ColumnOrder | None:
        return self.source.column_order(int(self.source_rows(np.array([row]))[0]))

    def read(self, start: int, stop: int) -> Rows:
        rows = self.source_rows(np.arange(start, stop))
        first = int(rows.min())
        return self.source.read(first, int(rows.max()) + 1)[rows - first]


class Joined(LazyTensor):
    """The parts concatenated along `dim`, which is not the last. Parts that one matrix cannot hold are read as F32."""

    def __init__(self, parts: Sequence[LazyTensor], dim: int) -> None:
        first = parts[0]
        _check_alike(parts, lambda shape: shape[:dim] + shape[dim + 1 :])
        shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
        any_reordered = any(part.is_reordered for part in parts)
        is_uniform = len({part.type for part in parts}) == 1 and not (any_reordered and dim == len(shape) - 2)
        super().__init__(first.name, first.type if is_uniform else F32, shape)
        self.is_reordered = any_reordered and is_uniform
        self.parts = parts
        self.dim = dim
        # The rows cycle through the parts, with a run from each.
        repeats = max(1, int(np.prod(shape[:dim])))
        self._run_starts = [0, *accumulate(part.rows // repeats for part in parts)]

    def read(self, start: int, stop: int) -> Rows:
        pieces = []
        while start < stop:
            part, first, left = self._locate(start)
            count = min(stop - start, left)
            pieces.append((part if part.type == self.type else Widened(part)).read(first, first + count))
            start += count
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def column_order(self, row: int) -> ColumnOrder | None:
        part, part_row, _ = self._locate(row)
        return part.column_order(part_row) if self.is_reordered else None

    def _locate(self, row: int) -> tuple[LazyTensor, int, int]:
        """The part that has the row, the row's place there, and the length of the run from it on."""
        cycle, place = divmod(row, self._run_starts[-1])
        index = bisect_right(self._run_starts, place) - 1
        run_start, run_stop = self._run_starts[index : index + 2]
        return self.parts[index], cycle * (run_stop - run_start) + place - run_start, run_stop - place


class Reshaped(LazyTensor):
    """The same rows under other leading dimensions."""

    def __init__(self, source: LazyTensor, shape: tuple[int, ...]) -> None:
        super().__init__(source.name, source.type, shape)
        self.source = source
        self.stored_type = source.stored_type
        self.is_reordered = source.is_reordered

    def read(self, start: int, stop: int) -> Rows:
        return self.source.read(start, stop)

    def column_order(self, row: int) -> ColumnOrder | None:
        return self.source.column_order(row)


class Widened(LazyTensor):
    """The same values as F32."""

    def __init__(self, source: LazyTensor) -> None:
        super().__init__(source.name, F32, source.shape)
        self.source = source
        self.stored_type = source.type

    def read(self, start: int, stop: int) -> Rows:
        return F32.encode(self.source.decode(start, stop))


class Transposed(LazyTensor):
    """The last two dimensions swapped. That cuts across blocks, so quantized weights become F32."""

    def __init__(self, source: LazyTensor) -> None:
        *leading, rows, columns = source.shape
        super().__init__(source.name, source.type if source.type.dtype else F32, (*leading, columns, rows))
        self.source = source
        self._decoded: dict[tuple[int, int], torch.Tensor] = {}  # by their first and last matrix

    def transposed(self) -> LazyTensor:
        return self.source

    def read(self, start: int, stop: int) -> Rows:
        height, width = self.shape[-2:]
        first, last = start // height, (stop - 1) // height
        if (matrices := self._decoded.pop((first, last), None)) is None:
            self._decoded.clear()
            matrices = self.source.decode(first * width, (last + 1) * width).view(-1, width, height)
        if stop % height:  # the next read is likely to need the same matrix
            self._decoded[first, last] = matrices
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
    """Float weights, quantized to a block type as they are read."""

    def __init__(self, source: LazyTensor, kind: WeightType, cpu: native.Cpu) -> None:
        super().__init__(source.name, kind, source.shape)
        self.source = source
        self._cpu = cpu
        self.stored_type = source.type

    def read(self, start: int, stop: int) -> Rows:
        return self._cpu.quantize(self.type.name, as_array(self.source.decode(start, stop)))


class _QuantizedGroups(LazyTensor):
    """To the nearest of 16 even steps that span each group, and include zero."""

    type: GroupType

    def __init__(self, source: LazyTensor, kind: GroupType) -> None:
        super().__init__(source.name, kind, source.shape)
        self.source = source
        self.stored_type = source.stored_type

    def read(self, start: int, stop: int) -> Rows:
        groups = self.source.decode(start, stop).float().unflatten(1, (-1, self.type.block_columns))
        low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
        scales = ((high - low) / 15).clamp(min=torch.finfo(torch.float32).tiny)
        zeros = (-low / scales).round()
        codes = (groups / scales).round_().add_(zeros).clamp_(0, 15).byte().flatten(1).numpy()
        zero_points = zeros[..., 0].byte().numpy()
        return self.type.join(pack_nibbles(codes), scales[..., 0], zero_points, np.arange(scales.shape[1]))


class TakenColumns(LazyTensor):
    """The matrix `source[:, order]`. Whole blocks are moved. If the order cuts them, it becomes the column order."""

    def __init__(self, source: LazyTensor, order: RowIndex) -> None:
        super().__init__(source.name, source.type, source.shape)
        self.source = source
        width = source.type.block_columns
        self._blocks = order[::width] // width
        self._destinations = np.argsort(order).astype(np.int32)
        self.is_reordered = not np.array_equal(order, (self._blocks[:, None] * width + np.arange(width)).ravel())

    def column_order(self, row: int) -> ColumnOrder | None:
        return self._destinations if self.is_reordered else None

    def read(self, start: int, stop: int) -> Rows:
        rows = self.source.read(start, stop)
        if self.is_reordered:
            return rows
        header, blocks = np.hsplit(rows, [self.type.header_bytes])
        taken = blocks.reshape(len(rows), len(self._blocks), -1).take(self._blocks, axis=1).reshape(blocks.shape)
        return np.hstack([header, taken]) if header.size else taken


class Shuffled(LazyTensor):
    """The matrix `cat(parts)[order]`, where rows move in long runs. Parts of different types are read as F32."""

    def __init__(self, parts: Sequence[LazyTensor], order: RowIndex) -> None:
        self._joined = Joined(parts, dim=0)
        super().__init__(self._joined.name, self._joined.type, self._joined.shape)
        self.parts = parts
        self.order = order
        self.mixes_types = len({part.type for part in parts}) > 1

    def read(self, start: int, stop: int) -> Rows:
        rows = self.order[start:stop]
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        return np.concatenate([self._joined.read(int(run[0]), int(run[-1]) + 1) for run in runs])


class Interleaved(LazyTensor):
    """Two [count, rows, columns] as one [count, 2 * rows, columns], a row from each in turn."""

    def __init__(self, even: LazyTensor, odd: LazyTensor) -> None:
        count, rows, columns = even.shape
        super().__init__(even.name, even.type if even.type == odd.type else F32, (count, 2 * rows, columns))
        self.parts = even, odd

    def read(self, start: int, stop: int) -> Rows:
        first, last = start // 2, (stop + 1) // 2
        halves = [(part if part.type == self.type else Widened(part)).read(first, last) for part in self.parts]
        return np.stack(halves, axis=1).reshape(2 * (last - first), -1)[start - 2 * first : stop - 2 * first]


def stack(parts: Sequence[LazyTensor]) -> LazyTensor:
    _check_alike(parts, lambda shape: shape)
    return Joined([Reshaped(part, (1, *part.shape)) for part in parts], dim=0)


def transpose(tensor: LazyTensor) -> LazyTensor:
    return tensor.transposed() or Transposed(tensor)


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


def in_four_bits(tensor: LazyTensor) -> LazyTensor:
    """For a rule that names KLinearMarlin: floats in the largest groups that divide their width."""
    size = next((size for size in (128, 64, 32) if tensor.columns % size == 0), None)
    is_float = tensor.type.is_float and tensor.stored_type.is_float
    return _QuantizedGroups(tensor, group_type(INTEGERS[4], size, torch.float32, True)) if size and is_float else tensor


def _check_alike(parts: Sequence[LazyTensor], aspect: Callable[[tuple[int, ...]], object]) -> None:
    first = parts[0]
    for part in parts:
        if len(part.shape) != len(first.shape) or aspect(part.shape) != aspect(first.shape):
            raise KTransformersError(
                f"{part.name} has the shape {list(part.shape)}, which does not go with {first.name}'s "
                f"{list(first.shape)}."
            )
