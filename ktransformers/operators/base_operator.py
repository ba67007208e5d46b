"""The base class of every operator, ours and users' own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import PreTrainedConfig

from ktransformers.errors import KTransformersError
from ktransformers.runtime.gpu_resources import GpuExperts, GpuResources
from ktransformers.weights.loader import Checkpoint, WeightLoader, join_key
from ktransformers.weights.tensor import LazyTensor

__all__ = ["BaseInjectedModule"]


@dataclass(frozen=True)
class PlanRequest:
    """What the planner tells an operator about the module that it is to replace."""

    key: str
    module: nn.Module
    checkpoint: Checkpoint
    kwargs: dict[str, Any]  # the rule's
    device: torch.device
    device_is_auto: bool  # the operator may choose another
    caller: torch.device  # where the module's inputs come from
    prefill_device: torch.device | None  # if the rule names one
    is_router: bool  # it stays in fp32


@dataclass(frozen=True)
class PackedExperts:
    """What the planner needs in order to spread a layer's routed experts over NUMA nodes and a GPU."""

    count: int
    matrices: Callable[[Checkpoint], list[LazyTensor]]  # as they would be packed from that checkpoint; down is last
    gpu_op: str  # the op's name once all of them are on a GPU
    is_op_named: bool  # by the rule. Then none move to a GPU unless `gpu_experts` asks for it.


@dataclass(frozen=True)
class OperatorPlan:
    """What an operator will do. The planner decides by these facts, and only prints the op's name."""

    device: torch.device
    op: str | None = None
    # For each parameter of the module that is held packed, its matrices. The others are dense.
    packed: dict[str, list[LazyTensor]] = field(default_factory=dict)
    # By name, the children that the operator holds itself. Only a user's own operator takes one from it.
    children: dict[str, "OperatorPlan"] = field(default_factory=dict)
    # For an operator whose weights are in RAM: the GPU that shares its work, and on which it takes its inputs.
    gpu: torch.device | None = None
    is_native: bool = False  # a native program on the device of its inputs can do its work
    experts: PackedExperts | None = None


class BaseInjectedModule(nn.Module):
    """Stands in for `orig_module`, to which attributes and `forward` fall through.

    It is constructed by keyword on the meta device, with the rule's `kwargs`. `load()` is called once, after all
    operators are in place, and owns the weights of the whole subtree.
    """

    _replaces: ClassVar[type] = nn.Module
    _replaces_in_words: ClassVar[str]

    def __init__(
        self,
        key: str,
        gguf_loader: WeightLoader,
        config: PreTrainedConfig,
        orig_module: nn.Module,
        prefill_device: str | None = None,
        generate_device: str | None = None,
        **kwargs: Any,
    ) -> None:
        nn.Module.__init__(self)  # not the next base's, which may be a stock class that wants a config
        self.key = key
        self.gguf_loader = gguf_loader
        self.config = config
        self.device = self.generate_device = generate_device or str(gguf_loader.devices.get(key, "cpu"))
        self.prefill_device = prefill_device or self.generate_device
        self.orig_module = orig_module

    def load(self) -> None:
        """Loads the original module's weights, dequantized, and calls `load()` on the operators inside it."""
        load_subtree(self.orig_module, self.key, self.gguf_loader)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.orig_module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "orig_module" or name.startswith("__"):
                raise
            return getattr(self.orig_module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_originals(name):
            if name in self.orig_module._parameters and type(value) is torch.Tensor:
                value = nn.Parameter(value, requires_grad=False)
            setattr(self.orig_module, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_originals(name):
            delattr(self.orig_module, name)
        else:
            super().__delattr__(name)

    def _is_originals(self, name: str) -> bool:
        """Whether the name is one of the original's parameters, buffers or children."""
        original = self.__dict__.get("_modules", {}).get("orig_module")
        return original is not None and name in (original._parameters | original._buffers | original._modules)

    @classmethod
    def _plan(cls, request: PlanRequest) -> OperatorPlan:
        """Raises KTransformersError if the operator cannot replace the module."""
        refusal = f"{cls.__name__} cannot replace {request.key}, a {type(request.module).__name__}."
        if isinstance(request.module, nn.ModuleList | nn.ModuleDict):
            raise KTransformersError(f"{refusal} Match its items.")
        if not isinstance(request.module, cls._replaces):
            raise KTransformersError(f"{refusal} It replaces {cls._replaces_in_words}.")
        return OperatorPlan(request.device)

    def _apply_plan(self, op: str | None, resources: GpuResources | None, gpu_experts: GpuExperts) -> None:
        """Called before `load`. `resources` are those of the GPU that it runs on, or shares its work with."""


def load_subtree(module: nn.Module, key: str, loader: WeightLoader) -> None:
    if isinstance(module, BaseInjectedModule):
        module.load()
        return
    loader.fill(module, key)
    for name, child in module.named_children():
        load_subtree(child, join_key(key, name), loader)
