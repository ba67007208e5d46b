"""What the linear, embedding and experts operators share: a native op on the CPU, and a torch op anywhere."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from ktransformers.errors import KTransformersError
from ktransformers.kernels.devices import CPU
from ktransformers.operators._packed_weight import READ_ONLY, PackedWeight
from ktransformers.operators._planning import Answer, Request
from ktransformers.operators.base_operator import BaseInjectedModule
from ktransformers.weights.checkpoint import Checkpoint
from ktransformers.weights.tensor import LazyTensor


class PackingOperator(BaseInjectedModule):
    """On the CPU, both ops hold the weights packed. Elsewhere the stock module runs on dense weights."""

    _replaces: ClassVar[type]
    _replaces_in_words: ClassVar[str]
    _native_op: ClassVar[str]
    _torch_op: ClassVar[str]
    _prefers_cpu: ClassVar[bool]  # where `auto` puts it when the rule names no op

    def __init__(self, *args: Any, generate_op: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.generate_op = generate_op or self._default_op(torch.device(self.generate_device))

    def load(self) -> None:
        if self.generate_device == str(CPU):
            self._pack(self._matrices(self.key, self.orig_module, self.gguf_loader.checkpoint))
        super().load()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(getattr(self, name, None), PackedWeight):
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
        op = op or cls._default_op(device)
        if device == CPU:
            return Answer(device, op, cls._matrices(request.key, request.module, request.checkpoint))
        if op == cls._native_op:
            raise KTransformersError(f"{op} runs on the CPU, not on {device}. There, use {cls._torch_op}.")
        return Answer(device, op)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        if self.generate_device == str(CPU):
            refuse_conversion(fn, torch.empty(0, dtype=torch.float32, device=CPU))
        return super()._apply(fn, recurse)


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
