"""A simulated GPU as its driver sees it: a context that may fail to start or die, streams, captures and memory."""

import os
import threading
from collections import Counter
from functools import cached_property

import torch

from tests.gpu.support.faults import FAULTS
from tests.gpu.support.memory import Allocator
from tests.gpu.support.streams import STEP_SECONDS, Queue, span_of, steps_to

ILLEGAL_ACCESS = "an illegal memory access was encountered"
INVALIDATED = "operation failed due to a previous error during capture"

_CUBLAS_WORKSPACE = 2 * 4096 * 1024 + 8 * 16 * 1024  # torch's choice before Hopper
_POOLED_STREAMS = 32


def cuda_error(text):
    return torch.AcceleratorError(
        f"CUDA error: {text}\nCUDA kernel errors might be asynchronously reported at some other API call, so the "
        "stacktrace below might be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"
    )


class Driver:
    is_started = is_inherited = forbids_syncs = False

    def start(self):
        FAULTS.hang_at("start")
        if self.is_inherited:
            raise RuntimeError(
                "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must use the "
                "'spawn' start method"
            )
        if FAULTS.driver_version < 13000:
            raise RuntimeError(
                f"The NVIDIA driver on your system is too old (found version {FAULTS.driver_version}). Please update "
                "your GPU driver by downloading and installing a new version from the URL: "
                "http://www.nvidia.com/Download/index.aspx Alternatively, go to: https://pytorch.org to install a "
                "PyTorch version that has been compiled with your version of the CUDA driver."
            )
        self.is_started = True


class CardStream(Queue):
    def __init__(self, card, handle):
        super().__init__()
        self.card, self.handle = card, handle
        self.capture = None


class GeneratorState:
    is_capturing = False


class Card:
    class _Thread(threading.local):
        stream = None
        has_cublas_handle = is_in_step = False

    def __init__(self, index):
        self.index = index
        self.memory = Allocator(24 * 2**30)
        self.streams = [CardStream(self, 100 * index + number) for number in range(1 + _POOLED_STREAMS)]
        self.default_stream = self.streams[0]
        self.thread = self._Thread()
        self.captures = []  # that are underway
        self.workspaces = {}  # cuBLAS's leases, by (thread, stream)
        self.generator_state = GeneratorState()
        self.is_lagging = False
        self._streams_given = 0
        self._running = threading.RLock()
        self._seen_by_host = Counter()  # the point that the host has waited for
        self.reset()

    @cached_property
    def device(self):
        return torch.device("sim", self.index)  # which exists once the simulation is installed

    def reset(self):
        self.error = None
        self.has_context = False
        self.pcie_rate = 25e9  # bytes a second, from pinned RAM
        self.memory.taken_by_others = 0

    def kill(self, error=ILLEGAL_ACCESS):
        self.error = error

    def require_context(self):
        DRIVER.start()
        if self.index in FAULTS.full_cards:
            raise cuda_error("out of memory")
        self.has_context = True

    def check(self):
        self.require_context()
        if self.error:
            raise cuda_error(self.error)

    @property
    def stream(self):
        """The thread's current one."""
        return self.thread.stream or self.default_stream

    @property
    def runs_at_once(self):
        return self.stream is self.default_stream and not self.is_lagging

    def next_stream(self):
        """torch hands out the same few in turn."""
        self._streams_given += 1
        return self.streams[1 + self._streams_given % _POOLED_STREAMS]

    def lease(self, storage):
        """Books a storage when the first tensor on this card views it."""
        block = getattr(storage, "block", None)
        if not (lease := block and block.lease()):
            lease = self._allocate(storage.nbytes())
            storage.block = lease.block
        return lease

    def use_cublas(self):
        """torch keeps a handle for each thread, and a workspace for each handle and stream."""
        stream = self.stream
        if stream.capture and not self.thread.has_cublas_handle:
            stream.capture.is_invalidated = True
            raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`")
        self.thread.has_cublas_handle = True
        if (key := (threading.get_ident(), stream)) not in self.workspaces:
            self.workspaces[key] = self._allocate(_CUBLAS_WORKSPACE)
        if stream.capture:
            stream.capture.blocks.add(self.workspaces[key].block)

    def enqueue(self, node, used=(), written=(), seconds=STEP_SECONDS, stream=None):
        """`used` and `written` are tensors in RAM."""
        stream = stream or self.stream
        if capture := stream.capture:
            if capture.is_invalidated:
                raise cuda_error(INVALIDATED)
            capture.nodes.append(node)
            capture.tensors += used
            capture.queues[stream].append(node.run)
            return
        with self._running:
            stream.seconds += seconds
            if stream is not self.default_stream:
                self._check_overwriting(stream, written)
                stream.append(node.run)
            elif self.is_lagging:
                stream.append(node.run)
                self.note_use(used)
            else:
                stream.length += 1
                self.note_use(used)
                self._run([node.run])

    def note_use(self, tensors):
        """The current stream may use them until all that it has been given is done."""
        if self.stream is self.default_stream:
            for tensor in tensors:
                vars(tensor.untyped_storage()).setdefault("uses", {})[span_of(tensor)] = self.default_stream.length

    def comes_after(self, stream, other, count):
        """Whether what `stream` is given next is sure to follow that many steps of `other`."""
        return stream is other or max(stream.after[other], self._seen_by_host[other]) >= count

    def sync_host(self, cause, point=None, stream=None):
        """The host waits for that point, or for all of a stream, which is by default the current one."""
        self.check()
        stream = stream or self.stream
        for capture in self.captures:
            if capture is stream.capture or capture.thread == threading.get_ident():
                capture.is_invalidated = True
                raise cuda_error(f"{cause} synchronizes with the host, which is not permitted during a capture")
        if DRIVER.forbids_syncs and point is None:  # torch does not count waiting for an event
            raise RuntimeError(f"{cause} is a synchronizing operation")
        self.catch_up(stream.end if point is None else point)
        self.check()

    def catch_up(self, point):
        if self.thread.is_in_step:  # a finalizer has interrupted the simulation itself
            return
        with self._running:
            self.run_to(point)
            self._seen_by_host |= point

    def drain(self):
        for stream in self.streams:
            if stream.length > self._seen_by_host[stream]:
                self.catch_up(stream.end)

    def lag(self, is_lagging):
        """While the default stream lags, the host runs ahead: its work is not begun before the host waits for it."""
        with self._running:
            self.run_to(self.default_stream.end)
            self.is_lagging = is_lagging

    def run_to(self, point):
        with self._running:
            self.run(steps_to(point, self.streams[1:] if self.is_lagging else ()))

    @torch.inference_mode()  # which may write to any tensor
    def run(self, steps):
        self._run(steps)

    def _run(self, steps):
        outer, self.thread.is_in_step = self.thread.is_in_step, True
        try:
            for step in steps:
                if not self.error:
                    step()
        finally:
            self.thread.is_in_step = outer

    def _allocate(self, size):
        capture = self.stream.capture
        return self.memory.allocate(size, capture and capture.pool)

    def _check_overwriting(self, stream, tensors):
        for tensor in tensors:
            start, end = span_of(tensor)
            for (other_start, other_end), count in getattr(tensor.untyped_storage(), "uses", {}).items():
                if start < other_end and other_start < end and not self.comes_after(stream, self.default_stream, count):
                    raise RuntimeError("a stream overwrites memory without waiting for the default stream's use of it")


DRIVER = Driver()
CARDS = [Card(0), Card(1)]
os.register_at_fork(after_in_child=lambda: setattr(DRIVER, "is_inherited", DRIVER.is_started))


def stream_with(handle):
    return CARDS[handle // 100].streams[handle % 100]
