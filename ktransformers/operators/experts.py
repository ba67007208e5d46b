"""The routed experts of a MoE layer."""

from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

import numpy as np
import torch

from ktransformers.errors import KTransformersError
from ktransformers.kernels.cpu import needs_gradient
from ktransformers.kernels.devices import CPU
from ktransformers.operators._packing import PackingOperator, usable_gpu
from ktransformers.operators.base_operator import Assignment, OperatorPlan, PlanRequest
from ktransformers.runtime.experts.backend import ExpertsBackend
from ktransformers.runtime.experts.cpu import CpuExperts, ExpertSlice, join_slices, pack_slices
from ktransformers.runtime.experts.gating import identify_gating
from ktransformers.runtime.gpu_resources import ExpertShare, GpuResources
from ktransformers.weights import views
from ktransformers.weights.checkpoint import Checkpoint
from ktransformers.weights.packed import SlicedMatrix
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.views import Interleaved

if TYPE_CHECKING:
    from ktransformers.runtime.experts.hybrid import HybridExperts

__all__ = ["KTransformersExperts", "StockExperts"]

_Op = Literal["KExpertsCPU", "KExpertsMarlin", "KExpertsTorch"] | None


@runtime_checkable
class StockExperts(Protocol):
    """As a rule's `match.class`, this matches any module on transformers' common experts interface."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    is_concatenated: bool


class KTransformersExperts(PackingOperator):
    """Replaces any `StockExperts`; the router stays stock. `prefill_op` is accepted, and `generate_op` serves both."""

    _replaces = StockExperts
    _replaces_in_words = "modules on transformers' common experts interface, such as `mlp.experts`"
    _native_op = "KExpertsCPU"
    _torch_op = "KExpertsTorch"
    _gpu_ops = ("KExpertsMarlin",)
    _prefers_cpu = True

    def __init__(self, *args: Any, generate_op: _Op = None, prefill_op: _Op = None, **kwargs: Any) -> None:
        super().__init__(*args, generate_op=generate_op, **kwargs)
        self._cpu_experts: CpuExperts | None = None
        self._hybrid: HybridExperts | None = None
        self._share = ExpertShare()

    @property
    def backend(self) -> ExpertsBackend | None:
        return self._hybrid or self._cpu_experts

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        inputs = hidden_states, top_k_index, top_k_weights
        if self._hybrid and not needs_gradient(hidden_states, top_k_weights):
            return self._hybrid(*inputs)
        if self._hybrid and not self._cpu_experts:
            raise KTransformersError(f"{self.key} is all on the GPU, where it gives no gradients. Use gpu_experts=0.")
        if not self._cpu_experts:
            return self.orig_module(*inputs)
        if hidden_states.is_cpu:
            return self._cpu_experts(*inputs)
        return self._cpu_experts(*(tensor.to(CPU) for tensor in inputs)).to(hidden_states)

    def extra_repr(self) -> str:
        beside = self._hybrid and self._resources and self._cpu_experts
        return super().extra_repr() + (f", {len(self._share.residents)} on the GPU" if beside else "")

    def _follow(self, assignment: Assignment) -> None:
        super()._follow(assignment)
        self._share = assignment.share

    @classmethod
    def _helping_gpu(cls, request: PlanRequest) -> torch.device | None:
        if identify_gating(request.module) is None:
            return None
        return usable_gpu(request.prefill_device) or usable_gpu(request.caller)

    @classmethod
    def _plan_gpu_op(cls, request: PlanRequest, named: str | None) -> OperatorPlan | None:
        if identify_gating(request.module) is not None:
            matrices = cls._matrices(request.key, request.module, request.checkpoint)
            return OperatorPlan(request.device, "KExpertsMarlin", matrices, is_native=True)
        if named:
            raise KTransformersError(f"{named} has no kernel for the activation of {request.key}. Use {cls._torch_op}.")
        return None

    @classmethod
    def _matrices(cls, key: str, module: Any, checkpoint: Checkpoint) -> dict[str, list[LazyTensor]]:
        matrices = {}
        for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
            tensor = checkpoint.tensors[f"{key}.{name}"]
            tensor = views.transpose(tensor) if module.is_transposed else tensor
            fused = name == "gate_up_proj"
            parts = views.split_in_two(tensor, interleaved=not module.is_concatenated) if fused else (tensor,)
            if isinstance(tensor, Interleaved):
                parts = tensor.parts  # each in its own type, and read once
            if name == "down_proj" and tensor.is_reordered and module.has_bias:
                parts = (views.Widened(tensor),)  # the biases of gate and up would not follow its order
            matrices[name] = [checkpoint.for_kernel(part) for part in parts]
        return matrices

    def _pack(self, matrices: dict[str, list[LazyTensor]]) -> None:
        slices = self._pack_slices(matrices)
        for name in matrices:
            delattr(self.orig_module, name)
        self.gguf_loader.fill(self.orig_module, self.key, CPU)  # the biases
        experts = CpuExperts(self.orig_module, slices, slices[0].down.count, self.generate_op != self._torch_op)
        self._cpu_experts = experts
        if self._resources and experts.native:
            self._share_with_gpu(self._resources, experts)

    def _pack_slices(self, matrices: dict[str, list[LazyTensor]]) -> list[ExpertSlice]:
        inputs, [down] = matrices.get("gate_up_proj") or matrices["up_proj"], matrices["down_proj"]
        return pack_slices(self.gguf_loader.checkpoint.cpu, inputs, down, self.gguf_loader.progress)

    def _share_with_gpu(self, resources: GpuResources, experts: CpuExperts) -> None:
        from ktransformers.runtime.experts.hybrid import HybridExperts

        def can_run(matrices: list[SlicedMatrix]) -> bool:
            types, is_required = self.gguf_loader.gpu_types, self._named_op in self._gpu_ops
            return all(types.can_run(resources.gpu, matrix.parts[0], is_required) for matrix in matrices)

        share = self._share
        self._hybrid = HybridExperts(resources, experts, share.is_streamed and can_run(experts.matrices))
        if not share.residents:
            return
        matrices, held = experts.matrices, list(range(experts.count))
        if share.source:
            held, found = sorted(share.residents), self._matrices(self.key, self.orig_module, share.source)
            slices = self._pack_slices({name: [_some(part, held) for part in found[name]] for name in found})
            matrices = join_slices(slices)
        if can_run(matrices):
            self._hybrid.keep(share.residents, matrices, held)
            if len(share.residents) == experts.count:
                self._cpu_experts = None


def _some(tensor: LazyTensor, experts: list[int]) -> LazyTensor:
    height, ids = tensor.shape[1], np.array(experts)
    return views.Selected(tensor, (len(ids), *tensor.shape[1:]), lambda row: ids[row // height] * height + row % height)
