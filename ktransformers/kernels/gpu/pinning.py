"""Pins RAM under a quota. WSL2 allows a process 0.5 to 1 GB in all, whichever GPUs and models it is for."""

import math
import mmap
from collections.abc import Callable, Sequence

import torch

from ktransformers.errors import KTransformersError
from ktransformers.kernels.gpu.device import Gpu

# Part of the quota must stay free: steps stage their block tables in pinned RAM, as do FlashInfer and `Tensor.item`.
_LEAST_SPARE, _MOST_SPARE = 1 << 20, 1 << 27


class PinError(KTransformersError):
    """The driver refuses to pin memory that cannot be done without."""


def mapped_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """In pages of its own, to be pinned. torch's pinned memory is rounded up to a power of two, and never given back.

    On WSL2 a GPU sees such pages at another address, which Triton's launcher and CUDA's copies look up.
    """
    return torch.frombuffer(mmap.mmap(-1, math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def pin_all(memory: Sequence[tuple[Gpu, torch.Tensor]], progress: Callable[[int], None] = lambda size: None) -> bool:
    """Pins all the tensors or none. They must leave as much of the quota as they take, or else `_MOST_SPARE`."""
    size = sum(tensor.nbytes for _, tensor in memory)
    spare = memory[0][0], mapped_zeros((min(max(size, _LEAST_SPARE), _MOST_SPARE),), torch.uint8)
    to_unpin = []
    try:
        for gpu, tensor in (*memory, spare):
            if not gpu.pin(tensor):
                return False
            to_unpin.append((gpu, tensor))
            progress(tensor.nbytes)
        to_unpin = [spare]
        return True
    finally:
        for gpu, tensor in to_unpin:
            gpu.unpin(tensor)
