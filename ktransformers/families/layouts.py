"""Small steps that undo what GGUF converters do to tensors."""

from collections.abc import Callable

import numpy as np
import torch

from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.types import F32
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
