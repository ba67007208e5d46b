"""Compiles the kernels that a workload launches, for a GPU that need not be there."""

import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

import ktransformers
from ktransformers.kernels import devices
from ktransformers.kernels.gpu.device import Gpu

# By compute capability: the shared memory that one block may have, and a typical card's multiprocessors.
ARCHITECTURES = {80: (166_912, 108), 86: (101_376, 82), 89: (101_376, 128), 90: (232_448, 132), 120: (101_376, 170)}
GRID_LIMITS = (2**31 - 1, 65_535, 65_535)


@dataclass(frozen=True)
class Compiled:
    name: str
    constants: str
    shared_bytes: int
    registers: int
    spilled_bytes: int


class Driver:
    """All that Triton asks of a driver in order to compile."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton keeps a target for each device

    def get_current_stream(self, _):
        return 0


class _AbsentGpu(Gpu):
    """Notes launches and runs none. Its tensors are in RAM, where untouched pages cost nothing."""

    def __init__(self, architecture, on_launch):
        self.device = torch.device("cpu")
        self.name = f"sm_{architecture}"
        self.capability = divmod(architecture, 10)
        self.multiprocessors = ARCHITECTURES[architecture][1]
        self.total_memory = 24 * 2**30
        self._on_launch = on_launch

    def launch(self, kernel, grid, *args, **constants):
        assert all(size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=False)), f"the grid is {grid}"
        self._on_launch(kernel, grid, args, constants)

    def free_memory(self):
        return self.total_memory

    def current(self):
        return nullcontext()

    def is_capturing(self):
        return False

    def host_zeros(self, shape, dtype):
        return torch.zeros(shape, dtype=dtype)

    def pin(self, memory):
        return True

    def unpin(self, memory):
        pass

    def synchronize(self):
        pass


def run_workload(workload, architecture, on_launch):
    gpu = _AbsentGpu(architecture, on_launch)
    devices._installed = lambda: [gpu]
    workload(gpu)


def _describe(binary, constants):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    usage = {name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    return Compiled(binary.name, str(constants), binary.metadata.shared, usage["REG"], usage["STACK"] + usage["LOCAL"])


def compile_kernels(workload, architecture):
    import triton

    triton.runtime.driver.set_active(Driver(architecture))
    compiled = {}

    def compile_kernel(kernel, grid, args, constants):
        binary = kernel.warmup(*args, grid=grid, **constants)
        if binary.hash not in compiled:
            compiled[binary.hash] = _describe(binary, constants)

    run_workload(workload, architecture, compile_kernel)
    return list(compiled.values())


def full_name(kernel):
    return f"{kernel.fn.__module__}.{kernel.__name__}"


def product_kernels():
    """The full names of all kernels in the product's source. Other Triton functions are only called by these."""
    package = Path(ktransformers.__file__).parent
    return {
        ".".join([*path.relative_to(package.parent).with_suffix("").parts, name])
        for path in package.rglob("*.py")
        for name in re.findall(r"^@triton\.jit\b.*?^def (\w+)", path.read_text(), re.MULTILINE | re.DOTALL)
        if name.endswith("_kernel")
    }


def name_kernels(workload, architecture):
    """The full names of the kernels that it launches."""
    names = set()
    run_workload(workload, architecture, lambda kernel, *_: names.add(full_name(kernel)))
    return names


def _stop_interpreting():
    os.environ.pop("TRITON_INTERPRET", None)


def compiling_process():
    """Where workloads must run. Triton is imported there only after the interpreter is turned off."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_stop_interpreting)
