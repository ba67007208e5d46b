"""Brings experts from RAM to a GPU, the next piece while the last is in use."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

import torch

from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.pinning import PinError, mapped_zeros, pin_all
from ktransformers.kernels.gpu.slices import Slices

# A row for each expert, in slices of [rows, bands, bytes]. A whole row has each band's slices side by side.
Rows = Sequence[torch.Tensor]

_SCATTERED_BYTES = 1 << 26  # at a time, since torch takes them through a buffer on the GPU
_TIMED_BYTES, _TRIALS = 1 << 26, 4


class Streamer:
    @torch.inference_mode(False)  # the buffers are written to in any mode
    def __init__(self, gpu: Gpu, buffer_bytes: int) -> None:
        self._gpu, self._stream = gpu, gpu.new_stream()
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
            with gpu.on_stream(self._stream):
                gpu.wait_for(self._freed[turn])
                copy_rows(in_ram, members, piece)
                arrived = gpu.mark()
            gpu.wait_for(arrived)
            try:
                yield piece, slice(start, start + step)
            finally:
                self._freed[turn] = gpu.mark()


def row_bytes(source: Rows) -> int:
    return sum(part[0].nbytes for part in source) - (len(source) - 1) * source[0].shape[1] * _header_bytes(source)


def _header_bytes(source: Rows) -> int:
    return source.header_bytes if isinstance(source, Slices) else 0


def copy_rows(source: Rows, rows: Sequence[int], target: torch.Tensor) -> None:
    """target[i] = row rows[i] with its slices joined, in one copy for each slice and run of neighbours."""
    parts = [part.view(torch.int64) for part in source]  # the GPU scatters an element at a time
    bands, header = target.view(torch.int64).view(len(rows), parts[0].shape[1], -1), _header_bytes(source) // 8
    starts = accumulate((part.shape[2] - header for part in parts[:-1]), initial=0)
    # A slice's header lands on the end of the slice before it, which is therefore copied later.
    copies = [(part, bands.narrow(2, start, part.shape[2])) for part, start in zip(parts, starts, strict=True)][::-1]
    longest = len(rows) if len(source) == 1 else max(1, _SCATTERED_BYTES // row_bytes(source))
    for _, run in groupby(enumerate(rows), lambda pair: (pair[1] - pair[0], pair[0] // longest)):
        (first, row), *others = run
        for part, place in copies:
            place[first : first + len(others) + 1].copy_(part[row : row + len(others) + 1], non_blocking=True)


def copy_rate(gpu: Gpu, source: Rows, rows: Sequence[int]) -> float:
    """The bytes a second at which those rows reach the GPU from where they are, pinned or not. It times the first."""
    rows = rows[: max(1, _TIMED_BYTES // row_bytes(source))]
    target = torch.empty((len(rows), row_bytes(source)), dtype=torch.uint8, device=gpu.device)

    def trial() -> float:
        start = gpu.mark(timed=True)
        copy_rows(source, rows, target)
        return gpu.seconds_between(start, gpu.mark(timed=True))

    return target.nbytes / min(trial() for _ in range(_TRIALS))


def link_rate(gpu: Gpu) -> float:
    """The bytes a second from pinned RAM to the GPU."""
    source = mapped_zeros((1, 1, _TIMED_BYTES), torch.uint8)
    if not pin_all([(gpu, source)]):
        raise PinError("the driver will not pin the memory to measure with")
    try:
        return copy_rate(gpu, [source], [0])
    finally:
        gpu.unpin(source)
