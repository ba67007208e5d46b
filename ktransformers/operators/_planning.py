"""What the planner asks an operator class about a module, before anything is built or read."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ktransformers.operators._gpu.resources import GpuResources
from ktransformers.operators._gpu.setup import ExpertShare
from ktransformers.weights.checkpoint import Checkpoint
from ktransformers.weights.tensor import LazyTensor


@dataclass(frozen=True)
class Request:
    key: str
    module: nn.Module
    checkpoint: Checkpoint
    kwargs: dict[str, Any]  # the rule's
    device: torch.device
    device_is_auto: bool  # the operator may choose another
    caller: torch.device  # where the module's inputs come from
    prefill_device: torch.device | None = None  # if the rule names one
    is_router: bool = False  # it stays in fp32


@dataclass(frozen=True)
class Answer:
    device: torch.device
    op: str | None = None
    # For each parameter of the module that is held packed, its matrices. The others are dense.
    packed: dict[str, list[LazyTensor]] = field(default_factory=dict)
    # By name, the children that the operator holds itself. Only a user's own operator takes one from it.
    children: dict[str, "Answer"] = field(default_factory=dict)
    # For an operator whose weights are in RAM: the GPU that shares its work, and on which it takes its inputs.
    gpu: torch.device | None = None


@dataclass(frozen=True)
class Assignment:
    op: str | None
    resources: GpuResources | None  # of the GPU that it runs on, or shares its work with
    share: ExpertShare
