"""What all the operators of one model share on one GPU. Each part is made when it is first needed."""

import threading
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from ktransformers.errors import warn
from ktransformers.kernels.cpu import native
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.streaming import Streamer
from ktransformers.operators._gpu.setup import GpuSetup
from ktransformers.weights.slicing import SlicedMatrix

if TYPE_CHECKING:
    from ktransformers.kernels.gpu.handoff import Handoff


class GpuResources:
    def __init__(self, gpu: Gpu, cpu: native.Cpu, setup: GpuSetup) -> None:
        self.gpu, self.cpu, self.setup = gpu, cpu, setup
        self.turn = threading.RLock()  # buffers have fixed addresses, so threads take turns
        self._handoffs: dict[tuple[int, int], Handoff] = {}
        self._can_pin = True

    @cached_property
    def streamer(self) -> Streamer:
        return Streamer(self.gpu, self.setup.stream_buffer_bytes)

    def pinned(self, matrix: SlicedMatrix) -> list[torch.Tensor]:
        """Its bytes, locked where they are so that the GPU can fetch them at full speed."""
        in_ram = matrix.bytes()
        if self._can_pin and not all(map(self.gpu.pin, in_ram)):
            self._can_pin = False
            warn("the driver cannot lock all the experts in RAM, so long prompts will be streamed more slowly.")
        return in_ram

    def handoff(self, hidden_size: int, top_k: int) -> "Handoff":
        from ktransformers.kernels.gpu.handoff import open_handoff

        if (shape := (hidden_size, top_k)) not in self._handoffs:
            self._handoffs[shape] = open_handoff(self.gpu, self.cpu, *shape, self.setup.chunk_tokens)
        return self._handoffs[shape]

    def __deepcopy__(self, memo: dict[int, Any]) -> "GpuResources":
        return self
