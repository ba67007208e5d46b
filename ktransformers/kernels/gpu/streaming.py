"""Brings experts from RAM to a GPU, the next piece while the last is in use."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch

from ktransformers.kernels.gpu.device import Gpu

# A row for each expert, in slices of [rows, bands, bytes]. A whole row has each band's slices side by side.
Rows = Sequence[torch.Tensor]

_SCATTERED_BYTES = 1 << 26  # at a time, since torch takes them through a buffer on the GPU


class Streamer:
    @torch.inference_mode(False)  # the buffers are written to in any mode
    def __init__(self, gpu: Gpu, buffer_bytes: int) -> None:
        self._gpu = gpu
        self._buffers = [torch.empty(buffer_bytes, dtype=torch.uint8, device=gpu.device) for _ in range(2)]
        self._freed = [gpu.mark()] * 2  # for each buffer, the end of its last use
        self._turn = 0

    def stream(self, in_ram: Rows, experts: Sequence[int]) -> Iterator[tuple[torch.Tensor, slice]]:
        """Those rows of `in_ram`, a slice of `experts` at a time. Enqueue a piece's use before taking the next."""
        gpu, size = self._gpu, row_bytes(in_ram)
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


def row_bytes(source: Rows) -> int:
    return sum(part[0].nbytes for part in source)


def copy_rows(source: Rows, rows: Sequence[int], target: torch.Tensor) -> None:
    """target[i] = row rows[i] with its slices joined, in one copy for each slice and run of neighbours."""
    parts = [part.view(torch.int64) for part in source]  # the GPU scatters an element at a time
    places = target.view(torch.int64).view(len(rows), parts[0].shape[1], -1).split([p.shape[2] for p in parts], dim=2)
    longest = len(rows) if len(source) == 1 else max(1, _SCATTERED_BYTES // row_bytes(source))
    for _, run in groupby(enumerate(rows), lambda pair: (pair[1] - pair[0], pair[0] // longest)):
        (first, row), *others = run
        for part, place in zip(parts, places, strict=True):
            place[first : first + len(others) + 1].copy_(part[row : row + len(others) + 1], non_blocking=True)
