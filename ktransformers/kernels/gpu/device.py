"""One GPU: its launches, streams, graphs and pinned memory."""

import ctypes
import importlib.util
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ktransformers.errors import first_line
from ktransformers.kernels.gpu.graphs import CAPTURE_LOCK, GraphPool
from ktransformers.kernels.gpu_faults import watched_gpus

OLDEST_CAPABILITY = (8, 0)  # the first with bf16 tensor cores
A100 = (8, 0)  # has 163 kB of shared memory, where the rest of Ampere has 99
HOPPER = (9, 0)

_MEMORY_CLOCK_RATE = 36  # CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, in kHz
_TORCH_STREAMS = 32  # it hands out the same ones in turn
_PIN_FLAGS = 1 | 2  # CU_MEMHOSTREGISTER_PORTABLE and _DEVICEMAP: the kernels of all GPUs can address it


@dataclass(frozen=True, eq=False)
class SideStream:
    """A stream that is its holder's alone, so that its work cannot end up in another thread's capture."""

    stream: torch.cuda.Stream


class Gpu:
    """All that we ask of a GPU beyond torch's tensor operations."""

    driver_library = "libcuda.so.1"

    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.device = device
        self.name: str = properties.name
        self.uuid = str(properties.uuid)
        self.capability: tuple[int, int] = properties.major, properties.minor
        self.multiprocessors: int = properties.multi_processor_count
        self.total_memory: int = properties.total_memory
        self._memory_bus_bits: int = properties.memory_bus_width
        self._process = os.getpid()
        self._side_streams: weakref.WeakValueDictionary[int, SideStream] = weakref.WeakValueDictionary()
        self._pins: dict[int, weakref.finalize[..., torch.Tensor]] = {}  # by address
        watched_gpus.add(self)

    @property
    def obstacle(self) -> str | None:
        """Why our kernels cannot run on it."""
        if torch.version.hip:
            return "it is not an NVIDIA GPU"
        if self.capability < OLDEST_CAPABILITY:
            return "its compute capability is {}.{}, and {}.{} is needed".format(*self.capability, *OLDEST_CAPABILITY)
        return None if importlib.util.find_spec("triton") else "Triton is not installed (`pip install triton`)"

    @cached_property
    def memory_bandwidth(self) -> int:
        """Bytes a second at the peak, with two transfers a cycle. 0 if the driver does not know."""
        # torch's properties give the clock of the current device, whichever one they describe.
        driver, handle, clock = ctypes.CDLL(self.driver_library), ctypes.c_int(), ctypes.c_int()
        if driver.cuDeviceGet(ctypes.byref(handle), self.device.index) == 0:
            driver.cuDeviceGetAttribute(ctypes.byref(clock), _MEMORY_CLOCK_RATE, handle)
        return 2 * clock.value * 1000 * self._memory_bus_bits // 8

    def has_context(self) -> bool:
        """Whether this process has started to use it, which takes memory there. A forked child has none."""
        is_ours = os.getpid() == self._process
        return is_ours and torch._C._cuda_hasPrimaryContext(self.device.index)  # type: ignore[attr-defined]

    def free_memory(self) -> int:
        with CAPTURE_LOCK:
            torch.cuda.empty_cache()  # what then stays idle is in the graphs' pool, or in scraps between tensors
        return torch.cuda.mem_get_info(self.device)[0]

    def current(self) -> AbstractContextManager[Any]:
        """Makes it the thread's device."""
        return torch.cuda.device(self.device)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        with self.current():
            kernel[grid](*args, **constants)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records what `work` enqueues, without running it. The result replays that.

        The GPU's graphs share their memory, so a tensor that `work` allocates lasts only until another is replayed.
        """
        with CAPTURE_LOCK, self.on_stream(self._capture_stream):
            return self._graph_pool.capture(work)

    def is_capturing(self) -> bool:
        with self.current():
            return torch.cuda.is_current_stream_capturing()

    def host_zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """In RAM that kernels can read and write."""
        return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)

    def staging_zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """In RAM, to be copied from outside graphs. If the driver pins no more, that is only slower."""
        try:
            return self.host_zeros(shape, dtype)
        except torch.AcceleratorError:
            return torch.zeros(shape, dtype=dtype, device="cpu")

    def pin(self, memory: torch.Tensor) -> bool:
        """Locks RAM in place until `unpin`, or for as long as this tensor lives. False if the driver refuses."""
        # Not through the runtime, which would blame its next call for a refusal.
        driver, address = ctypes.CDLL(self.driver_library), memory.data_ptr()
        with self.current():
            self.synchronize()  # gives this thread the context
            if driver.cuMemHostRegister_v2(ctypes.c_void_p(address), ctypes.c_size_t(memory.nbytes), _PIN_FLAGS):
                return False

        def unpin(storage: torch.UntypedStorage) -> None:
            del self._pins[address]
            if os.getpid() == self._process:  # a forked child has no context
                with CAPTURE_LOCK, suppress(torch.AcceleratorError), self.current():  # a dead context holds no pins
                    try:
                        torch.cuda.synchronize(self.device)  # any stream may still be copying from it
                    finally:
                        driver.cuMemHostUnregister(ctypes.c_void_p(address))

        self._pins[address] = weakref.finalize(memory, unpin, memory.untyped_storage())
        self._pins[address].atexit = False
        return True

    def unpin(self, memory: torch.Tensor) -> None:
        if unpin := self._pins.get(memory.data_ptr()):
            unpin()

    def stream_handle(self) -> int:
        """The current stream, as the driver knows it."""
        return torch.cuda.current_stream(self.device).cuda_stream

    def new_stream(self) -> SideStream:
        with CAPTURE_LOCK:
            for _ in range(_TORCH_STREAMS):
                stream = torch.cuda.Stream(self.device)
                if stream.cuda_stream not in self._side_streams:
                    break
            side = self._side_streams[stream.cuda_stream] = SideStream(stream)
        return side

    @contextmanager
    def on_stream(self, side: SideStream) -> Iterator[None]:
        """What is enqueued inside runs beside the current stream's work."""
        with self.current(), torch.cuda.stream(side.stream):  # alone, the second would give GPU 0 a context
            yield

    def mark(self, timed: bool = False) -> torch.cuda.Event:
        """The point that the current stream has been filled to."""
        mark = torch.cuda.Event(enable_timing=timed)
        mark.record(torch.cuda.current_stream(self.device))
        return mark

    def wait_for(self, mark: torch.cuda.Event) -> None:
        """Holds back the current stream, not the host."""
        torch.cuda.current_stream(self.device).wait_event(mark)

    def seconds_between(self, first: torch.cuda.Event, last: torch.cuda.Event) -> float:
        """Waits for two timed marks."""
        first.synchronize()
        last.synchronize()
        return float(first.elapsed_time(last)) / 1000

    def synchronize(self) -> None:
        """Waits for the current stream. Waiting for the whole GPU would invalidate another thread's capture."""
        torch.cuda.current_stream(self.device).synchronize()

    def fatal_error(self) -> str | None:
        """What has killed its context. After such an error every CUDA call fails until the process ends."""
        try:
            if self.has_context() and not self.is_capturing():
                self.synchronize()
        except RuntimeError as error:
            return first_line(error)
        return None

    @cached_property
    def _capture_stream(self) -> SideStream:
        return self.new_stream()

    @cached_property
    def _graph_pool(self) -> GraphPool:
        return GraphPool(self.device)
