"""Builds mock_driver.c, and connects it to the simulated streams. A stream's handle is its GPU's index."""

import ctypes
import os
import subprocess
import tempfile
from ctypes import c_int, c_uint64, c_void_p
from functools import cache, partial
from pathlib import Path

import triton

from tests.gpu.support.tensors import STREAMS

SUCCESS, NOT_READY, ILLEGAL_ADDRESS, NOT_SUPPORTED = 0, 600, 700, 801
WRITE, WAIT, CALL = range(3)


class MockDriver:
    """Tests replace `enqueue` and `query` to make it misbehave."""

    def __init__(self, macros):
        headers = Path(triton.__file__).parent / "backends/nvidia/include"
        source = Path(__file__).with_suffix(".c")
        with tempfile.TemporaryDirectory() as folder:  # once loaded, it is found by its path without the file
            self.path = f"{folder}/libcuda.so"
            flags = ["-shared", "-fPIC", f"-I{headers}", *(f"-D{macro}" for macro in macros)]
            subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", self.path], check=True)
            self._library = ctypes.CDLL(self.path)
        self._library.mock_run.argtypes = c_int, c_uint64, c_uint64
        self._hooks = {
            "mock_enqueue": ctypes.CFUNCTYPE(c_int, c_uint64, c_int, c_uint64, c_uint64)(lambda *a: self.enqueue(*a)),
            "mock_query": ctypes.CFUNCTYPE(c_int, c_uint64)(lambda stream: self.query(stream)),
        }
        for name, hook in self._hooks.items():
            c_void_p.in_dll(self._library, name).value = ctypes.cast(hook, c_void_p).value

    def enqueue(self, stream, *step):
        STREAMS[stream].enqueue(partial(self._library.mock_run, *step))
        return SUCCESS

    def query(self, stream):
        STREAMS[stream].main.drain()  # a lagging GPU catches up while the host sleeps
        return SUCCESS


@cache
def build(*macros):
    return MockDriver(macros)
