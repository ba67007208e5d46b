"""One GPU: its launches, streams, graphs and pinned memory."""

import ctypes
import gc
import importlib.util
import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch

OLDEST_CAPABILITY = (8, 0)  # the first with bf16 tensor cores
HOPPER = (9, 0)


class Gpu:
    """All that we ask of a GPU beyond torch's tensor operations. Tests put a simulated one in its place."""

    driver_library = "libcuda.so.1"

    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.device = device
        self.name: str = properties.name
        self.capability: tuple[int, int] = properties.major, properties.minor
        self.multiprocessors: int = properties.multi_processor_count
        self.total_memory: int = properties.total_memory

    @property
    def obstacle(self) -> str | None:
        """Why our kernels cannot run on it."""
        if torch.version.hip:
            return "it is not an NVIDIA GPU"
        if self.capability < OLDEST_CAPABILITY:
            return "its compute capability is {}.{}, and {}.{} is needed".format(*self.capability, *OLDEST_CAPABILITY)
        return None if importlib.util.find_spec("triton") else "Triton is not installed"

    def free_memory(self) -> int:
        idle = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + idle

    def current(self) -> AbstractContextManager[Any]:
        """Makes it the thread's device."""
        return torch.cuda.device(self.device)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        with self.current():
            kernel[grid](*args, **constants)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records what `work` enqueues, without running it. The result replays that."""
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # a finalizer that frees a graph or unlocks memory would spoil the capture
        try:
            # The outer stream is restored even if the capture fails, which torch.cuda.graph does not do.
            with self.current(), torch.cuda.stream(torch.cuda.current_stream(self.device)):
                capturing = torch.cuda.graph(graph, stream=self._side_stream, capture_error_mode="thread_local")
                with capturing:
                    work()
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def host_zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """In RAM that kernels can read and write."""
        return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)

    def pin(self, memory: torch.Tensor) -> bool:
        """Locks RAM in place for as long as this tensor lives. False if the driver refuses."""
        # Not through the runtime, which would blame its next call for a refusal.
        driver, address, for_all_gpus = ctypes.CDLL(self.driver_library), ctypes.c_void_p(memory.data_ptr()), 1
        with self.current():
            self.synchronize()  # gives this thread the context
            if driver.cuMemHostRegister_v2(address, ctypes.c_size_t(memory.nbytes), for_all_gpus):
                return False

        def unpin(storage: torch.UntypedStorage, process: int = os.getpid()) -> None:
            if os.getpid() == process:  # a forked child has no context
                with self.current():
                    try:
                        self._side_stream.synchronize()  # the last copy from it
                        torch.cuda.current_stream().synchronize()
                    finally:
                        driver.cuMemHostUnregister(address)

        weakref.finalize(memory, unpin, memory.untyped_storage()).atexit = False
        return True

    def stream_handle(self) -> int:
        """The current stream, as the driver knows it."""
        return torch.cuda.current_stream(self.device).cuda_stream

    def on_side_stream(self) -> AbstractContextManager[Any]:
        """What is enqueued inside runs beside the current stream's work."""
        return torch.cuda.stream(self._side_stream)

    def mark(self) -> Any:
        """The point that the current stream has been filled to."""
        return torch.cuda.current_stream(self.device).record_event()

    def wait_for(self, mark: Any) -> None:
        """Holds back the current stream, not the host."""
        torch.cuda.current_stream(self.device).wait_event(mark)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)
