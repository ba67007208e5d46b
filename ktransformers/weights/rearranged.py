"""Views that move columns, or that mix the rows of several tensors."""

from collections.abc import Sequence

import numpy as np

from ktransformers.weights.tensor import ColumnOrder, LazyTensor
from ktransformers.weights.types import F32, Rows
from ktransformers.weights.views import Joined, RowIndex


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
        return rows.reshape(len(rows), len(self._blocks), -1).take(self._blocks, axis=1).reshape(rows.shape)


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
        halves = [
            part.read(first, last) if part.type == self.type else self.type.encode(part.decode(first, last))
            for part in self.parts
        ]
        return np.stack(halves, axis=1).reshape(2 * (last - first), -1)[start - 2 * first : stop - 2 * first]
