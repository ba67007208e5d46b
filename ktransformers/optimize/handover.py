"""Moves a model's weights from its own tensors into the operators: one copy at a time, and back again on a failure."""

import copy
import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ktransformers.compat import storage_users
from ktransformers.errors import KTransformersError
from ktransformers.kernels.devices import CPU
from ktransformers.operators._packing import PackedWeight, ReadOnly
from ktransformers.operators.experts import KTransformersExperts
from ktransformers.optimize.plan.planner import Plan
from ktransformers.optimize.rules.classes import is_shipped
from ktransformers.runtime.experts.cpu import CpuExperts
from ktransformers.weights.loader import join_key, own_tensors
from ktransformers.weights.tensor import InMemoryModel, InMemoryTensor, RowReader
from ktransformers.weights.types import FLOAT_TYPES

_ACCELERATE_HOOK = ("_hf_hook", "_old_forward", "forward", "to", "cuda")


@dataclass
class _Original:
    """A parameter or buffer of the stock model."""

    tensor: torch.Tensor | None  # None once it has been freed
    placeholder: torch.Tensor  # on the meta device
    device: torch.device
    places: list[tuple[nn.Module, str]]


class Handover:
    """An original is freed as soon as RAM has an exact copy. One that is rounded stays until all is loaded."""

    def __init__(self, model: PreTrainedModel, held: InMemoryModel, plan: Plan) -> None:
        self._model = model
        self._held = held
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._exact = _copied_exactly(self._modules, held, plan)
        self._originals: dict[InMemoryTensor, _Original] = {}

    def freed_bytes(self) -> int:
        """What the system gets back before the last module is loaded."""
        by_module = [
            sum(tensor.nbytes for name, tensor in own_tensors(module).items() if self._frees(key, name, tensor))
            for key, module in self._modules.items()
        ]
        return sum(by_module) - max(by_module)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Inside, the model is like one built on the meta device. After a failure, it is as it was."""
        self._take_originals()
        states = [(module, _state_of(module)) for module in self._modules.values()]
        try:
            for module in self._modules.values():
                for name in _ACCELERATE_HOOK if "_hf_hook" in vars(module) else ():
                    vars(module).pop(name, None)  # the plan places the weights from here on
            yield
        except BaseException as error:
            for module, state in states:
                vars(module).clear()
                vars(module).update(state)
            _release_frames(error)
            self._return_originals()
            raise
        vars(self._model).pop("hf_device_map", None)
        for held, original in self._originals.items():
            if original.tensor is not None:
                held.read_from(None)
        self._originals.clear()

    def free(self, key: str) -> None:
        """Call it when the module with this key is loaded."""
        for name in self._exact.get(key, ()):
            held = self._held.tensors[join_key(key, name)]
            original = self._originals.get(held)
            if original and original.tensor is not None and (reader := self._exact_copy(key, name, held)):
                held.read_from(reader)
                original.tensor = None

    def _frees(self, key: str, name: str, tensor: torch.Tensor) -> bool:
        """Not if a view, such as a state dict's, keeps it, or if it is a mapped file, which counts as free already."""
        full_name = join_key(key, name)
        is_first = name in self._exact.get(key, ()) and self._held.tensors[full_name].name == full_name
        if not (is_first and tensor.is_cpu and tensor.untyped_storage().resizable()):
            return False
        return storage_users(tensor) <= storage_users(torch.empty(1))

    def _take_originals(self) -> None:
        for key, module in self._modules.items():
            for name, tensor in own_tensors(module).items():
                if held := self._held.tensors.get(join_key(key, name)):
                    if held not in self._originals:
                        self._originals[held] = _Original(tensor, _like(tensor, tensor.to("meta")), tensor.device, [])
                    self._originals[held].places.append((module, name))
        for original in self._originals.values():
            for module, name in original.places:
                setattr(module, name, original.placeholder)

    def _return_originals(self) -> None:
        try:
            for held, original in self._originals.items():
                if (tensor := original.tensor) is None:
                    tensor = _like(original.placeholder, held.to_torch(original.placeholder.dtype, original.device))
                held.read_from(None)
                for module, name in original.places:
                    setattr(module, name, tensor)
        except BaseException as error:  # no memory, or a second Ctrl-C
            raise KTransformersError(
                "loading has failed, and so has putting the model's weights back. They are lost: build it again."
            ) from error

    def _exact_copy(self, key: str, name: str, held: InMemoryTensor) -> RowReader | None:
        operator, module = self._model.get_submodule(key), self._modules[key]
        if isinstance(values := getattr(module, name, None), PackedWeight):
            matrix = values.matrix
            return lambda start, stop: matrix.dequantize(torch.arange(start, stop))
        if isinstance(values, torch.Tensor):
            return None if values.is_meta or isinstance(values, ReadOnly) else held.reader_of(values.detach)
        if isinstance(operator, KTransformersExperts) and operator.cpu_experts:
            return _expert_rows(operator.cpu_experts, name, held.shape[1])
        return None


def _copied_exactly(modules: dict[str, nn.Module], held: InMemoryModel, plan: Plan) -> dict[str, list[str]]:
    """By module, the floats that stay floats in RAM. A user's operator may do anything to those in its care."""
    operators = {key: each.operator for key, each in plan.placements.items() if each.operator}
    custom = tuple(f"{key}." for key, operator in operators.items() if not is_shipped(operator))
    used = {name for name, tensor in held.tensors.items() if tensor is plan.checkpoint.tensors.get(name)}
    exact = {}
    for key, module in modules.items():
        placement = plan.placements.get(key)
        if placement is None or placement.device != CPU or f"{key}.".startswith(custom):
            continue
        if all(each.type in FLOAT_TYPES and each.stored_type in FLOAT_TYPES for each in placement.tensors):
            filled = {name: join_key(key, name) for name, tensor in own_tensors(module).items() if not tensor.is_meta}
            exact[key] = [name for name, full in filled.items() if full in used]
    return exact


def _expert_rows(experts: CpuExperts, name: str, height: int) -> RowReader:
    """Of a stock parameter, which has `height` rows for each expert."""

    def read(start: int, stop: int) -> torch.Tensor:
        first = start // height
        rows = torch.cat([experts.dequantize(name, expert) for expert in range(first, -(-stop // height))])
        return rows[start - first * height : stop - first * height]

    return read


def _like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    values = values.detach()
    return nn.Parameter(values, original.requires_grad) if isinstance(original, nn.Parameter) else values


def _state_of(module: nn.Module) -> dict[str, Any]:
    """With copies of the dicts of its children, tensors and hooks."""
    return {name: copy.copy(value) if isinstance(value, dict) else value for name, value in vars(module).items()}


def _release_frames(error: BaseException | None) -> None:
    """A traceback would keep every packed matrix alive, beside the weights that are made from them again."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()
