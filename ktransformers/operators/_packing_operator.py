"""What the linear, embedding and experts operators share: a native op on the CPU, and a torch op anywhere."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from ktransformers.errors import KTransformersError
from ktransformers.kernels.devices import CPU
from ktransformers.kernels.gpu.device import gpu_at
from ktransformers.operators._gpu.resources import GpuResources
from ktransformers.operators._packed_weight import READ_ONLY, ReadOnly
from ktransformers.operators._planning import Answer, Assignment, Request
from ktransformers.operators.base_operator import BaseInjectedModule
from ktransformers.weights.checkpoint import Checkpoint
from ktransformers.weights.tensor import LazyTensor


class PackingOperator(BaseInjectedModule):
    """On the CPU, both ops hold the weights packed. On a GPU, the torch op is the stock module on dense weights."""

    _replaces: ClassVar[type]
    _replaces_in_words: ClassVar[str]
    _native_op: ClassVar[str]
    _torch_op: ClassVar[str]
    _gpu_ops: ClassVar[tuple[str, ...]] = ()  # on the CPU, they stand for the native op
    _prefers_cpu: ClassVar[bool]  # where `auto` puts it when the rule names no op

    def __init__(self, *args: Any, generate_op: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._named_op = generate_op
        self.generate_op = generate_op or self._default_op(torch.device(self.generate_device))
        if self.generate_device == str(CPU) and generate_op in self._gpu_ops:
            self.generate_op = self._native_op
        self._resources: GpuResources | None = None

    def load(self) -> None:
        if self.generate_device == str(CPU) or self.generate_op in self._gpu_ops:
            self._pack(self._matrices(self.key, self.orig_module, self.gguf_loader.checkpoint))
        super().load()

    def _follow(self, assignment: Assignment) -> None:
        self._resources = assignment.resources
        if self.generate_device != str(CPU) and assignment.op:
            self.generate_op = assignment.op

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
    def _default_op(cls, device: torch.device) -> str:
        return cls._native_op if device == CPU else cls._torch_op

    @classmethod
    def _plan(cls, request: Request) -> Answer:
        if not isinstance(request.module, cls._replaces):
            raise KTransformersError(
                f"{cls.__name__} cannot replace {request.key}, a {type(request.module).__name__}. "
                f"It replaces {cls._replaces_in_words}."
            )
        device, op = request.device, request.kwargs.get("generate_op")
        if request.device_is_auto and (op == cls._native_op or (op is None and cls._prefers_cpu)):
            device = CPU
        if device == CPU:
            op = cls._torch_op if op == cls._torch_op else cls._native_op
            matrices = cls._matrices(request.key, request.module, request.checkpoint)
            return Answer(device, op, matrices, gpu=cls._helping_gpu(request) if op == cls._native_op else None)
        if op == cls._native_op:
            others = " or ".join((*cls._gpu_ops, cls._torch_op))
            raise KTransformersError(f"{op} runs on the CPU, not on {device}. There, use {others}.")
        if (obstacle := gpu_at(device).obstacle) and op in cls._gpu_ops:
            raise KTransformersError(f"{op} cannot run on {gpu_at(device).name}: {obstacle}.")
        on_gpu = None if obstacle or op == cls._torch_op else cls._plan_gpu_op(request, op)
        return on_gpu or Answer(device, cls._torch_op)

    @classmethod
    def _plan_gpu_op(cls, request: Request, named: str | None) -> Answer | None:
        """None if the weights are better dense."""
        return None

    @classmethod
    def _helping_gpu(cls, request: Request) -> torch.device | None:
        return None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        if self.generate_device == str(CPU):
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
