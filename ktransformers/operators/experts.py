"""The routed experts of a MoE layer."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
import torch
from torch import nn

from ktransformers.errors import KTransformersError
from ktransformers.kernels.devices import CPU
from ktransformers.operators._packing import PackingOperator, usable_gpu
from ktransformers.operators.base_operator import OperatorPlan, PackedExperts, PlanRequest
from ktransformers.runtime.experts.backend import ExpertsBackend, StockModuleExperts, identify_gating
from ktransformers.runtime.experts.cpu import CpuExperts, FusedCpuExperts, cpu_backend, pack_experts
from ktransformers.runtime.gpu_resources import GpuResources
from ktransformers.weights import views
from ktransformers.weights.loader import Checkpoint
from ktransformers.weights.packed import SlicedMatrix
from ktransformers.weights.tensor import LazyTensor

__all__ = ["KTransformersExperts", "StockExperts"]

_Op = Literal["KExpertsCPU", "KExpertsMarlin", "KExpertsTorch"] | None
_LLAMA4_EXPERTS = "transformers.models.llama4.modeling_llama4.Llama4TextExperts"
_STEP_EXPERTS = "transformers.models.step3p7.modeling_step3p7.Step3p7Experts"


@runtime_checkable
class CommonExperts(Protocol):
    """transformers' common experts interface."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    is_concatenated: bool


class _WithFlags:
    """A module that is older than that interface, with its flags."""

    has_gate, has_bias, is_transposed, is_concatenated = True, False, False, True

    def __init__(self, module: nn.Module) -> None:
        vars(self).update(vars(module), _module=module)  # `identify_gating` looks through them for limits

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self._module(*inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_module"), name)


class _Llama4Experts(_WithFlags):
    is_transposed = True

    def _apply_gate(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.chunk(2, -1)
        return self.act_fn(gate) * up


def common_interface(module: Any) -> Any:
    """What tells the layout and the activation of a `StockExperts`."""
    path = class_path(type(module))
    if path == _STEP_EXPERTS and not isinstance(module, CommonExperts):  # in transformers 5.17
        return _WithFlags(module)
    return _Llama4Experts(module) if path == _LLAMA4_EXPERTS else module


def class_path(kind: type) -> str:
    """Stock classes are known by name, so that no model has to be imported."""
    return f"{kind.__module__}.{kind.__qualname__}"


class _MatchesExperts(type):
    def __instancecheck__(cls, module: object) -> bool:
        return isinstance(common_interface(module), CommonExperts)


class StockExperts(metaclass=_MatchesExperts):
    """As a rule's `match.class`, this matches any module on transformers' common experts interface, and Llama 4's."""


def count_experts(model: nn.Module) -> dict[str, int]:
    """The number in each experts module, by its key. `model` is the stock one, before a plan acts."""
    keys = [key for key, module in model.named_modules() if isinstance(module, StockExperts)]
    return {key: len(model.get_parameter(f"{key}.down_proj")) for key in keys}


class KTransformersExperts(PackingOperator):
    """Replaces any `StockExperts`; the router stays stock. `prefill_op` is accepted, and `generate_op` serves both."""

    _replaces = StockExperts
    _replaces_in_words = "modules on transformers' common experts interface, such as `mlp.experts`, and Llama 4's"
    _native_op = "KExpertsCPU"
    _torch_op = "KExpertsTorch"
    _gpu_ops = ("KExpertsMarlin",)
    _prefers_cpu = True

    def __init__(self, *args: Any, generate_op: _Op = None, prefill_op: _Op = None, **kwargs: Any) -> None:
        super().__init__(*args, generate_op=generate_op, **kwargs)
        self.backend: ExpertsBackend = StockModuleExperts(common_interface(self.orig_module))  # until they are packed
        self.cpu_experts: CpuExperts | None = None  # if they are packed in RAM

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor | None = None,
        top_k_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if top_k_index is not None and top_k_weights is not None:
            return self.backend(hidden_states, top_k_index, top_k_weights)
        # Llama 4's stock block passes every token for each expert in turn, as zeros if it has not chosen that one.
        if not self.is_packed:
            return self.orig_module(hidden_states)
        rows = hidden_states.any(-1).nonzero()[:, 0]
        ids = rows[:, None] * self.backend.count // len(hidden_states)
        results = self(hidden_states[rows], ids, torch.ones_like(ids, dtype=torch.float32))
        return torch.zeros_like(hidden_states).index_copy(0, rows, results)

    @property
    def is_packed(self) -> bool:
        return not isinstance(self.backend, StockModuleExperts)

    @property
    def is_hybrid(self) -> bool:
        """Whether it has experts in RAM that work for a GPU."""
        return self.cpu_experts not in (None, self.backend)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", {len(self._gpu_experts.ids)} on the GPU" if self.is_hybrid else "")

    @classmethod
    def _plan(cls, request: PlanRequest) -> OperatorPlan:
        plan = super()._plan(request)
        if not plan.packed:
            return plan
        if plan.op == cls._native_op and identify_gating(common_interface(request.module)):
            plan = replace(plan, gpu=usable_gpu(request.prefill_device) or usable_gpu(request.caller))
        count, is_op_named = len(request.module.get_parameter("down_proj")), bool(request.kwargs.get("generate_op"))
        matrices = partial(cls._projections, request.key, request.module)
        return replace(plan, experts=PackedExperts(count, matrices, cls._gpu_ops[0], is_op_named))

    @classmethod
    def _plan_gpu_op(cls, request: PlanRequest, named: str | None) -> OperatorPlan | None:
        if identify_gating(common_interface(request.module)):
            matrices = cls._matrices(request.key, request.module, request.checkpoint)
            return OperatorPlan(request.device, cls._gpu_ops[0], matrices, is_native=True)
        if named:
            raise KTransformersError(f"{named} has no kernel for the activation of {request.key}. Use {cls._torch_op}.")
        return None

    @classmethod
    def _matrices(cls, key: str, module: Any, checkpoint: Checkpoint) -> dict[str, list[LazyTensor]]:
        matrices, module = {}, common_interface(module)
        for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
            tensor = checkpoint.tensors[f"{key}.{name}"]
            tensor = views.transpose(tensor) if module.is_transposed else tensor
            fused = name == "gate_up_proj"
            parts = views.split_in_two(tensor, interleaved=not module.is_concatenated) if fused else (tensor,)
            if isinstance(tensor, views.Interleaved):
                parts = tensor.parts  # each in its own type, and read once
            if name == "down_proj" and tensor.is_reordered and module.has_bias:
                parts = (views.Widened(tensor),)  # the biases of gate and up would not follow its order
            matrices[name] = [checkpoint.for_kernel(part) for part in parts]
        return matrices

    @classmethod
    def _projections(cls, key: str, module: nn.Module, checkpoint: Checkpoint) -> list[LazyTensor]:
        """Gate, if there is one, up and down."""
        return list(chain(*cls._matrices(key, module, checkpoint).values()))

    def _pack(self, matrices: dict[str, list[LazyTensor]]) -> None:
        module, loader = self.orig_module, self.gguf_loader
        packed = pack_experts(loader.checkpoint.cpu, chain(*matrices.values()), loader.progress)
        for name in matrices:
            delattr(module, name)
        loader.fill(module, self.key, CPU)  # the biases
        experts = cpu_backend(common_interface(module), packed, self.generate_op != self._torch_op)
        self.backend = self.cpu_experts = experts
        if self._resources and isinstance(experts, FusedCpuExperts):
            self._share_with_gpu(self._resources, experts)

    def _share_with_gpu(self, resources: GpuResources, experts: FusedCpuExperts) -> None:
        from ktransformers.runtime.experts.hybrid import HybridExperts  # it imports Triton

        def can_run(matrices: list[SlicedMatrix]) -> bool:
            types, is_required = self.gguf_loader.gpu_types, self._named_op in self._gpu_ops
            return all(types.can_run(resources.gpu, matrix.parts[0], is_required) for matrix in matrices)

        planned, matrices, matrix_ids = self._gpu_experts, experts.matrices, list(range(experts.count))
        is_streamed = planned.is_streamed and can_run(matrices)
        self.backend = hybrid = HybridExperts(resources, experts, is_streamed, self.key, planned.cpu_share)
        if not planned.ids:
            return
        if planned.source:
            matrix_ids, projections = sorted(planned.ids), self._projections(self.key, self.orig_module, planned.source)
            selected = (_select_experts(each, matrix_ids) for each in projections)
            matrices = pack_experts(self.gguf_loader.checkpoint.cpu, selected, self.gguf_loader.progress)
        if can_run(matrices):
            hybrid.load_gpu_experts(planned.ids, matrices, matrix_ids)
            if len(planned.ids) == experts.count:
                self.cpu_experts = None


def _select_experts(tensor: LazyTensor, experts: list[int]) -> LazyTensor:
    height, ids = tensor.shape[1], np.array(experts)
    return views.Selected(tensor, (len(ids), *tensor.shape[1:]), lambda row: ids[row // height] * height + row % height)
