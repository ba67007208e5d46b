"""Takes a workload through Triton's own launcher, as far as the driver. This needs a `compiling_process`."""

import ctypes
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import triton
from triton.backends.nvidia import driver as nvidia

from tests.gpu.support.compilation import Driver, run_workload
from tests.gpu.support.compiled import ARCHITECTURE, parameters_of
from tests.gpu.support.ptx.parsing import parse

_OnLaunch = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))


class _LaunchingDriver(Driver):
    launcher_cls = nvidia.CudaLauncher

    def __init__(self):
        super().__init__(ARCHITECTURE)
        self._folder = tempfile.TemporaryDirectory()  # Triton links each launcher against what is here
        path, source = f"{self._folder.name}/libcuda.so.1", Path(__file__).with_suffix(".c")
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{folder}" for folder in nvidia.include_dirs)]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", path], check=True)
        self._hook = ctypes.c_void_p.in_dll(ctypes.CDLL(path), "on_launch")
        triton.knobs.nvidia.libcuda_path = self._folder.name
        sys.setdlopenflags(os.RTLD_LAZY)  # so that the library needs only the functions that are called
        self.utils = nvidia.CudaUtils()

    def launch(self, kernel, grid, args, constants, sizes):
        """What the driver is given: the dimensions, and the bits of parameters that have so many bytes."""
        given = []

        @_OnLaunch
        def on_launch(dimensions, parameters):
            given.extend(dimensions[:5])
            for index, size in enumerate(sizes):
                given.append(int.from_bytes(ctypes.string_at(parameters[index], size), "little"))

        self._hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
        kernel[grid](*args, **constants)
        return given


_driver = cache(_LaunchingDriver)


def launch_kernels(workload):
    """For each launch: the kernel's name, what the driver was given, and what the PTX and the arguments call for."""
    triton.runtime.driver.set_active(_driver())
    launches, parsed = [], cache(parse)

    def launch(kernel, grid, args, constants):
        binary = kernel.warmup(*args, grid=grid, **constants)
        entry, (values, _) = parsed(binary.asm["ptx"]), parameters_of(kernel, binary, args, constants)
        widths = [parameter.bits for parameter in entry.parameters]
        expected = [*(*grid, 1, 1)[:3], entry.threads, binary.metadata.shared]
        expected += [value % 2**bits for value, bits in zip(values, widths, strict=True)]
        given = _driver().launch(kernel, grid, args, constants, [bits // 8 for bits in widths])
        launches.append((entry.name, given, expected))

    run_workload(workload, ARCHITECTURE, launch)
    return launches
