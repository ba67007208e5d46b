"""Every kernel compiles for every supported architecture, fits its shared memory, spills nothing and launches."""

import importlib
import inspect
import pkgutil

import pytest
import torch
import triton
import triton.language as tl

from tests.gpu import workloads
from tests.gpu.support.compilation import (
    ARCHITECTURES,
    compile_kernels,
    compiling_process,
    name_kernels,
    product_kernels,
)
from tests.gpu.support.launcher import launch_kernels

pytestmark = pytest.mark.simulated

ALWAYS_CHECKED = (89,)


def all_workloads():
    for found in pkgutil.iter_modules(workloads.__path__):
        module = importlib.import_module(f"{workloads.__name__}.{found.name}")
        for name, function in inspect.getmembers(module, inspect.isfunction):
            is_own = function.__module__ == module.__name__ and not name.startswith("_")
            if is_own and list(inspect.signature(function).parameters) == ["gpu"]:
                yield f"{found.name}.{name}", function


WORKLOADS = [
    pytest.param(workload, id=name, marks=[pytest.mark.full] * getattr(workload, "full", False))
    for name, workload in all_workloads()
]
TARGETS = [
    pytest.param(architecture, id=f"sm_{architecture}", marks=[pytest.mark.full] * (architecture not in ALWAYS_CHECKED))
    for architecture in ARCHITECTURES
]


@pytest.fixture(scope="module")
def apart():
    with compiling_process() as process:
        yield lambda *call: process.submit(*call).result()


@pytest.mark.parametrize("architecture", TARGETS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_kernels_fit(apart, workload, architecture):
    kernels = apart(compile_kernels, workload, architecture)
    print(*kernels, sep="\n")
    shared_limit, _ = ARCHITECTURES[architecture]
    assert kernels
    assert [kernel for kernel in kernels if kernel.shared_bytes > shared_limit or kernel.spilled_bytes] == []


@pytest.mark.parametrize("workload", WORKLOADS)
def test_tritons_launcher_passes_the_arguments(apart, workload):
    launches = apart(launch_kernels, workload)
    assert launches
    for name, given, expected in launches:
        assert given == expected, name


def test_every_kernel_has_a_workload(apart):
    covered = set().union(*(apart(name_kernels, workload, 89) for _, workload in all_workloads()))
    assert product_kernels() == covered


@triton.jit
def greedy_kernel(values, SIZE: tl.constexpr):
    places = values + tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    tl.store(places, tl.dot(tl.load(places), tl.load(places + SIZE * SIZE)).to(tl.bfloat16))


def greedy(gpu):
    gpu.launch(greedy_kernel, (1,), torch.empty(2, 64, 64, dtype=torch.bfloat16), SIZE=64, num_warps=1, maxnreg=32)


def test_shared_memory_and_spills_are_seen(apart):
    (kernel,) = apart(compile_kernels, greedy, 89)
    assert kernel.shared_bytes >= 2 * 64 * 64 * 2
    assert kernel.spilled_bytes > 0
