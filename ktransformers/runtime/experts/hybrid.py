"""One layer's routed experts as a GPU sees them: some live there, and the others run on the CPU or are streamed in."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch

from ktransformers.errors import KTransformersError
from ktransformers.kernels.cpu import needs_gradient
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.experts import ExpertKernels, ExpertResults, Pieces, combine, sort_pairs
from ktransformers.kernels.gpu.handoff import Handoff
from ktransformers.kernels.gpu.inputs import Activations, InputLayout
from ktransformers.kernels.gpu.matrix import Multiplier, Segments
from ktransformers.kernels.gpu.streaming import Rows, copy_rows, row_bytes
from ktransformers.runtime.experts.backend import ExpertsBackend
from ktransformers.runtime.experts.cpu import FusedCpuExperts
from ktransformers.runtime.gpu_resources import GpuResources
from ktransformers.weights.packed import SlicedMatrix


@dataclass(frozen=True)
class PendingExperts:
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    results: torch.Tensor | None  # of the (token, expert) pairs that the GPU computes
    is_streamed: bool


class HybridExperts(ExpertsBackend):
    """Calling it takes any input. `submit` takes at most a chunk, in bf16 with int32 ids, in its handoff's session."""

    def __init__(
        self, resources: GpuResources, experts: FusedCpuExperts, is_streamed: bool, key: str, cpu_share: float | None
    ) -> None:
        super().__init__(experts.count, experts.hidden_size)
        self._resources, self._gpu, self._key = resources, resources.gpu, key
        self._on_cpu: FusedCpuExperts | None = experts
        self._gating = astuple(experts.gating)
        biases = [bias.float().contiguous().to(self._gpu.device) for bias in experts.biases]
        self._biases = biases or [None] * len(experts.matrices)

        self.gpu_ids: list[int] = []  # the GPU experts, by slot
        self._gpu_kernels: ExpertKernels | None = None
        self._gpu_matrices: list[torch.Tensor] = []
        self._expert_map = self._int_tensor([-1] * (self.count + 1))  # id -> slot; the last is "no expert"
        self._identity_map = self._int_tensor([*range(self.count), -1])
        self._cpu_ids = list(range(self.count))
        self._ids_in_order = self._int_tensor(self._cpu_ids)  # the GPU experts, then the CPU experts
        self._usage: torch.Tensor | None = None

        self.cpu_share = cpu_share  # of the (token, expert) pairs; None if all experts are used alike
        self.prefill_threshold = resources.setup.prefill_threshold or 0  # 0 for never; `calibrate` may set it
        self.streamed_bytes = [matrix.bytes() for matrix in experts.matrices] if is_streamed else []
        self._streamed_kernels = self._kernels(experts.matrices, self._cpu_ids) if is_streamed else None

    @torch.inference_mode(False)
    def load_gpu_experts(
        self, gpu_ids: Sequence[int], matrices: Sequence[SlicedMatrix], matrix_ids: Sequence[int]
    ) -> None:
        """Copies those experts to the GPU, from matrices that hold the experts `matrix_ids`."""
        self._gpu_kernels = self._kernels(matrices, matrix_ids)
        for in_ram in (matrix.bytes() for matrix in matrices):
            on_gpu = torch.empty((len(gpu_ids), row_bytes(in_ram)), dtype=torch.uint8, device=self._gpu.device)
            copy_rows(in_ram, [matrix_ids.index(expert) for expert in gpu_ids], on_gpu)
            self._gpu_matrices.append(on_gpu)
        self._gpu.synchronize()  # the matrices may be freed
        self._set_gpu_ids(list(gpu_ids))
        if not self._cpu_ids:
            self._on_cpu, self.streamed_bytes, self._streamed_kernels = None, [], None

    def __call__(self, hidden: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        if needs_gradient(hidden, topk_weights):
            if self._on_cpu:
                return self._on_cpu(hidden, topk_ids, topk_weights)
            raise KTransformersError(f"{self._key} is all on the GPU, where it gives no gradients. Use gpu_experts=0.")
        # Raising would make the host wait, so a bad id turns the logits into NaNs instead.
        is_valid = (topk_ids >= 0) & (topk_ids <= self.count)
        inputs = hidden.bfloat16(), topk_ids.where(is_valid, 0).int(), topk_weights.float().where(is_valid, torch.nan)
        out = torch.empty_like(hidden, memory_format=torch.contiguous_format)
        handoff, size = self.handoff(topk_ids.shape[1]), self._resources.setup.chunk_tokens
        with self._resources.turn, handoff.session() if handoff else nullcontext():
            for tokens in (slice(start, start + size) for start in range(0, len(hidden), size)):
                x, ids, weights = (tensor[tokens].contiguous() for tensor in inputs)
                self.wait(self.submit(x, ids, weights), out[tokens])
            self.refresh()
        return out

    def handoff(self, top_k: int) -> Handoff | None:
        """None if the CPU has no part."""
        return self._resources.handoff(self.hidden_size, top_k) if self._on_cpu else None

    @property
    def input_layouts(self) -> list[InputLayout]:
        """Those in which the GPU experts read the hidden states."""
        return [each.layout for each in self._gpu_kernels.multipliers[:-1]] if self._gpu_kernels else []

    def submit(self, hidden: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> PendingExperts:
        return self.start(Activations(hidden), topk_ids, topk_weights)

    def start(
        self,
        x: Activations,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        deferred: int = 0,
        may_stream: bool = True,
    ) -> PendingExperts:
        """Starts both sides. The GPU is free for other work until `wait` or `results`."""
        hidden = x.rows
        streams = may_stream and 0 < self.prefill_threshold <= len(hidden) and bool(self.streamed_bytes)
        if self._on_cpu and not streams:
            handoff = self._resources.handoff(self.hidden_size, topk_ids.shape[1])
            handoff.submit(self._on_cpu.native, hidden, topk_ids, topk_weights, self._expert_map[:-1], deferred)
        if not (self.gpu_ids or streams):
            return PendingExperts(topk_ids, topk_weights, None, False)

        experts, results = topk_ids.flatten(), hidden.new_empty((topk_ids.numel(), self.hidden_size))
        # Sorting lets an expert's tokens share one pass over its weights. Few tokens seldom have one in common.
        grouping = sort_pairs(experts, self.count) if streams or len(experts) > self.count else None
        if self._gpu_kernels:
            listed = self._ids_in_order[: len(self.gpu_ids)]
            segments = Segments(experts, None, listed, *grouping) if grouping else Segments(experts, self._expert_map)
            self._gpu_kernels.apply(x, self._gpu_matrices, segments, results)
        if streams and grouping and self._streamed_kernels:
            streamed = [self._stream(in_ram, experts, grouping) for in_ram in self.streamed_bytes]
            self._streamed_kernels.apply_in_pieces(x, experts, streamed, results)
            if self._resources.setup.refreshes_experts:
                self._usage = grouping[0].diff() + (0 if self._usage is None else self._usage)
        return PendingExperts(topk_ids, topk_weights, results, streams)

    def wait(self, pending: PendingExperts, out: torch.Tensor | None = None) -> torch.Tensor:
        if out is None:
            out = pending.topk_weights.new_empty((len(pending.topk_ids), self.hidden_size), dtype=torch.bfloat16)
        combine(self._gpu, self.results(pending), out)
        return out

    def results(self, pending: PendingExperts) -> ExpertResults:
        """Waits like `wait`, but leaves the sum to the next kernel."""
        handoff = None if pending.is_streamed else self.handoff(pending.topk_ids.shape[1])
        from_cpu = handoff.wait() if handoff else None
        expert_map = self._identity_map if pending.is_streamed else self._expert_map
        return ExpertResults.of(pending.results, pending.topk_ids, pending.topk_weights, expert_map, from_cpu)

    def refresh(self) -> None:
        """Keeps the experts that the last streamed tokens used most. All changes are in place, so graphs stay valid."""
        if self._usage is None:
            return
        usage, self._usage = self._usage.tolist(), None
        ranked = sorted(self.gpu_ids + self._cpu_ids, key=lambda expert: -usage[expert])  # GPU experts win ties
        wanted = set(ranked[: len(self.gpu_ids)])
        incoming, gpu_ids = sorted(wanted.difference(self.gpu_ids)), list(self.gpu_ids)
        try:
            for slot in (slot for slot, expert in enumerate(self.gpu_ids) if expert not in wanted):
                gpu_ids[slot] = incoming.pop()
                for in_ram, on_gpu in zip(self.streamed_bytes, self._gpu_matrices, strict=True):
                    copy_rows(in_ram, [gpu_ids[slot]], on_gpu[slot : slot + 1])
        except BaseException:  # such as Ctrl-C, which must not leave a slot with parts of two experts
            for in_ram, on_gpu in zip(self.streamed_bytes, self._gpu_matrices, strict=True):
                copy_rows(in_ram, gpu_ids, on_gpu)
            raise
        finally:
            self._set_gpu_ids(gpu_ids)

    def _stream(self, in_ram: Rows, experts: torch.Tensor, grouping: tuple[torch.Tensor, torch.Tensor]) -> Pieces:
        listed = self._ids_in_order[len(self.gpu_ids) :]
        for matrices, part in self._resources.streamer.stream(in_ram, self._cpu_ids):
            yield matrices, Segments(experts, None, listed[part], *grouping)

    def _set_gpu_ids(self, gpu_ids: list[int]) -> None:
        expert_map = np.full(self.count + 1, -1, np.int32)
        expert_map[gpu_ids] = range(len(gpu_ids))
        self.gpu_ids, self._cpu_ids = gpu_ids, np.flatnonzero(expert_map[:-1] < 0).tolist()
        self._expert_map.copy_(torch.from_numpy(expert_map))
        self._ids_in_order.copy_(self._int_tensor(gpu_ids + self._cpu_ids))

    def _kernels(self, matrices: Sequence[SlicedMatrix], matrix_ids: Sequence[int]) -> ExpertKernels:
        multipliers = [_multiplier(self._gpu, matrix, matrix_ids, self.count) for matrix in matrices]
        return ExpertKernels(multipliers, self._biases, self._gating)

    def _int_tensor(self, numbers: list[int]) -> torch.Tensor:
        with torch.inference_mode(False):  # they are changed in place, in any mode
            return torch.tensor(numbers, dtype=torch.int32, device=self._gpu.device)

    @property
    def cpu_experts(self) -> FusedCpuExperts | None:
        return self._on_cpu

    @property
    def cpu_ids(self) -> Sequence[int]:
        return self._cpu_ids

    def __deepcopy__(self, memo: dict[int, Any]) -> "HybridExperts":
        return self


def _multiplier(gpu: Gpu, matrix: SlicedMatrix, matrix_ids: Sequence[int], count: int) -> Multiplier:
    orders = None
    if matrix.orders is not None:  # the kernels look them up by id
        orders = np.zeros((count, matrix.columns), np.int32)
        orders[matrix_ids] = matrix.orders
    return Multiplier(gpu, matrix.type.name, count, matrix.rows, matrix.columns, orders)
