"""Moves activations wherever the plan puts a module on another device than its caller."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from ktransformers.kernels.devices import CPU, compute_dtype
from ktransformers.operators._masks import DeferredMask
from ktransformers.operators._watch import Transfer
from ktransformers.optimize.plan import Plan
from ktransformers.weights.loader import own_tensors


def connect_devices(model: PreTrainedModel, plan: Plan) -> dict[str, torch.device]:
    """Returns, by key, the device on which each module gets its inputs."""
    exact = plan.routing_tensors
    # Their operator runs their activation wherever it holds them.
    in_packed_experts = tuple(
        f"{key}." for key, each in plan.placements.items() if each.op in ("KExpertsCPU", "KExpertsMarlin")
    )
    model.register_forward_pre_hook(Transfer(_move_inputs, plan.device), with_kwargs=True)
    callers = {"": plan.device}
    for key, placement in plan.placements.items():
        if not key or key.startswith(in_packed_experts):
            continue
        module, caller = model.get_submodule(key), callers[key.rpartition(".")[0]]
        # Containers are never called, and a module that no rule placed and that holds nothing can run anywhere.
        follows_caller = isinstance(module, nn.ModuleList | nn.ModuleDict) or not (
            placement.rule or placement.is_away or own_tensors(module)
        )
        callers[key] = device = caller if follows_caller else placement.input_device
        if device != caller:
            module.register_forward_pre_hook(Transfer(_move_inputs, device), with_kwargs=True)
        if device != CPU and f"{key}.weight" in exact:
            module.register_forward_pre_hook(Transfer(_widen_inputs))
        if (target := placement.out_device or caller) != device:
            module.register_forward_hook(Transfer(_move_outputs, target))

    # transformers reads `device` and `dtype` off the first parameter, and the root's own come first.
    first = next(model.parameters(), None)
    if first is None or (first.device, first.dtype) != (plan.device, compute_dtype(plan.device)):
        anchor = torch.empty(0, device=plan.device, dtype=compute_dtype(plan.device))
        model.register_parameter("_device_anchor", nn.Parameter(anchor, requires_grad=False))
    if torch.accelerator.is_available():
        model.hf_device_map = {"": plan.device}  # or `pipeline` would move the model to the first GPU
    return callers


def _move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.device == device or isinstance(tensor, DeferredMask):  # moving that would build it
        return tensor
    if not tensor.is_floating_point():
        return tensor.to(device)
    # Masks hold their type's lowest value, which must not become infinite in a narrower type.
    limits = torch.finfo(compute_dtype(device))
    return tensor.to(device, compute_dtype(device)).clamp(min=limits.min)


def _move_inputs(device: torch.device, module: nn.Module, args: Any, kwargs: Any) -> Any:
    values = (*args, *kwargs.values())
    if not any(isinstance(each, tuple | list | dict) or getattr(each, "device", device) != device for each in values):
        return None  # as for each token of `generate`, which the general way would slow
    return tree_map_only(torch.Tensor, partial(_move, device=device), (args, kwargs))


def _widen_inputs(module: nn.Module, args: Any) -> Any:
    return args[0].float(), *args[1:]


def _move_outputs(device: torch.device, module: nn.Module, args: Any, output: Any) -> Any:
    return tree_map_only(torch.Tensor, partial(_move, device=device), output)
