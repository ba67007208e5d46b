"""What the plan gives a model on one GPU, and what all its operators share there."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ktransformers.errors import format_bytes
from ktransformers.kernels.cpu import native
from ktransformers.kernels.gpu import break_even
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.streaming import Streamer, copy_rate
from ktransformers.weights.loader import Checkpoint
from ktransformers.weights.packed import PackedMatrix

if TYPE_CHECKING:
    from ktransformers.kernels.gpu.handoff import Handoff, Signalling

GRAPH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # a decode step's tokens are padded to the next of these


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


@dataclass
class Calibration:
    """What loading has measured and chosen for one GPU. None stands for what it had no need of."""

    handoff: str | None = None
    handoff_microseconds: dict[str, float] = field(default_factory=dict)  # a layer, of each way that was timed
    mailbox_tokens: int | None = None
    are_experts_pinned: bool = False
    copy_rate: float | None = None  # bytes a second, from the experts' own memory
    prefill_thresholds: dict[str, int] = field(default_factory=dict)  # by module; 0 for never

    def __str__(self) -> str:
        timings = ", ".join(f"{way} {time:.0f} us" for way, time in self.handoff_microseconds.items())
        parts = [f"hand-off by {self.handoff}" + (timings and f" (a layer: {timings})")] if self.handoff else []
        if self.copy_rate:
            parts.append(f"experts are copied at {format_bytes(self.copy_rate)}/s")
        if streamed := sorted(filter(None, self.prefill_thresholds.values())):
            lengths = " to ".join(f"{each:,}" for each in dict.fromkeys((streamed[0], streamed[-1])))
            count = f"{len(streamed)} of {len(self.prefill_thresholds)} modules"
            pinned = ", from pinned RAM" if self.are_experts_pinned else ""
            parts.append(f"{count} are streamed for {lengths} tokens or more{pinned}")
        elif self.prefill_thresholds:
            parts.append("nothing is streamed")
        return "; ".join(parts) or "nothing is shared with the CPU"


def calibrations(model: torch.nn.Module) -> dict[str, Calibration]:
    """Those of a loaded model's GPUs, by device name."""
    return getattr(model, "gpu_calibrations", {})


class GpuResources:
    def __init__(
        self, gpu: Gpu, cpu: native.Cpu, setup: GpuSetup, broken_signallings: Mapping[str, str] | None = None
    ) -> None:
        """`broken_signallings` are known to fail or hang on this GPU, each for the reason given."""
        self.gpu, self.cpu, self.setup = gpu, cpu, setup
        self.calibration = Calibration()
        self.turn = threading.RLock()  # buffers have fixed addresses, so threads take turns
        self._broken_signallings = broken_signallings or {}
        self._handoffs: dict[tuple[int, int], Handoff] = {}
        self._linear_thresholds: dict[Hashable, int] = {}

    @cached_property
    def streamer(self) -> Streamer:
        return Streamer(self.gpu, self.setup.stream_buffer_bytes)

    @cached_property
    def signalling(self) -> "Signalling":
        from ktransformers.kernels.gpu.handoff import choose_signalling  # it imports Triton

        chosen, seconds = choose_signalling(self.gpu, self.cpu, self.setup.handoff, self._broken_signallings)
        self.calibration.handoff = chosen
        self.calibration.handoff_microseconds = {way: round(time * 1e6, 1) for way, time in seconds.items()}
        return chosen

    def handoff(self, hidden_size: int, top_k: int) -> "Handoff":
        from ktransformers.kernels.gpu.handoff import Handoff

        if (shape := (hidden_size, top_k)) not in self._handoffs:
            self._handoffs[shape] = Handoff(self.gpu, self.cpu, *shape, self.setup.chunk_tokens, self.signalling)
            self.calibration.mailbox_tokens = min(handoff.max_tokens for handoff in self._handoffs.values())
        return self._handoffs[shape]

    def linear_threshold(self, matrix: PackedMatrix) -> int:
        """From how many tokens it pays to copy a linear layer's weights from pageable RAM. 0 is never."""
        if self.setup.prefill_threshold is not None:
            return self.setup.prefill_threshold

        def work_for(tokens: int) -> Callable[[], object]:
            inputs = np.random.default_rng(0).standard_normal((tokens, matrix.columns), np.float32)
            return partial(self.cpu.linear, matrix.native, 0, inputs)

        if (kind := (matrix.type.name, matrix.rows, matrix.columns)) not in self._linear_thresholds:
            panels = matrix.bytes().view(-(-matrix.rows // 16), 1, -1)
            rate, token_bytes = copy_rate(self.gpu, [panels], range(len(panels))), 2 * (matrix.rows + matrix.columns)
            costs = break_even.Costs(panels.nbytes, token_bytes, break_even.timed_on_demand(work_for))
            self._linear_thresholds[kind] = costs.threshold(rate, self.setup.cache_tokens)
        return self._linear_thresholds[kind]

    def __deepcopy__(self, memo: dict[int, Any]) -> "GpuResources":
        return self
