"""Pins weights as loading does, and forks. Unless it is told not to, Linux copies pinned pages for the child."""

import os
import signal
import time
from functools import partial

import psutil
import torch

from benchmarks.gpu.context import Cases, Context, Skip
from benchmarks.gpu.events import Figures
from ktransformers import machine
from ktransformers.kernels.cpu import select_cpu
from ktransformers.kernels.gpu.pinning import pin_all
from ktransformers.weights.packed import PackedMatrix
from ktransformers.weights.types import TYPES

GB = 10**9
COLUMNS = 4096


def cases(context: Context) -> Cases:
    """The larger size leaves room for a whole copy, and for the other steps."""
    sizes = context.size([GB, min(60 * GB, machine.available_memory() * 2 // 5)], [GB // 10])
    return {f"{size / GB:.3g} GB": partial(pin_and_fork, context, size) for size in sizes}


def pin_and_fork(context: Context, size: int) -> Figures:
    gpu, cpu, panel = context.gpu, select_cpu(), torch.rand(16, COLUMNS).view(torch.uint8).numpy()
    count = -(-size // GB)
    matrices = [PackedMatrix(cpu, TYPES["F32"], 1, size // count // (4 * COLUMNS), COLUMNS) for _ in range(count)]
    for matrix in matrices:
        cpu.pack(matrix.native, 0, 0, panel)  # which gets all the pages
    in_ram = [matrix.bytes() for matrix in matrices]

    start = time.perf_counter()
    if not pin_all([(gpu, each) for each in in_ram]):
        raise Skip("this machine's driver refuses to pin so much")
    pinned = time.perf_counter()
    if (child := os.fork()) == 0:
        while True:
            signal.pause()
    try:
        forked, copied = time.perf_counter(), psutil.Process(child).memory_full_info().uss
        first = in_ram[-1][0, : panel.nbytes]
        assert torch.equal(first.to(gpu.device).cpu(), first), "the GPU reads other bytes after the fork"
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    assert copied < size / 2, f"the fork has copied {copied / GB:.3g} GB"
    return {"seconds to pin": pinned - start, "seconds to fork": forked - pinned, "GB copied": copied / GB}
