"""Builds mock_driver.c, and connects it to the simulated cards."""

import ctypes
import os
import subprocess
import tempfile
from ctypes import c_int, c_uint64, c_void_p
from functools import cache, partial
from pathlib import Path

import triton

from tests.gpu.support.card import stream_with
from tests.gpu.support.faults import FAULTS
from tests.gpu.support.memory import PINNED
from tests.gpu.support.streams import Node
from tests.gpu.support.torch_cuda import current_card

SUCCESS, OUT_OF_MEMORY, NOT_READY, ILLEGAL_ADDRESS, ALREADY_REGISTERED, NOT_REGISTERED = 0, 2, 600, 700, 712, 713
NOT_SUPPORTED, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 801, 900, 901
WRITE, WAIT, CALL = range(3)
_NAMES = "cuStreamWriteValue32", "cuStreamWaitValue32", "cuLaunchHostFunc"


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
            "mock_register": ctypes.CFUNCTYPE(c_int, c_uint64, c_uint64)(self._register),
            "mock_unregister": ctypes.CFUNCTYPE(c_int, c_uint64)(self._unregister),
        }
        for name, hook in self._hooks.items():
            c_void_p.in_dll(self._library, name).value = ctypes.cast(hook, c_void_p).value

    def enqueue(self, handle, kind, *arguments):
        stream = stream_with(handle)
        if stream.card.error:
            return ILLEGAL_ADDRESS
        if stream.capture and stream.capture.is_invalidated:
            return CAPTURE_INVALIDATED
        stream.card.enqueue(Node("driver", _NAMES[kind], partial(self._run, kind, *arguments)), stream=stream)
        return SUCCESS

    def query(self, handle):
        stream = stream_with(handle)
        if stream.capture:
            stream.capture.is_invalidated = True
            return CAPTURE_UNSUPPORTED
        stream.card.catch_up(stream.end)  # a late stream catches up while the host sleeps
        return ILLEGAL_ADDRESS if stream.card.error else SUCCESS

    def _run(self, kind, *arguments):
        FAULTS.hang_at("callbacks" if kind == CALL else "flags")
        self._library.mock_run(kind, *arguments)

    def _register(self, address, size):
        if current_card().error:
            return ILLEGAL_ADDRESS
        if PINNED.overlaps(address, size):
            return ALREADY_REGISTERED
        return SUCCESS if PINNED.register(address, size) else OUT_OF_MEMORY

    def _unregister(self, address):
        if address not in PINNED.registered:
            return NOT_REGISTERED
        PINNED.unregister(address)
        return ILLEGAL_ADDRESS if current_card().error else SUCCESS


@cache
def build(*macros):
    return MockDriver(macros)
