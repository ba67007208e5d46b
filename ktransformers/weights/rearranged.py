"""Views that may have to be read as F32, and so keep their parts for operators that can use those as they are."""

from collections.abc import Sequence

import numpy as np

from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.types import F32, Rows
from ktransformers.weights.views import Joined, RowIndex


class Rearranged(LazyTensor):
    """The matrix `cat(parts)[row_order][:, column_order]`. It keeps the parts' one type if only whole blocks move."""

    def __init__(
        self, parts: Sequence[LazyTensor], *, row_order: RowIndex | None = None, column_order: RowIndex | None = None
    ) -> None:
        self._joined = joined = Joined(parts, dim=0)
        self.parts = parts
        self.row_order = np.arange(joined.rows) if row_order is None else row_order
        self.column_order = np.arange(joined.columns) if column_order is None else column_order
        width = joined.type.block_columns
        self._blocks = self.column_order[::width] // width
        moves_blocks = np.array_equal(self.column_order, (self._blocks[:, None] * width + np.arange(width)).ravel())
        super().__init__(joined.name, joined.type if moves_blocks else F32, joined.shape)

    def read(self, start: int, stop: int) -> Rows:
        order = self.row_order[start:stop]
        runs = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
        rows = np.concatenate([self._joined.read(int(run[0]), int(run[-1]) + 1) for run in runs])
        if self.type != self._joined.type:
            return self.type.encode(self._joined.type.decode(rows)[:, self.column_order])
        return rows.reshape(len(rows), len(self._blocks), -1).take(self._blocks, axis=1).reshape(len(rows), -1)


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
