"""Walks a model, and gives each module its rule, operator, device and bytes."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from torch import nn
from transformers import PreTrainedModel

from ktransformers.errors import KTransformersError
from ktransformers.families import all_families
from ktransformers.kernels import devices
from ktransformers.module_keys import layer_index
from ktransformers.operators.base_operator import BaseInjectedModule, OperatorPlan, PackedExperts, PlanRequest
from ktransformers.operators.experts import StockExperts
from ktransformers.optimize.rules.classes import is_shipped
from ktransformers.optimize.rules.rule_file import Rule, RuleFile
from ktransformers.runtime.gpu_resources import GpuExperts
from ktransformers.weights.loader import Checkpoint, dense_dtype, join_key, own_tensors
from ktransformers.weights.packed import packed_bytes
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.types import type_of


@dataclass(frozen=True)
class DeviceMap:
    """The device of each decoder layer, and of all other modules."""

    default: torch.device
    starts: Mapping[int, torch.device] = field(default_factory=dict)  # each applies from that layer on

    def device_of(self, key: str) -> torch.device:
        if (layer := layer_index(key)) is None:
            return self.default
        start = max((start for start in self.starts if start <= layer), default=None)
        return self.default if start is None else self.starts[start]


def split_layers(layer_bytes: Sequence[int], free_bytes: Mapping[torch.device, int]) -> DeviceMap:
    """Gives each GPU consecutive layers, in proportion to its free bytes. A GPU with none free gets no layers."""
    first = next(iter(free_bytes))
    gpus = [gpu for gpu in free_bytes if free_bytes[gpu] > 0]
    if not gpus or not any(layer_bytes):
        return DeviceMap(first)
    scale = sum(layer_bytes) / sum(free_bytes[gpu] for gpu in gpus)
    ends = list(accumulate(free_bytes[gpu] * scale for gpu in gpus))
    middles = (end - size / 2 for end, size in zip(accumulate(layer_bytes), layer_bytes, strict=True))
    return DeviceMap(first, {layer: gpus[bisect_right(ends[:-1], middle)] for layer, middle in enumerate(middles)})


@dataclass(frozen=True)
class PlannedTensor:
    """One tensor, as it will lie in memory."""

    type: str
    stored_type: str
    bytes: int  # 0 if it is tied to an earlier one
    numel: int

    @classmethod
    def packed(cls, tensor: LazyTensor) -> "PlannedTensor":
        return cls(tensor.type.name, tensor.stored_type.name, packed_bytes(tensor), tensor.rows * tensor.columns)


@dataclass(frozen=True)
class Placement:
    key: str
    device: torch.device
    tensors: tuple[PlannedTensor, ...]
    rule: Rule | None = None
    is_matched: bool = False  # if not, `rule` is the one that took an ancestor, and this module with it
    op: str | None = None
    out_device: torch.device | None = None
    prefill_device: torch.device | None = None  # if the rule names one
    gpu: torch.device | None = None  # that shares the work of weights in RAM
    experts: PackedExperts | None = None
    gpu_experts: GpuExperts = field(default_factory=GpuExperts)
    is_native: bool = False  # a native program on `input_device` can do the work of its operator
    is_off_default_device: bool = False  # the device map gives its layer another device

    @property
    def input_device(self) -> torch.device:
        return self.gpu or self.device

    @property
    def operator(self) -> type[BaseInjectedModule] | None:
        return self.rule.operator if self.rule and self.is_matched else None

    @property
    def bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.tensors)


def place_modules(
    model: PreTrainedModel, rule_file: RuleFile, checkpoint: Checkpoint, device_map: DeviceMap, cpu_only: bool
) -> dict[str, Placement]:
    """Parents first; the root's key is ""."""
    placer = _Placer(rule_file, checkpoint, device_map, cpu_only, model)
    placements = {placement.key: placement for placement in placer.place_children(model, "", device_map.default, None)}
    # The model as a whole is where its first decoder layer is.
    device = next((each.device for key, each in placements.items() if layer_index(key) == 0), device_map.default)
    return {"": Placement("", device, placer.tensors(model, "", OperatorPlan(device)))} | placements


def router_tensors(model: PreTrainedModel) -> set[str]:
    """The routers' tensors. They stay fp32 on a GPU, since rounding them would change which experts run."""
    if model.config.model_type not in all_families():  # other blocks may not take fp32 weights for their experts
        return set()
    blocks = [key.rpartition(".")[0] for key, module in model.named_modules() if isinstance(module, StockExperts)]
    starts = tuple(f"{block}.{name}" for block in blocks for name in ("gate.", "router.", "e_score_correction_bias"))
    return {name for name in model.state_dict() if name.startswith(starts)}


def exact_tensors(model: PreTrainedModel) -> set[str]:
    """The routers' tensors, and those that the stock model keeps in fp32 beside bf16."""
    patterns = [pattern.replace("*", ".*") for pattern in getattr(model, "_keep_in_fp32_modules_strict", None) or ()]
    declared = {name for name in model.state_dict() if any(re.search(pattern, name) for pattern in patterns)}
    return router_tensors(model) | declared


def named_device(name: str, where: str, kwarg: str, cpu_only: bool) -> torch.device:
    try:
        return devices.CPU if cpu_only else devices.resolve(name)
    except KTransformersError as error:
        raise KTransformersError(f"{where}: {kwarg}: {error}") from None


class _Placer:
    def __init__(
        self, rule_file: RuleFile, checkpoint: Checkpoint, device_map: DeviceMap, cpu_only: bool, model: PreTrainedModel
    ) -> None:
        self.rule_file = rule_file
        self.checkpoint = checkpoint
        self.device_map = device_map
        self.cpu_only = cpu_only
        self.router_tensors, self.exact_tensors = router_tensors(model), exact_tensors(model)
        self._counted: set[tuple[LazyTensor, torch.device, bool]] = set()
        self._held: dict[str, tuple[Rule, OperatorPlan]] = {}  # by key, the modules that their parent's operator holds

    def place_children(
        self, parent: nn.Module, parent_key: str, caller: torch.device, closed_by: Placement | None
    ) -> Iterator[Placement]:
        """Walks in pre-order. `closed_by` is the ancestor, if any, whose rule is not recursive."""
        for name, module in parent.named_children():
            key = join_key(parent_key, name)
            rule = None if closed_by else self.rule_file.rule_for(key, module)
            if key in self._held and not (rule and rule.operator and not is_shipped(rule.operator)):
                placement = self._place_with_ancestor(key, module, *self._held[key])
            elif closed_by:
                placement = self._place_with_ancestor(key, module, closed_by.rule, OperatorPlan(closed_by.device))
            else:
                placement = self._place(key, module, rule, caller)
            yield placement
            closes = placement.rule is not None and not placement.rule.recursive
            yield from self.place_children(module, key, placement.device, placement if closes else None)

    def _place_with_ancestor(self, key: str, module: nn.Module, rule: Rule | None, plan: OperatorPlan) -> Placement:
        return Placement(key, plan.device, self.tensors(module, key, plan), rule, op=plan.op)

    def _place(self, key: str, module: nn.Module, rule: Rule | None, caller: torch.device) -> Placement:
        named = self._named_devices(rule) if rule else {}
        device = named.get("generate_device") or named.get("device")
        plan = OperatorPlan(device or self.device_map.device_of(key))
        if rule and rule.operator:
            try:
                if isinstance(module, nn.ModuleList | nn.ModuleDict):
                    raise KTransformersError(
                        f"{rule.operator.__name__} cannot replace {key}, a {type(module).__name__}. Match its items."
                    )
                places = plan.device, not device, caller, named.get("prefill_device")
                is_router = f"{key}.weight" in self.router_tensors
                plan = rule.operator._plan(PlanRequest(key, module, self.checkpoint, rule.kwargs, *places, is_router))
            except KTransformersError as error:
                raise KTransformersError(f"{rule.where}: {error}") from None
            self._held |= {join_key(key, name): (rule, child) for name, child in plan.children.items()}
        return Placement(
            key=key,
            device=plan.device,
            tensors=self.tensors(module, key, plan),
            rule=rule,
            is_matched=rule is not None,
            op=plan.op,
            out_device=named.get("out_device"),
            prefill_device=named.get("prefill_device"),
            gpu=plan.gpu,
            is_native=plan.is_native,
            experts=plan.experts,
            gpu_experts=GpuExperts(range(plan.experts.count) if plan.experts and plan.device != devices.CPU else ()),
            is_off_default_device=self.device_map.device_of(key) != self.device_map.default,
        )

    def _named_devices(self, rule: Rule) -> dict[str, torch.device]:
        given = ((kwarg, name, where) for kwarg, (name, where) in rule.devices.items() if name != devices.AUTO)
        return {kwarg: named_device(name, where, kwarg, self.cpu_only) for kwarg, name, where in given}

    def tensors(self, module: nn.Module, key: str, plan: OperatorPlan) -> tuple[PlannedTensor, ...]:
        tensors = []
        for attribute in own_tensors(module):
            if (stored := self.checkpoint.tensors.get(name := join_key(key, attribute))) is not None:
                packed = attribute in plan.packed
                tensors += [
                    self._tensor(tensor, plan.device, packed, name in self.exact_tensors)
                    for tensor in plan.packed.get(attribute, [stored])
                ]
        return tuple(tensors)

    def _tensor(self, tensor: LazyTensor, device: torch.device, packed: bool, is_exact: bool) -> PlannedTensor:
        if packed:
            planned = PlannedTensor.packed(tensor)
        else:
            kind, numel = type_of(dense_dtype(tensor, device, is_exact)), tensor.rows * tensor.columns
            planned = PlannedTensor(kind.name, tensor.stored_type.name, numel * kind.block_bytes, numel)
        is_tied = (tensor, device, packed) in self._counted
        self._counted.add((tensor, device, packed))
        return replace(planned, bytes=0, numel=0) if is_tied else planned
