"""A `Gpu` that needs no hardware. What it calls is simulated: `torch.cuda`, Triton's launcher and the driver."""

import gc
import subprocess
from functools import cached_property

import torch

from ktransformers.kernels import devices
from ktransformers.kernels.gpu.device import Gpu
from tests.gpu.support import execution, mock_driver, torch_cuda
from tests.gpu.support.card import CARDS, cuda_error
from tests.gpu.support.faults import FAULTS
from tests.gpu.support.memory import PINNED
from tests.gpu.support.streams import Node
from tests.gpu.support.tensors import in_ram, map_tensors, spans_by_address, tensors_in

_LAUNCHER_ERRORS = {
    "compiler": lambda: RuntimeError(
        "Failed to find C compiler. Please specify via CC environment variable or set triton.knobs.build.impl."
    ),
    "headers": lambda: subprocess.CalledProcessError(1, ["/usr/bin/gcc", "cuda_utils.c", "-O3", "-shared", "-fPIC"]),
    "libcuda": lambda: AssertionError(
        'libcuda.so cannot found!\nPlease make sure GPU is set up and then run "/sbin/ldconfig" (requires sudo) to '
        "refresh the linker cache."
    ),
}


class SimulatedGpu(Gpu):
    def __init__(self, device):
        self.card = CARDS[device.index]
        super().__init__(self.card.device)

    @cached_property
    def driver_library(self):
        return mock_driver.build().path

    def host_zeros(self, shape, dtype):
        """torch's build for the CPU has no pinned allocator to stand in for."""
        self.card.check()
        tensor = torch.zeros(shape, dtype=dtype, device="cpu")
        if not PINNED.allocate(tensor.untyped_storage()):
            raise cuda_error("out of memory")
        return tensor

    @property
    def free_bytes(self):
        return self.free_memory()

    @free_bytes.setter
    def free_bytes(self, count):
        """Another program takes the rest."""
        gc.collect()  # or earlier tests' tensors would add to it
        memory = self.card.memory
        memory.empty_cache()
        memory.taken_by_others = memory.total - memory.reserved - count


def _launch(kernel, grid, args, constants):
    card, name = torch_cuda.current_card(), kernel.__name__
    if FAULTS.launcher:
        raise _LAUNCHER_ERRORS[FAULTS.launcher]()
    card.require_context()
    if card.error:
        raise RuntimeError(f"Triton Error [CUDA]: {card.error}")
    for tensor in tensors_in((args, constants)):
        if tensor.device != card.device and not (tensor.device.type == "cpu" and PINNED.holds(tensor)):
            raise ValueError(f"{name} on {card.device} cannot access a tensor on {tensor.device}")
    arguments = map_tensors(in_ram, (args, constants))

    def run():
        FAULTS.hang_at("launch")
        if FAULTS.fatal_kernel in (name, "*"):
            card.kill()
        else:
            execution.execute(kernel, grid, *arguments, spans_by_address(arguments))

    card.enqueue(Node("triton", name, run), used=tensors_in(arguments))


def install():
    torch_cuda.install()
    execution.redirect_launches(_launch)
    devices.Gpu = SimulatedGpu
