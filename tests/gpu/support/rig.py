"""Chooses what these tests run on: the real GPUs if there are any, else two simulated ones."""

import gc
import os
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from ktransformers.kernels import startup
from tests.gpu.support import execution
from tests.gpu.support.card import CARDS, DRIVER
from tests.gpu.support.faults import FAULTS
from tests.gpu.support.memory import PINNED

IS_SIMULATED = not torch.cuda.is_available()
prove = startup.prove  # for the tests of it. The others start no child process for a simulated GPU.


@cache
def install():
    if not IS_SIMULATED:
        return
    execution.install()
    from tests.gpu.support import simulated_gpu

    simulated_gpu.install()
    startup.prove = lambda gpu, signallings, afresh: {}


def child_environment():
    """The variables with which any Python process installs the simulation as it starts."""
    here = Path(__file__).parent
    paths = [here / "child", here.parents[2], os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)} if IS_SIMULATED else {}


def reset():
    """Leaves no work and no fault behind."""
    if IS_SIMULATED:
        FAULTS.reset()
        for card in CARDS:
            card.drain()
            card.reset()
    else:
        torch.cuda.synchronize()


def pinned_bytes():
    return PINNED.total


@contextmanager
def no_host_sync():
    """Inside, whatever makes the host wait for a GPU raises a RuntimeError."""
    gc.disable()  # unpinning an earlier test's memory waits
    _forbid_syncs(True)
    try:
        yield
    finally:
        _forbid_syncs(False)
        gc.enable()


def _forbid_syncs(forbidden):
    if IS_SIMULATED:
        DRIVER.forbids_syncs = forbidden
    else:
        torch.cuda.set_sync_debug_mode("error" if forbidden else "default")


@contextmanager
def lagging(gpu):
    """The GPU falls behind, so that the host runs ahead of what it enqueues inside."""
    if IS_SIMULATED:
        gpu.card.lag(True)
        try:
            yield
        finally:
            gpu.card.lag(False)
    else:
        with gpu.current():
            torch.cuda._sleep(100_000_000)  # cycles
        yield
