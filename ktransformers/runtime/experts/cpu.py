"""One layer's experts, packed in RAM, and the ways to run them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from ktransformers import machine
from ktransformers.kernels.cpu import as_array, native, needs_gradient
from ktransformers.runtime.experts.backend import ExpertsBackend
from ktransformers.runtime.experts.gating import apply_stock_gate, identify_gating
from ktransformers.weights import views
from ktransformers.weights.packed import (
    PackedMatrix,
    Progress,
    SlicedMatrix,
    column_orders,
    pack_by_columns,
    pack_by_rows,
    packed_bytes,
    slice_experts,
)
from ktransformers.weights.tensor import LazyTensor

Linear = Callable[[PackedMatrix, torch.Tensor, int], torch.Tensor]


@dataclass(frozen=True)
class ExpertSlice:
    """A range of every expert's intermediate dimension, in memory of its own."""

    inputs: Sequence[PackedMatrix]  # gate and up, or up alone
    down: PackedMatrix


def pack_slices(
    cpu: native.Cpu, inputs: Sequence[LazyTensor], down: LazyTensor, progress: Progress
) -> list[ExpertSlice]:
    if (orders := column_orders(down)) is not None:
        # The rows that feed down take on its order, and so nothing has to be permuted between them.
        sources = (orders + np.arange(len(orders))[:, None] * down.columns).ravel()
        inputs = [views.Selected(tensor, tensor.shape, sources.take) for tensor in inputs]
    slicing = slice_experts(down, cpu.nodes)
    projections = [pack_by_rows(cpu, tensor, slicing.bounds, progress, slicing.homes) for tensor in inputs]
    projections.append(pack_by_columns(cpu, down, slicing.bounds, progress, slicing.homes))
    _gather(cpu, list(chain(*projections)), sum(map(packed_bytes, (*inputs, down))))
    return [ExpertSlice(matrices[:-1], matrices[-1]) for matrices in zip(*projections, strict=True)]


def _gather(cpu: native.Cpu, matrices: Sequence[PackedMatrix], size: int) -> None:
    """Reading the weights fills a node with cached files, and Linux then takes pages from others rather than evict."""
    for index, node in enumerate(cpu.nodes):
        if (machine.available_on_node(node.id) or 0) > size:  # or moving would push other weights out to swap
            for matrix in matrices:
                cpu.gather(matrix.native, index)


def join_slices(slices: Sequence[ExpertSlice]) -> list[SlicedMatrix]:
    """Gate, up and down."""
    inputs = zip(*(piece.inputs for piece in slices), strict=True)
    down = SlicedMatrix([piece.down for piece in slices], by_columns=True)
    return [*(SlicedMatrix(parts, by_columns=False) for parts in inputs), down]


class CpuExperts(ExpertsBackend):
    """`module` is the stock module, which keeps the biases and knows the activation."""

    def __init__(self, module: Any, slices: list[ExpertSlice], count: int, use_kernels: bool) -> None:
        super().__init__(count, slices[0].down.rows)
        self.module = module
        self.slices = slices
        self._cpu = slices[0].down.cpu
        self._linear: Linear = PackedMatrix.linear if use_kernels else PackedMatrix.linear_in_torch
        self.gating = identify_gating(module) if use_kernels else None
        self.biases = [*self._input_biases(), module.down_proj_bias] if module.has_bias else []
        self.native = self._fuse()

    @property
    def matrices(self) -> list[SlicedMatrix]:
        return join_slices(self.slices)

    def submit(self, hidden: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> Any:
        return hidden, topk_ids, topk_weights

    def wait(self, pending: Any) -> torch.Tensor:
        hidden, ids, weights = pending
        if self.native is None or needs_gradient(hidden, weights):
            return self._expert_by_expert(hidden.float(), ids, weights)
        arrays = as_array(hidden), as_array(ids, torch.int64), as_array(weights)
        return torch.from_numpy(self._cpu.experts(self.native, *arrays))

    def _fuse(self) -> native.Experts | None:
        if self.gating is None:
            return None
        matrices = [(piece.inputs[0].native, piece.inputs[1].native, piece.down.native) for piece in self.slices]
        return native.Experts(matrices, native.Gating(**asdict(self.gating)), *map(as_array, self.biases))

    def _input_biases(self) -> Sequence[torch.Tensor]:
        if not self.module.has_gate:
            return [self.module.up_proj_bias]
        bias = self.module.gate_up_proj_bias
        return bias.chunk(2, -1) if self.module.is_concatenated else [bias[:, 0::2], bias[:, 1::2]]

    def _expert_by_expert(self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The reference, and the way for any activation that the kernel lacks."""
        out = torch.zeros_like(hidden)
        for expert in ids.unique().tolist():
            if expert != self.count:
                tokens, places = torch.where(ids == expert)
                out.index_add_(0, tokens, self._one_expert(expert, hidden[tokens]) * weights[tokens, places, None])
        return out

    def _one_expert(self, expert: int, x: torch.Tensor) -> torch.Tensor:
        module, slices = self.module, self.slices
        projected = [
            torch.cat([self._linear(matrix, x, expert) for matrix in matrices], dim=-1)
            for matrices in zip(*(piece.inputs for piece in slices), strict=True)
        ]
        if module.has_bias:
            projected = [values + bias[expert] for values, bias in zip(projected, self._input_biases(), strict=True)]
        activated = apply_stock_gate(module, *projected) if module.has_gate else module.act_fn(*projected)

        parts = zip(slices, activated.split([piece.down.columns for piece in slices], dim=-1), strict=True)
        out = torch.stack([self._linear(piece.down, part, expert) for piece, part in parts]).sum(0)
        if module.has_bias:
            out = out + module.down_proj_bias[expert]
        if getattr(module, "has_post_expert_norm", False):
            out = module._apply_post_expert_norm(out, torch.full((len(x),), expert))
        return out

    def __deepcopy__(self, memo: dict[int, Any]) -> "CpuExperts":
        return self  # never changed after loading
