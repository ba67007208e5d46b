"""One layer's routed experts as a GPU sees them: some live there, and the others run on the CPU or are streamed in."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.experts import ExpertKernels, combine, sort_pairs
from ktransformers.kernels.gpu.matrix import Multiplier, Segments
from ktransformers.kernels.gpu.streaming import copy_rows, row_bytes
from ktransformers.runtime.experts.backend import ExpertsBackend
from ktransformers.runtime.experts.cpu import CpuExperts
from ktransformers.runtime.experts.gating import Gating
from ktransformers.runtime.gpu_resources import GpuResources
from ktransformers.weights.packed import SlicedMatrix


@dataclass(frozen=True)
class Pending:
    ids: torch.Tensor
    weights: torch.Tensor
    results: torch.Tensor | None  # of the GPU's pairs
    is_streamed: bool


class HybridExperts(ExpertsBackend):
    def __init__(self, resources: GpuResources, experts: CpuExperts, is_streamed: bool) -> None:
        super().__init__(experts.count, experts.hidden_size)
        self._resources, self._gpu = resources, resources.gpu
        self._on_cpu = experts.native
        self._gating = astuple(experts.gating or Gating())
        self._biases = [bias.float().contiguous().to(self._gpu.device) for bias in experts.biases] or [None] * 3

        self.residents: list[int] = []  # by place
        self._resident_kernels: ExpertKernels | None = None
        self._resident_matrices: list[torch.Tensor] = []
        self._places = self._on_gpu([-1] * (self.count + 1))  # by id; the last is "no expert"
        self._all_places = self._on_gpu([*range(self.count), -1])
        self._guests = list(range(self.count))  # the others
        self._ranking = self._on_gpu(self._guests)  # residents, then guests
        self._usage: torch.Tensor | None = None

        self._in_ram = [resources.pinned(matrix) for matrix in experts.matrices] if is_streamed else []
        self._streamed_kernels = self._kernels(experts.matrices, self._guests) if is_streamed else None

    @torch.inference_mode(False)
    def keep(self, residents: Sequence[int], matrices: Sequence[SlicedMatrix], held: Sequence[int]) -> None:
        """Puts experts on the GPU, from matrices that hold those in `held`."""
        self._resident_kernels = self._kernels(matrices, held)
        for in_ram in (matrix.bytes() for matrix in matrices):
            on_gpu = torch.empty((len(residents), row_bytes(in_ram)), dtype=torch.uint8, device=self._gpu.device)
            copy_rows(in_ram, [held.index(expert) for expert in residents], on_gpu)
            self._resident_matrices.append(on_gpu)
        self._gpu.synchronize()  # the matrices may be freed
        self._set_residents(list(residents))
        if not self._guests:
            self._on_cpu, self._in_ram, self._streamed_kernels = None, [], None

    def __call__(self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """As the stock module is called."""
        is_valid = (ids >= 0) & (ids <= self.count)  # raising would need the host, so the logits are spoilt instead
        inputs = hidden.bfloat16(), ids.where(is_valid, 0).int(), weights.float().where(is_valid, torch.nan)
        out = torch.empty_like(hidden, memory_format=torch.contiguous_format)
        chunks = -(-len(hidden) // self._resources.setup.chunk_tokens)
        with self._resources.turn, self.session(ids.shape[1]):
            for chunk in range(chunks):
                tokens = slice(len(hidden) * chunk // chunks, len(hidden) * (chunk + 1) // chunks)
                x, chosen, shares = (tensor[tokens].contiguous() for tensor in inputs)
                self.wait(self.submit(x, chosen, shares), out[tokens])
            self.refresh()
        return out

    def handoff(self, top_k: int) -> Any:
        """None if the CPU has no part."""
        return self._on_cpu and self._resources.handoff(self.hidden_size, top_k)

    def session(self, top_k: int) -> AbstractContextManager[None]:
        return self.handoff(top_k).session() if self._on_cpu else nullcontext()

    def submit(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, deferred: int = 0, may_stream: bool = True
    ) -> Pending:
        """Starts both sides. The GPU is free for other work until `wait`."""
        streams = may_stream and bool(self._in_ram) and len(hidden) >= self._resources.setup.prefill_threshold
        if self._on_cpu and not streams:
            self.handoff(ids.shape[1]).submit(self._on_cpu, hidden, ids, weights, self._places[:-1], deferred)
        if not (self.residents or streams):
            return Pending(ids, weights, None, False)

        experts, results = ids.flatten(), hidden.new_empty((ids.numel(), self.hidden_size))
        # Sorting lets an expert's tokens share one reading of its weights. Few tokens seldom have one in common.
        grouping = sort_pairs(experts, self.count) if streams or len(experts) > self.count else None
        if self._resident_kernels:
            listed = self._ranking[: len(self.residents)]
            segments = Segments(listed, None, *grouping) if grouping else Segments(experts, self._places)
            pieces = [[(matrices, segments)] for matrices in self._resident_matrices]
            self._resident_kernels.apply(hidden, experts, pieces.__getitem__, results)
        if streams and grouping and self._streamed_kernels:
            self._streamed_kernels.apply(hidden, experts, partial(self._stream, grouping), results)
            if self._resources.setup.refreshes_experts:
                self._usage = grouping[0].diff() + (0 if self._usage is None else self._usage)
        return Pending(ids, weights, results, streams)

    def wait(self, pending: Pending, out: torch.Tensor) -> None:
        rest = self.handoff(pending.ids.shape[1]).wait() if self._on_cpu and not pending.is_streamed else None
        places = self._all_places if pending.is_streamed else self._places
        combine(self._gpu, pending.results, pending.ids, pending.weights, places, rest, out)

    def refresh(self) -> None:
        """Keeps the experts that the last streamed tokens used most. All changes are in place, so graphs stay valid."""
        if self._usage is None:
            return
        usage, self._usage = self._usage.tolist(), None
        ranked = sorted(self.residents + self._guests, key=lambda expert: -usage[expert])  # residents win ties
        wanted = set(ranked[: len(self.residents)])
        newcomers, residents = sorted(wanted.difference(self.residents)), list(self.residents)
        try:
            for place in (place for place, expert in enumerate(self.residents) if expert not in wanted):
                residents[place] = newcomers.pop()
                for in_ram, on_gpu in zip(self._in_ram, self._resident_matrices, strict=True):
                    copy_rows(in_ram, [residents[place]], on_gpu[place : place + 1])
        except BaseException:  # such as Ctrl-C, which must not leave a place with parts of two experts
            for in_ram, on_gpu in zip(self._in_ram, self._resident_matrices, strict=True):
                copy_rows(in_ram, residents, on_gpu)
            raise
        finally:
            self._set_residents(residents)

    def _stream(
        self, grouping: tuple[torch.Tensor, torch.Tensor], projection: int
    ) -> Iterator[tuple[torch.Tensor, Segments]]:
        listed = self._ranking[len(self.residents) :]
        for matrices, part in self._resources.streamer.stream(self._in_ram[projection], self._guests):
            yield matrices, Segments(listed[part], None, *grouping)

    def _set_residents(self, residents: list[int]) -> None:
        places = np.full(self.count + 1, -1, np.int32)
        places[residents] = range(len(residents))
        self.residents, self._guests = residents, np.flatnonzero(places[:-1] < 0).tolist()
        self._places.copy_(torch.from_numpy(places))
        self._ranking.copy_(self._on_gpu(residents + self._guests))

    def _kernels(self, matrices: Sequence[SlicedMatrix], held: Sequence[int]) -> ExpertKernels:
        multipliers = [_multiplier(self._gpu, matrix, held, self.count) for matrix in matrices]
        return ExpertKernels(multipliers, self._biases, self._gating)

    def _on_gpu(self, numbers: list[int]) -> torch.Tensor:
        with torch.inference_mode(False):  # they are changed in place, in any mode
            return torch.tensor(numbers, dtype=torch.int32, device=self._gpu.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HybridExperts":
        return self


def _multiplier(gpu: Gpu, matrix: SlicedMatrix, held: Sequence[int], count: int) -> Multiplier:
    orders = None
    if matrix.orders is not None:  # the kernels look them up by id
        orders = np.zeros((count, matrix.columns), np.int32)
        orders[held] = matrix.orders
    return Multiplier(gpu, matrix.type.name, count, matrix.rows, matrix.columns, orders)
