"""What runs a simulated GPU's kernels: Triton's interpreter or, with SIMULATE_PTX=1, the code that Triton compiles."""

import os
import sys

RUNS_PTX = os.environ.get("SIMULATE_PTX") == "1"


def _executor():
    if RUNS_PTX:
        from tests.gpu.support import compiled as executor
    else:
        from tests.gpu.support import interpreter as executor
    return executor


def install():
    assert "triton" not in sys.modules, "Triton chooses between compiling and interpreting when it is imported"
    os.environ["TRITON_INTERPRET"] = "0" if RUNS_PTX else "1"
    _executor().install()


def execute(kernel, grid, args, constants, reachable):
    """Runs a launch at once, on tensors in RAM. Besides those, it may use the spans of addresses in `reachable`."""
    _executor().execute(kernel, grid, args, constants, reachable=reachable)


def redirect_launches(launch):
    """Makes `kernel[grid](*args, **constants)` call `launch(kernel, grid, args, constants)`."""
    from triton.runtime.jit import KernelInterface

    KernelInterface.__getitem__ = lambda kernel, grid: lambda *args, **constants: launch(kernel, grid, args, constants)
