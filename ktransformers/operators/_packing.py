"""What the linear, embedding and experts operators share: packed weights, and the choice of an op to run them."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from ktransformers.errors import InputError, KTransformersError
from ktransformers.kernels.cpu import needs_gradient
from ktransformers.kernels.devices import CPU, gpu_at
from ktransformers.operators.base_operator import BaseInjectedModule, OperatorPlan, PlanRequest
from ktransformers.runtime.gpu_resources import GpuExperts, GpuResources
from ktransformers.weights.loader import Checkpoint
from ktransformers.weights.packed import PackedMatrix, ShuffledMatrix
from ktransformers.weights.tensor import LazyTensor

if TYPE_CHECKING:
    from ktransformers.kernels.gpu.matrix import GpuMatrix

READ_ONLY = "packed weights are read-only. A rule with `class: default` keeps a module dense."


class ReadOnly(torch.Tensor):
    """A tensor without storage. Its views are read-only too, because a write to one would be lost."""

    _read: Callable[[], torch.Tensor]

    def __new__(cls, like: torch.Tensor, read: Callable[[], torch.Tensor], device: torch.device = CPU) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        tensor._read = read
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) >= 2 and isinstance(args[1], PackedWeight | GpuWeight):
            if func is functional.linear:
                return args[1].linear(args[0], *args[2:], **kwargs)
            if func is functional.embedding and isinstance(args[1], PackedWeight) and kwargs.get("max_norm") is None:
                return args[1].embedding(args[0])
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            return func(args[0]._read(), *args[1:], **kwargs)
        if getattr(func, "__self__", None) is torch.Tensor.data and func.__name__ == "__set__":
            raise KTransformersError(READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is torch.ops.aten.detach.default:
            return ReadOnly(args[0], args[0]._read, args[0].device)
        written = tree_leaves((args[0], kwargs.get("out"))) if func._schema.is_mutable else []
        if any(isinstance(tensor, ReadOnly) for tensor in written):
            raise KTransformersError(READ_ONLY)
        was_inference = func.is_view and args[0].is_inference()
        args, kwargs = tree_map_only(ReadOnly, lambda tensor: tensor._read(), (args, kwargs))
        result = func(*args, **kwargs)
        if not func.is_view:
            return result
        with torch.inference_mode(was_inference):  # a view must be of the same kind as its base
            return tree_map_only(torch.Tensor, lambda view: ReadOnly(view, lambda: view, view.device), result)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReadOnly":
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._read())


class PackedWeight(ReadOnly):
    """Looks like the fp32 weights. `linear` and `embedding` use the kernels; anything else dequantizes them."""

    matrix: PackedMatrix | ShuffledMatrix
    _product: Callable[[torch.Tensor], torch.Tensor]

    def __new__(cls, matrix: PackedMatrix | ShuffledMatrix, native: bool = True) -> Any:
        like = torch.empty(matrix.rows, matrix.columns, dtype=torch.float32, device="meta")
        weight = super().__new__(cls, like, matrix.dequantize)
        weight.matrix = matrix
        weight._product = matrix.linear if native else matrix.linear_in_torch
        return weight

    def mixed_parts(self) -> list["PackedWeight"]:
        """The weights as their file has them, if they are several that differ in type."""
        return [PackedWeight(part) for part in self.matrix.parts] if isinstance(self.matrix, ShuffledMatrix) else []

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self._product(x) if bias is None else self._product(x).add_(bias)

    def embedding(self, ids: torch.Tensor) -> torch.Tensor:
        if ids.dtype not in (torch.int64, torch.int32):
            raise InputError(f"token ids must be integers, not {ids.dtype}.")
        try:
            return self.matrix.dequantize(ids)
        except IndexError:
            outside = ids[(ids < 0) | (ids >= self.matrix.rows)][0]
            raise InputError(f"token id {outside} is outside the vocabulary of {self.matrix.rows}.") from None

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.matrix.type.name}, {list(self.shape)})"


class GpuWeight(ReadOnly):
    """The same for a linear layer on a GPU, where it looks like the bf16 weights."""

    matrix: "GpuMatrix"

    def __new__(cls, matrix: "GpuMatrix") -> Any:
        like = torch.empty(matrix.rows, matrix.columns, dtype=torch.bfloat16, device="meta")
        weight = super().__new__(cls, like, matrix.dequantize, matrix.data.device)
        weight.matrix = matrix
        return weight

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if needs_gradient(x) or (bias is not None and needs_gradient(bias)):
            return functional.linear(x, self.matrix.dequantize(x.dtype), bias)
        return self.matrix.linear(x, bias)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GpuWeight({list(self.shape)}, {self.device})"


class GroupedWeight(ReadOnly):
    """Of a linear layer that multiplies each group of its inputs by its own run of rows. It has a matrix for each."""

    matrix: "PackedMatrix | GpuMatrix"
    _product: Callable[[torch.Tensor], torch.Tensor]  # from [groups, tokens, columns] to [groups, tokens, rows]

    @classmethod
    def in_ram(cls, matrix: PackedMatrix, native: bool) -> "GroupedWeight":
        groups = range(matrix.count)
        like = torch.empty(matrix.count * matrix.rows, matrix.columns, dtype=torch.float32, device="meta")
        weight = cls(like, lambda: torch.cat([matrix.dequantize(index=group) for group in groups]))
        weight.matrix = matrix
        weight._product = matrix.linear_each if native else matrix.linear_each_in_torch
        return weight

    @classmethod
    def on_gpu(cls, matrix: "GpuMatrix") -> "GroupedWeight":
        groups = [GpuWeight(type(matrix)(matrix.multiplier, data)) for data in matrix.data]
        like = torch.empty(len(groups) * matrix.rows, matrix.columns, dtype=torch.bfloat16, device="meta")
        weight = cls(like, lambda: torch.cat([group._read() for group in groups]), matrix.data.device)
        weight.matrix = matrix
        weight._product = lambda x: torch.stack([group.linear(part) for group, part in zip(groups, x, strict=True)])
        return weight

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """From [..., groups, columns] to [..., groups, rows]. Like the stock module, it ignores the bias."""
        by_group = self._product(x.reshape(-1, *x.shape[-2:]).transpose(0, 1))
        return by_group.transpose(0, 1).reshape(*x.shape[:-1], self.matrix.rows)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GroupedWeight({list(self.shape)}, {self.device})"


class PackingOperator(BaseInjectedModule):
    """On the CPU, both ops hold the weights packed. On a GPU, the torch op is the stock module on dense weights."""

    _native_op: ClassVar[str]
    _torch_op: ClassVar[str]
    _gpu_ops: ClassVar[tuple[str, ...]] = ()  # on the CPU, they stand for the native op
    _prefers_cpu: ClassVar[bool]  # where `auto` puts it when the rule names no op

    def __init__(self, *args: Any, generate_op: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._named_op = generate_op
        self.generate_op = generate_op or self._torch_op
        if self.generate_device == "cpu" and generate_op in (None, *self._gpu_ops):
            self.generate_op = self._native_op
        self._resources: GpuResources | None = None
        self._gpu_experts = GpuExperts()

    def load(self) -> None:
        if self.generate_device == "cpu" or self.generate_op in self._gpu_ops:
            self._pack(self._matrices(self.key, self.orig_module, self.gguf_loader.checkpoint))
        super().load()

    def _apply_plan(self, op: str | None, resources: GpuResources | None, gpu_experts: GpuExperts) -> None:
        self._resources, self._gpu_experts = resources, gpu_experts
        if self.generate_device != "cpu" and op:
            self.generate_op = op

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(getattr(self, name, None), ReadOnly):
            raise KTransformersError(READ_ONLY)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"{self.generate_op} on {self.generate_device}"

    @classmethod
    @abstractmethod
    def _matrices(cls, key: str, module: nn.Module, checkpoint: Checkpoint) -> dict[str, list[LazyTensor]]:
        """The matrices to pack, by the parameter that they come from."""

    @abstractmethod
    def _pack(self, matrices: dict[str, list[LazyTensor]]) -> None:
        """Packs them, and takes those parameters from the original module."""

    @classmethod
    def _plan(cls, request: PlanRequest) -> OperatorPlan:
        device, op = super()._plan(request).device, request.kwargs.get("generate_op")
        if request.device_is_auto and (op == cls._native_op or (op is None and cls._prefers_cpu)):
            device = CPU
        if device == CPU:
            op = cls._torch_op if op == cls._torch_op else cls._native_op
            matrices = cls._matrices(request.key, request.module, request.checkpoint)
            return OperatorPlan(device, op, matrices, is_native=op == cls._native_op)
        if op == cls._native_op:
            others = " or ".join((*cls._gpu_ops, cls._torch_op))
            raise KTransformersError(f"{op} runs on the CPU, not on {device}. There, use {others}.")
        if (obstacle := gpu_at(device).obstacle) and op in cls._gpu_ops:
            raise KTransformersError(f"{op} cannot run on {gpu_at(device).name}: {obstacle}.")
        on_gpu = None if obstacle or op == cls._torch_op else cls._plan_gpu_op(request, op)
        return on_gpu or OperatorPlan(device, cls._torch_op)

    @classmethod
    def _plan_gpu_op(cls, request: PlanRequest, named: str | None) -> OperatorPlan | None:
        """None if the weights are better dense."""
        return None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        if self.generate_device == "cpu":
            refuse_conversion(fn, torch.empty(0, dtype=torch.float32, device=CPU))
        return super()._apply(fn, recurse)


def usable_gpu(device: torch.device | None) -> torch.device | None:
    """The device, if it is a GPU that our kernels run on."""
    return None if device is None or device == CPU or gpu_at(device).obstacle else device


def refuse_conversion(convert: Callable[[torch.Tensor], torch.Tensor], sample: torch.Tensor) -> None:
    """Lets `.to()`, `.half()` and their kin through only if they would change nothing."""
    advice = "The rules and the `device` and `quantize` options set both when the model is loaded."
    try:
        result = convert(sample)
    except (AssertionError, RuntimeError) as error:  # torch's ways to say that a device is missing
        raise KTransformersError(f"an optimized model cannot be moved or cast. {advice}") from error
    if (result.device, result.dtype) != (sample.device, sample.dtype):
        raise KTransformersError(
            f"an optimized model cannot go from {sample.dtype} on {sample.device} to {result.dtype} on "
            f"{result.device}. {advice}"
        )
