"""Chooses what these tests run on: the real GPUs if there are any, else two simulated ones."""

import os
import sys
from contextlib import contextmanager
from functools import cache

import torch

from ktransformers.kernels import devices
from tests.gpu.support.streams import Streams

IS_SIMULATED = not torch.cuda.is_available()


@cache
def install():
    if not IS_SIMULATED:
        return
    assert "triton" not in sys.modules, "Triton chooses between compiling and interpreting when it is imported"
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.gpu.support import interpreter
    from tests.gpu.support.simulated_gpu import SimulatedGpu

    interpreter.install()
    gpus = [SimulatedGpu(0), SimulatedGpu(1)]
    devices._installed = lambda: gpus


@contextmanager
def no_host_sync():
    """Inside, whatever makes the host wait for a GPU raises a RuntimeError."""
    _forbid_syncs(True)
    try:
        yield
    finally:
        _forbid_syncs(False)


def _forbid_syncs(forbidden):
    if IS_SIMULATED:
        Streams.forbids_syncs = forbidden
    else:
        torch.cuda.set_sync_debug_mode("error" if forbidden else "default")


@contextmanager
def lagging(gpu):
    """The GPU falls behind, so that the host runs ahead of what it enqueues inside."""
    if IS_SIMULATED:
        with gpu.lagging():
            yield
    else:
        with gpu.current():
            torch.cuda._sleep(100_000_000)  # cycles
        yield
