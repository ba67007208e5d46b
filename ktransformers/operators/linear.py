"""Linear layers on quantized weights."""

from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn

from ktransformers.kernels.cpu import needs_gradient
from ktransformers.kernels.devices import CPU, gpu_at
from ktransformers.legacy.custom_operators import KLinearBase
from ktransformers.operators._packing import GpuWeight, GroupedWeight, PackedWeight, PackingOperator, usable_gpu
from ktransformers.operators.base_operator import OperatorPlan, PlanRequest
from ktransformers.operators.experts import class_path
from ktransformers.weights.loader import Checkpoint, upload, upload_groups
from ktransformers.weights.packed import PackedMatrix, ShuffledMatrix
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.views import Reshaped, Shuffled, in_four_bits

__all__ = ["KLinearBase", "KTransformersLinear"]

_Op = Literal["KLinearCPUInfer", "KLinearMarlin", "KLinearFP8", "KLinearTorch"] | None

# Routers that are plain linear layers. They are tiny, and rounding them would change which experts run.
ROUTER_NAMES = {"gate", "router", "wg", "shared_expert_gate"}
# Its own forward views the weight by group, which would dequantize all of it for each token.
_GROUPED_LINEAR = "transformers.models.deepseek_v4.modeling_deepseek_v4.DeepseekV4GroupedLinear"


class KTransformersLinear(PackingOperator):
    """Replaces `nn.Linear`. `prefill_op` is accepted, and `generate_op` serves prefill too."""

    _replaces = nn.Linear
    _replaces_in_words = "torch.nn.Linear"
    _native_op = "KLinearCPUInfer"
    _torch_op = "KLinearTorch"
    _gpu_ops = ("KLinearMarlin", "KLinearFP8")
    _prefers_cpu = False

    def __init__(self, *args: Any, generate_op: _Op = None, prefill_op: _Op = None, **kwargs: Any) -> None:
        super().__init__(*args, generate_op=generate_op, **kwargs)
        self._direct_weight: PackedWeight | GpuWeight | GroupedWeight | None = None
        self._prefill_threshold = 0  # the tokens from which its prefill_device computes it; 0 for never

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._resources and self.generate_device == "cpu":
            return self._forward_with_gpu_prefill(x)
        if self._direct_weight is None:
            return self.orig_module(x, *args, **kwargs)
        # Through the dicts: this runs hundreds of times a token, and nn.Module's __getattr__ is slow.
        bias = self.__dict__["_modules"]["orig_module"]._parameters["bias"]
        return self._direct_weight.linear(x, bias)

    def _forward_with_gpu_prefill(self, x: torch.Tensor) -> torch.Tensor:
        """With `prefill_device` a GPU, the weights are copied there for each long prefill."""
        assert self._resources is not None
        gpu, matrix, bias = self._resources.gpu, self.weight.matrix, self.bias
        is_long = 0 < self._prefill_threshold <= x.shape[:-1].numel()
        if is_long and not needs_gradient(x) and self.gguf_loader.gpu_types.can_run(gpu, matrix, is_required=False):
            return upload(gpu, matrix).linear(x, None if bias is None else bias.to(x))
        return self.weight.linear(x.to(CPU, torch.float32), bias).to(x)

    @classmethod
    def _plan(cls, request: PlanRequest) -> OperatorPlan:
        plan = super()._plan(request)
        if plan.device != CPU:
            return replace(plan, is_native=True)  # a GPU's program multiplies by dense weights too
        is_plain = type(request.module).forward is nn.Linear.forward and not request.is_router
        gpu = usable_gpu(request.prefill_device)
        if gpu and plan.is_native and is_plain and len(plan.packed["weight"]) == 1:
            return replace(plan, gpu=gpu, is_native=False)  # no program fetches weights from RAM
        return plan

    @classmethod
    def _plan_gpu_op(cls, request: PlanRequest, named: str | None) -> OperatorPlan | None:
        tensor, *others = cls._matrices(request.key, request.module, request.checkpoint)["weight"]
        tensor = _as_named(request.key, tensor, named)
        if others or tensor.type.is_float or request.is_router:
            return None
        op = "KLinearFP8" if tensor.type.name.startswith("FP8") else "KLinearMarlin"
        return OperatorPlan(request.device, op, {"weight": [tensor]})

    @classmethod
    def _matrices(cls, key: str, module: nn.Module, checkpoint: Checkpoint) -> dict[str, list[LazyTensor]]:
        tensor = checkpoint.tensors[f"{key}.weight"]
        parts = tensor.parts if isinstance(tensor, Shuffled) and tensor.mixes_types else [tensor]
        return {"weight": [_by_group(module, checkpoint.for_kernel(part, exact=_is_router(key))) for part in parts]}

    def _pack(self, matrices: dict[str, list[LazyTensor]]) -> None:
        on_cpu = self.generate_device == "cpu"
        weight = self._weight_in_ram(matrices["weight"]) if on_cpu else self._weight_on_gpu(*matrices["weight"])
        if weight is None:
            self.generate_op = self._torch_op
            return
        del self.orig_module.weight
        self.orig_module.weight = weight
        # Any other subclass keeps its own forward.
        if type(self.orig_module).forward is nn.Linear.forward or isinstance(weight, GroupedWeight):
            self._direct_weight = weight
        if self._resources and isinstance(weight.matrix, PackedMatrix):
            self._prefill_threshold = self._resources.linear_threshold(weight.matrix)
            self._resources.calibration.prefill_thresholds[self.key] = self._prefill_threshold

    def _weight_in_ram(self, tensors: list[LazyTensor]) -> PackedWeight | GroupedWeight:
        parts = [self.gguf_loader.packed(part) for part in tensors]
        if _is_grouped(self.orig_module):
            return GroupedWeight.in_ram(parts[0], self.generate_op == self._native_op)
        tensor = self.gguf_loader.checkpoint.tensors[f"{self.key}.weight"]
        matrix: PackedMatrix | ShuffledMatrix = parts[0]
        if isinstance(tensor, Shuffled) and tensor.mixes_types:
            matrix = ShuffledMatrix(parts, torch.from_numpy(tensor.order))
        return PackedWeight(matrix, self.generate_op == self._native_op)

    def _weight_on_gpu(self, tensor: LazyTensor) -> GpuWeight | GroupedWeight | None:
        gpu = gpu_at(torch.device(self.generate_device))
        matrix = self.gguf_loader.pack_uncached(_as_named(self.key, tensor, self._named_op))
        if not self.gguf_loader.gpu_types.can_run(gpu, matrix, is_required=self._named_op is not None):
            return None
        if _is_grouped(self.orig_module):
            return GroupedWeight.on_gpu(upload_groups(gpu, matrix))
        return GpuWeight(upload(gpu, matrix))


def _is_grouped(module: nn.Module) -> bool:
    return class_path(type(module)) == _GROUPED_LINEAR


def _by_group(module: Any, tensor: LazyTensor) -> LazyTensor:
    if not _is_grouped(module):
        return tensor
    return Reshaped(tensor, (module.n_groups, tensor.rows // module.n_groups, tensor.columns))


def _is_router(key: str) -> bool:
    return not ROUTER_NAMES.isdisjoint(key.split(".")[-2:])


def _as_named(key: str, tensor: LazyTensor, op: str | None) -> LazyTensor:
    return in_four_bits(tensor) if op == "KLinearMarlin" and not _is_router(key) else tensor
