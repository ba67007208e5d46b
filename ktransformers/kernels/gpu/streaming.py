"""Brings experts from RAM to a GPU, the next piece while the last is in use."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch

from ktransformers.kernels.gpu.device import Gpu


class Streamer:
    @torch.inference_mode(False)  # the buffers are written to in any mode
    def __init__(self, gpu: Gpu, buffer_bytes: int) -> None:
        self._gpu = gpu
        self._buffers = [torch.empty(buffer_bytes, dtype=torch.uint8, device=gpu.device) for _ in range(2)]
        self._freed = [gpu.mark()] * 2  # for each buffer, the end of its last use
        self._turn = 0

    def stream(self, in_ram: torch.Tensor, experts: Sequence[int]) -> Iterator[tuple[torch.Tensor, slice]]:
        """Those rows of `in_ram`, a slice of `experts` at a time. Enqueue a piece's use before taking the next."""
        gpu, size = self._gpu, in_ram.shape[1]
        step = len(self._buffers[0]) // size
        for start in range(0, len(experts), step):
            turn = self._turn = 1 - self._turn
            members = experts[start : start + step]
            piece = self._buffers[turn][: len(members) * size].view(-1, size)
            with gpu.on_side_stream():
                gpu.wait_for(self._freed[turn])
                copy_rows(in_ram, members, piece)
                arrived = gpu.mark()
            gpu.wait_for(arrived)
            try:
                yield piece, slice(start, start + step)
            finally:
                self._freed[turn] = gpu.mark()


def copy_rows(source: torch.Tensor, rows: Sequence[int], target: torch.Tensor) -> None:
    """target[i] = source[rows[i]], with one copy for each run of neighbours."""
    for _, run in groupby(enumerate(rows), lambda pair: pair[1] - pair[0]):
        (place, row), *others = run
        target[place : place + len(others) + 1].copy_(source[row : row + len(others) + 1], non_blocking=True)
