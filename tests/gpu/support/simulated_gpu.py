"""A `Gpu` that needs no hardware. The product's own kernels, graphs and driver calls run on it."""

from contextlib import contextmanager, nullcontext
from functools import cached_property, partial

import torch

from ktransformers.kernels.gpu.device import Gpu
from tests.gpu.support import mock_driver
from tests.gpu.support.interpreter import interpret
from tests.gpu.support.streams import run_steps
from tests.gpu.support.tensors import PINNED, STREAMS, in_ram, is_pinned, map_tensors, tensors_in


class SimulatedGpu(Gpu):
    def __init__(self, index):
        self.device = torch.device("sim", index)
        self.name = "Simulated GPU"
        self.capability = (8, 9)
        self.multiprocessors = 4  # few, since grids that are sized by it are interpreted
        self.total_memory = 24 * 2**30
        self.free_bytes = self.total_memory  # for tests to set; allocations leave it as it is
        self.streams = STREAMS[index]

    @cached_property
    def driver_library(self):
        return mock_driver.build().path

    def free_memory(self):
        return self.free_bytes

    def current(self):
        return nullcontext()

    def launch(self, kernel, grid, *args, **constants):
        for tensor in tensors_in((args, constants)):
            if tensor.device != self.device and not (tensor.device.type == "cpu" and is_pinned(tensor)):
                raise ValueError(f"{kernel.__name__} on {self.device} cannot access a tensor on {tensor.device}")
        arguments = map_tensors(in_ram, (args, constants))
        self.streams.enqueue(partial(interpret, kernel, grid, *arguments), used=tensors_in(arguments))

    def capture(self, work):
        self.synchronize()  # as torch.cuda.graph does
        with self.streams.capturing() as graph:
            work()
        return partial(self.streams.enqueue, partial(run_steps, graph))

    def is_capturing(self):
        return self.streams.is_capturing

    def host_zeros(self, shape, dtype):
        tensor = torch.zeros(shape, dtype=dtype, device="cpu")
        PINNED.add(tensor.untyped_storage())
        return tensor

    def pin(self, memory):
        PINNED.add(memory.untyped_storage())
        return True

    def stream_handle(self):
        return self.device.index

    def on_side_stream(self):
        return self.streams.using(self.streams.side)

    def mark(self):
        return self.streams.mark()

    def wait_for(self, mark):
        self.streams.wait_for(mark)

    def synchronize(self):
        for stream in (self.streams.main, self.streams.side):
            with self.streams.using(stream):
                self.streams.sync_host("synchronize")

    @contextmanager
    def lagging(self):
        """The host runs ahead: what it enqueues inside is not begun before it synchronizes or leaves."""
        self.streams.main.is_late = True
        try:
            yield
        finally:
            self.streams.main.is_late = False
            self.streams.main.drain()
