"""Lazy views that undo what GGUF converters do to tensors."""

from collections.abc import Callable

import numpy as np
import torch

from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.types import F32, Rows
from ktransformers.weights.views import RowIndex


def mapped(
    tensor: LazyTensor, function: Callable[[torch.Tensor], torch.Tensor], shape: tuple[int, ...] | None = None
) -> LazyTensor:
    """For small tensors: it is computed whole, in fp32."""
    return views.Computed(tensor.name, F32, shape or tensor.shape, lambda: function(tensor.to_torch(torch.float32)))


def take_rows(tensor: LazyTensor, order: RowIndex) -> LazyTensor:
    """`tensor[order]`, of a matrix or a vector."""
    shape = (len(order), *tensor.shape[1:])
    if len(shape) == 1:
        return mapped(tensor, lambda values: values[order], shape)
    return views.Selected(tensor, shape, order.take)


def swapped_axes(*shape: int) -> RowIndex:
    """The order that swaps the two middle axes of rows that form an array of `shape`, which has four."""
    return np.arange(np.prod(shape)).reshape(shape).swapaxes(1, 2).ravel()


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


class TakenColumns(LazyTensor):
    """`source[:, order]`. It stays quantized if only whole blocks move, and otherwise becomes F32."""

    def __init__(self, source: LazyTensor, order: RowIndex) -> None:
        width = source.type.block_columns
        self._blocks = order[::width] // width
        moves_blocks = np.array_equal(order, (self._blocks[:, None] * width + np.arange(width)).ravel())
        super().__init__(source.name, source.type if moves_blocks else F32, source.shape)
        self.source = source
        self.order = order

    def read(self, start: int, stop: int) -> Rows:
        if self.type != self.source.type:
            return self.type.encode(self.source.decode(start, stop)[:, self.order])
        blocks = self.source.read(start, stop).reshape(stop - start, len(self._blocks), -1)
        return blocks.take(self._blocks, axis=1).reshape(stop - start, -1)
