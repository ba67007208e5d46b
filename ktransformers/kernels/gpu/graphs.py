"""Captures CUDA graphs into one memory pool for each GPU.

torch keeps one cuBLAS workspace for all the graphs of a stream, and frees it with any one of them. In a pool that is
never released, that memory stays mapped, and other graphs can only reuse it for temporaries. Sharing temporaries is
safe in any order of replays, as long as no two run at once.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch

from ktransformers.kernels.garbage import without_collecting

# torch allows one capture at a time in a process. Waiting for a whole GPU is an error during one, so that takes it too.
CAPTURE_LOCK = threading.RLock()
# A child that was forked during a capture would inherit the lock held, and garbage collection turned off.
os.register_at_fork(
    before=CAPTURE_LOCK.acquire, after_in_parent=CAPTURE_LOCK.release, after_in_child=CAPTURE_LOCK.release
)


class GraphPool:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._handle: torch.cuda._POOL_HANDLE | None = None
        self._kept: list[torch.cuda.CUDAGraph] = []  # a pool lives as long as one of its graphs does
        self._replay_lock = threading.Lock()
        self._last_stream: torch.cuda.Stream | None = None  # that a graph was replayed on

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """On the current stream, with CAPTURE_LOCK held."""
        torch.cuda.empty_cache()  # during a capture, the allocator cannot fall back on its idle memory
        with without_collecting():  # a finalizer that frees a graph or unpins memory would invalidate the capture
            if self._handle is None:
                handle = torch.cuda.graph_pool_handle()
                self._kept.append(self._record(partial(torch.zeros, 1, device=self._device), handle))
                self._handle = handle
            return partial(self._replay, self._record(work, self._handle))

    def _record(self, work: Callable[[], object], handle: "torch.cuda._POOL_HANDLE") -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with _spare_generator(self._device):
            graph.capture_begin(pool=handle, capture_error_mode="thread_local")
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):  # the first error names the cause
                self._end(graph, handle)
            raise
        self._end(graph, handle)
        return graph

    def _end(self, graph: torch.cuda.CUDAGraph, handle: "torch.cuda._POOL_HANDLE") -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # Before 2.13, torch's allocators go on recording to the pool, through a pointer to this graph. The GPU's
            # can be told to stop, or it would never free memory again. The pinned one cannot, so we need a new pool.
            self._kept.append(graph)
            self._handle = None
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, handle)
            raise

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        stream = torch.cuda.current_stream(self._device)
        with self._replay_lock:
            if self._last_stream is not None and self._last_stream != stream:
                stream.wait_stream(self._last_stream)
            self._last_stream = stream
            graph.replay()


@contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """A capture that begins inside claims a copy of the GPU's random state, which our graphs never draw from.

    Before torch 2.13, sampling from the claimed state raises in every other thread, and for ever if the capture fails.
    """
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)
