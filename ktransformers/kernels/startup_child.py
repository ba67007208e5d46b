"""The process that `startup.py` tries a GPU in. Its stdin is a connection, which gets one result for each check."""

import ctypes
import os
import resource
import signal
import sys
import traceback
from functools import partial
from multiprocessing.connection import Connection

import torch

from ktransformers.kernels.devices import gpu_at, resolve
from ktransformers.kernels.gpu.pinning import PinError
from ktransformers.kernels.self_check import attempt
from ktransformers.kernels.startup import CONTEXT, KERNELS, check_context, check_handoff, check_kernels

_PR_SET_PDEATHSIG = 1


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # or a hang would outlive a parent that is killed
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with Connection(os.dup(sys.stdin.fileno())) as connection:
        index, checks = connection.recv()
        for check in checks:
            connection.send(reason := attempt(partial(_run, check, index))[1])
            if reason:
                break


def _run(check: str, index: int) -> None:
    try:
        gpu = gpu_at(resolve(f"cuda:{index}"))
        if check == CONTEXT:
            check_context(gpu)
        elif check == KERNELS:
            check_kernels(gpu)
        else:  # a signalling that only raises is safe, unless it lacked the memory to get as far as a signal
            attempt(partial(check_handoff, gpu, check), (torch.OutOfMemoryError, torch.AcceleratorError, PinError))
        torch.cuda.synchronize(gpu.device)  # all streams. It hangs or raises if the check has left harm behind.
    except Exception:
        traceback.print_exc()  # the parent looks for the cause in it
        raise
