"""One layer's experts, packed in RAM and computed by the CPU."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any

import numpy as np
import torch

from ktransformers.kernels.cpu import as_array, native, needs_gradient
from ktransformers.kernels.devices import CPU
from ktransformers.runtime.experts.backend import (
    ExpertsBackend,
    Gating,
    RoutedTokens,
    apply_stock_gate,
    identify_gating,
)
from ktransformers.weights import packed, views
from ktransformers.weights.packed import PackedMatrix, Progress, SlicedMatrix
from ktransformers.weights.tensor import LazyTensor


def pack_experts(cpu: native.Cpu, projections: Iterable[LazyTensor], progress: Progress) -> list[SlicedMatrix]:
    """Packs gate, if there is one, up and down, each in one slice for every range of the intermediate dimension."""
    *inputs, down = projections
    if (orders := packed.column_orders(down)) is not None:
        # The rows that feed down take on its order, and so nothing has to be permuted between them.
        sources = (orders + np.arange(len(orders))[:, None] * down.columns).ravel()
        inputs = [views.Selected(tensor, tensor.shape, sources.take) for tensor in inputs]
    slicing = packed.slice_experts(down, cpu.nodes)
    by_rows = [packed.pack_by_rows(cpu, tensor, slicing.bounds, progress, slicing.node_bounds) for tensor in inputs]
    by_columns = packed.pack_by_columns(cpu, down, slicing.bounds, progress, slicing.node_bounds)
    return [*(SlicedMatrix(parts, by_columns=False) for parts in by_rows), SlicedMatrix(by_columns, by_columns=True)]


class CpuExperts(ExpertsBackend):
    """Runs one expert after another in torch. This is the reference, gives gradients, and takes any activation.

    `module` is the stock module, which keeps the biases and knows the activation.
    """

    def __init__(self, module: Any, matrices: list[SlicedMatrix], use_kernels: bool) -> None:
        super().__init__(matrices[-1].parts[0].count, matrices[-1].rows)
        self.matrices = matrices
        self._module = module
        self._linear = PackedMatrix.linear if use_kernels else PackedMatrix.linear_in_torch

    def wait(self, pending: RoutedTokens) -> torch.Tensor:
        hidden = pending[0]
        if hidden.is_cpu:
            return self._compute(*pending)
        return self._compute(*(tensor.to(CPU) for tensor in pending)).to(hidden)

    def dequantize(self, parameter: str, expert: int) -> torch.Tensor:
        """One expert's part of the stock module's parameter of that name, in the stock layout."""
        *inputs, down = self.matrices
        if parameter == "down_proj":
            values = torch.cat([part.dequantize(index=expert) for part in down.parts], dim=1)
        else:
            halves = [torch.cat([part.dequantize(index=expert) for part in half.parts]) for half in inputs]
            values = torch.stack(halves, dim=0 if self._module.is_concatenated else 1).flatten(0, 1)
        return values.T if self._module.is_transposed else values

    def withhold_from_forks(self) -> None:
        """For pinned experts, which a fork would copy. In a forked child, using them then raises."""
        for part in chain.from_iterable(matrix.parts for matrix in self.matrices):
            part.native.withhold_from_forks()

    def _compute(self, hidden: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        hidden = hidden.float()
        out = torch.zeros_like(hidden)
        for expert in topk_ids.unique().tolist():
            if expert != self.count:
                tokens, ranks = torch.where(topk_ids == expert)
                out.index_add_(0, tokens, self._one_expert(expert, hidden[tokens]) * topk_weights[tokens, ranks, None])
        return out

    def _one_expert(self, expert: int, x: torch.Tensor) -> torch.Tensor:
        module, (*inputs, down) = self._module, self.matrices
        projected = [torch.cat([self._linear(part, x, expert) for part in each.parts], dim=-1) for each in inputs]
        if module.has_bias:
            projected = [values + bias[expert] for values, bias in zip(projected, self._input_biases(), strict=True)]
        activated = apply_stock_gate(module, *projected) if module.has_gate else module.act_fn(*projected)

        parts = zip(down.parts, activated.split([part.columns for part in down.parts], dim=-1), strict=True)
        out = torch.stack([self._linear(part, values, expert) for part, values in parts]).sum(0)
        if module.has_bias:
            out = out + module.down_proj_bias[expert]
        if getattr(module, "has_post_expert_norm", False):
            out = module._apply_post_expert_norm(out, torch.full((len(x),), expert))
        return out

    def _input_biases(self) -> Sequence[torch.Tensor]:
        if not self._module.has_gate:
            return [self._module.up_proj_bias]
        bias = self._module.gate_up_proj_bias
        return bias.chunk(2, -1) if self._module.is_concatenated else [bias[:, 0::2], bias[:, 1::2]]

    def __deepcopy__(self, memo: dict[int, Any]) -> "CpuExperts":
        return self  # never changed after loading


class FusedCpuExperts(CpuExperts):
    """Runs the whole layer in one native call, unless a gradient is needed."""

    native: native.Experts

    def __init__(self, module: Any, matrices: list[SlicedMatrix], gating: Gating) -> None:
        super().__init__(module, matrices, use_kernels=True)
        self.gating = gating
        self.biases = [*self._input_biases(), module.down_proj_bias] if module.has_bias else []
        parts = zip(*(matrix.parts for matrix in matrices), strict=True)
        slices = [(gate[0].native if gate else None, up.native, down.native) for *gate, up, down in parts]
        biases = dict(zip(("down_bias", "up_bias", "gate_bias"), map(as_array, self.biases[::-1]), strict=False))
        self.native = native.Experts(slices, native.Gating(**asdict(gating)), **biases)
        self._cpu = matrices[-1].parts[0].cpu

    def _compute(self, hidden: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        if needs_gradient(hidden, topk_weights):
            return super()._compute(hidden, topk_ids, topk_weights)
        arrays = as_array(hidden), as_array(topk_ids, torch.int64), as_array(topk_weights)
        return torch.from_numpy(self._cpu.experts(self.native, *arrays))


def cpu_backend(module: Any, matrices: list[SlicedMatrix], use_kernels: bool) -> CpuExperts:
    gating = identify_gating(module) if use_kernels else None
    return FusedCpuExperts(module, matrices, gating) if gating else CpuExperts(module, matrices, use_kernels)
