"""What the plan gives a model on one GPU, and what all its operators share there."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from ktransformers.errors import warn
from ktransformers.kernels.cpu import native
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.streaming import Streamer
from ktransformers.weights.loader import Checkpoint
from ktransformers.weights.packed import SlicedMatrix

if TYPE_CHECKING:
    from ktransformers.kernels.gpu.handoff import Handoff


@dataclass(frozen=True)
class GpuSetup:
    chunk_tokens: int  # in flight at a time
    cache_tokens: int
    stream_buffer_bytes: int  # of each of the two
    prefill_threshold: int | None  # None if the load is to measure it
    refreshes_experts: bool
    deferred_experts: int
    attention_backend: str
    uses_graphs: bool
    handoff: str = "auto"


@dataclass(frozen=True)
class GpuExperts:
    """The GPU's part in one layer's routed experts."""

    ids: Sequence[int] = ()  # of the experts that it holds
    is_streamed: bool = False  # the others are copied to it during a long prefill
    source: Checkpoint | None = None  # of its experts, if that is not the source of those in RAM
    cpu_share: float | None = None  # of the (token, expert) pairs, that go to the others; None if all are used alike


class GpuResources:
    def __init__(
        self, gpu: Gpu, cpu: native.Cpu, setup: GpuSetup, broken_signallings: Mapping[str, str] | None = None
    ) -> None:
        """`broken_signallings` are known to fail or hang on this GPU, each for the reason given."""
        self._broken_signallings = broken_signallings or {}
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
