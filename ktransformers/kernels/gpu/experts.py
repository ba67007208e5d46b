"""Routed experts on a GPU, in any weight format. A pair is one token with one of its experts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.inputs import Activations, Inputs
from ktransformers.kernels.gpu.matrix import GpuMatrix, Multiplier, Projection, Segments, multiply_gated

_COMBINED_COLUMNS = 512  # by each program

# For one projection: experts' matrices on the GPU, each with the pairs that they serve.
Pieces = Iterable[tuple[torch.Tensor, Segments]]


@dataclass(frozen=True)
class ExpertKernels:
    """All about a layer's experts but their matrices. Sequences are in the order gate (if any), up, down.

    Down has no act-order: packing gives its order to the rows of gate and up.
    """

    multipliers: Sequence[Multiplier]
    biases: Sequence[torch.Tensor | None]
    gating: tuple[float, ...]

    def apply(self, x: Activations, matrices: Sequence[torch.Tensor], segments: Segments, out: torch.Tensor) -> None:
        """Writes the rows of `out` [pairs, hidden] that those matrices serve."""
        *gate, up, down = (self._projection(index, data) for index, data in enumerate(matrices))
        activated = multiply_gated(x, gate[0] if gate else None, up, self.gating, down.matrix.layout, segments)
        down.matrix.apply(activated, down.bias, out, segments)

    def apply_in_pieces(
        self, x: Activations, experts: torch.Tensor, pieces: Sequence[Pieces], out: torch.Tensor
    ) -> None:
        """Likewise, for matrices that arrive a piece at a time. `experts` is each pair's."""

        def project(index: int, inputs: Inputs, target: torch.Tensor) -> None:
            for data, segments in pieces[index]:
                GpuMatrix(self.multipliers[index], data).apply(inputs, self.biases[index], target, segments)

        *gate_up, down = self.multipliers
        products = [x.rows.new_empty((len(experts), multiplier.rows)) for multiplier in gate_up]
        for index, multiplier in enumerate(gate_up):
            project(index, x.shuffled(multiplier.layout, experts), products[index])
        project(-1, down.layout.shuffle(products[0], products[-1], self.gating), out)

    def _projection(self, index: int, data: torch.Tensor) -> Projection:
        return Projection(GpuMatrix(self.multipliers[index], data), self.biases[index])


def sort_pairs(experts: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The `bounds` and `order` of Segments, without the host's help."""
    ranked, order = experts.sort(stable=True)
    all_ids = torch.arange(count + 1, dtype=experts.dtype, device=experts.device)
    return torch.searchsorted(ranked, all_ids, out_int32=True), order.int()


class ExpertResults(NamedTuple):
    """All that makes up the experts' weighted sum for each token. Kernels take this whole."""

    pairs: torch.Tensor | None  # [pairs, hidden], of which those count whose expert has a slot
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    expert_map: torch.Tensor
    from_cpu: torch.Tensor | None  # [tokens, hidden], already summed; it may be in pinned RAM
    TOP_K: tl.constexpr

    @classmethod
    def of(
        cls,
        pairs: torch.Tensor | None,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor,
        from_cpu: torch.Tensor | None,
    ) -> "ExpertResults":
        return cls(pairs, topk_ids, topk_weights, expert_map, from_cpu, tl.constexpr(topk_ids.shape[1]))


def combine(gpu: Gpu, results: ExpertResults, out: torch.Tensor) -> None:
    tokens, width = out.shape
    grid = tokens, triton.cdiv(width, _COMBINED_COLUMNS)
    gpu.launch(_combine_kernel, grid, results, out, width, BLOCK=_COMBINED_COLUMNS)


@triton.jit
def _combine_kernel(results: tl.tuple, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + token * width + column, weighted_sum(results, token, column, width), column < width)


@triton.jit
def weighted_sum(results: tl.tuple, token: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    total = tl.zeros(column.shape, tl.float32)
    if results.from_cpu is not None:
        total += tl.load(results.from_cpu + token * width + column, column < width, 0)
    if results.pairs is not None:
        for choice in tl.static_range(results.TOP_K):  # unrolled, so that the loads overlap
            pair = token * results.TOP_K + choice
            is_here = tl.load(results.expert_map + tl.load(results.topk_ids + pair)) >= 0
            row = tl.load(results.pairs + pair * width + column, is_here & (column < width), 0)
            total += row.to(tl.float32) * tl.load(results.topk_weights + pair, is_here, 0)
    return total
