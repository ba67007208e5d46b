"""Walks a model, and gives each module its rule, operator, device and bytes."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import nn
from transformers import PreTrainedModel

from ktransformers.errors import KTransformersError
from ktransformers.families import all_families
from ktransformers.kernels import devices
from ktransformers.module_keys import layer_index
from ktransformers.operators.base_operator import BaseInjectedModule, OperatorPlan, PlanRequest
from ktransformers.operators.experts import StockExperts
from ktransformers.optimize.rules.classes import is_shipped
from ktransformers.optimize.rules.rule_file import Rule, RuleFile
from ktransformers.runtime.gpu_resources import ExpertShare
from ktransformers.weights.checkpoint import Checkpoint
from ktransformers.weights.loader import dense_dtype, join_key, own_tensors
from ktransformers.weights.packed import packed_bytes
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.types import type_of


@dataclass(frozen=True)
class Homes:
    default: torch.device
    starts: Mapping[int, torch.device] = field(default_factory=dict)  # each holds from that layer on

    def of(self, key: str) -> torch.device:
        if (layer := layer_index(key)) is None:
            return self.default
        start = max((start for start in self.starts if start <= layer), default=None)
        return self.default if start is None else self.starts[start]


def split_layers(layer_bytes: Sequence[int], room: Mapping[torch.device, int]) -> Homes:
    """Gives each GPU a run of layers in proportion to its room. One with none gets none."""
    first = next(iter(room))
    gpus = [gpu for gpu in room if room[gpu] > 0]
    if not gpus or not any(layer_bytes):
        return Homes(first)
    scale = sum(layer_bytes) / sum(room[gpu] for gpu in gpus)
    ends = list(accumulate(room[gpu] * scale for gpu in gpus))
    middles = (end - size / 2 for end, size in zip(accumulate(layer_bytes), layer_bytes, strict=True))
    return Homes(first, {layer: gpus[bisect_right(ends[:-1], middle)] for layer, middle in enumerate(middles)})


@dataclass(frozen=True)
class Holding:
    """One tensor, as it will lie in memory."""

    type: str
    stored_type: str
    bytes: int  # 0 if it is tied to an earlier one
    weights: int


@dataclass(frozen=True)
class Placement:
    key: str
    device: torch.device
    holdings: tuple[Holding, ...]
    rule: Rule | None = None
    is_matched: bool = False  # if not, `rule` is the one that took an ancestor, and this module with it
    op: str | None = None
    out_device: torch.device | None = None
    prefill_device: torch.device | None = None  # if the rule names one
    gpu: torch.device | None = None  # that shares the work of weights in RAM
    share: ExpertShare = field(default_factory=ExpertShare)
    is_native: bool = False  # a native program on `input_device` can do the work of its operator
    is_away: bool = False  # its layer has been sent to another device than the default

    @property
    def input_device(self) -> torch.device:
        return self.gpu or self.device

    @property
    def operator(self) -> type[BaseInjectedModule] | None:
        return self.rule.operator if self.rule and self.is_matched else None

    @property
    def bytes(self) -> int:
        return sum(holding.bytes for holding in self.holdings)


def place_modules(
    model: PreTrainedModel, rule_file: RuleFile, checkpoint: Checkpoint, homes: Homes, cpu_only: bool
) -> dict[str, Placement]:
    """Parents first; the root's key is ""."""
    walk = _Walk(rule_file, checkpoint, homes, cpu_only, model)
    placements = {placement.key: placement for placement in walk.place_children(model, "", homes.default, None)}
    # The model as a whole is where its first decoder layer is.
    device = next((each.device for key, each in placements.items() if layer_index(key) == 0), homes.default)
    return {"": Placement("", device, walk.holdings(model, "", OperatorPlan(device)))} | placements


def routing_tensors(model: PreTrainedModel) -> set[str]:
    """Those that stay fp32 on a GPU, since rounding them would change which experts run."""
    if model.config.model_type not in all_families():  # other blocks may not take fp32 weights for their experts
        return set()
    blocks = [key.rpartition(".")[0] for key, module in model.named_modules() if isinstance(module, StockExperts)]
    starts = tuple(f"{block}.{name}" for block in blocks for name in ("gate.", "router.", "e_score_correction_bias"))
    return {name for name in model.state_dict() if name.startswith(starts)}


def exact_tensors(model: PreTrainedModel) -> set[str]:
    """Those, and the ones that the stock model keeps in fp32 beside bf16."""
    patterns = [pattern.replace("*", ".*") for pattern in getattr(model, "_keep_in_fp32_modules_strict", None) or ()]
    declared = {name for name in model.state_dict() if any(re.search(pattern, name) for pattern in patterns)}
    return routing_tensors(model) | declared


def named_device(name: str, where: str, kwarg: str, cpu_only: bool) -> torch.device:
    try:
        return devices.CPU if cpu_only else devices.resolve(name)
    except KTransformersError as error:
        raise KTransformersError(f"{where}: {kwarg}: {error}") from None


class _Walk:
    def __init__(
        self, rule_file: RuleFile, checkpoint: Checkpoint, homes: Homes, cpu_only: bool, model: PreTrainedModel
    ) -> None:
        self.rule_file = rule_file
        self.checkpoint = checkpoint
        self.homes = homes
        self.cpu_only = cpu_only
        self.routing, self.exact = routing_tensors(model), exact_tensors(model)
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

    def _place_with_ancestor(self, key: str, module: nn.Module, rule: Rule | None, answer: OperatorPlan) -> Placement:
        return Placement(key, answer.device, self.holdings(module, key, answer), rule, op=answer.op)

    def _place(self, key: str, module: nn.Module, rule: Rule | None, caller: torch.device) -> Placement:
        named = self._named_devices(rule) if rule else {}
        device = named.get("generate_device") or named.get("device")
        answer = OperatorPlan(device or self.homes.of(key))
        if rule and rule.operator:
            try:
                if isinstance(module, nn.ModuleList | nn.ModuleDict):
                    raise KTransformersError(
                        f"{rule.operator.__name__} cannot replace {key}, a {type(module).__name__}. Match its items."
                    )
                places = answer.device, not device, caller, named.get("prefill_device")
                is_router = f"{key}.weight" in self.routing
                answer = rule.operator._plan(PlanRequest(key, module, self.checkpoint, rule.kwargs, *places, is_router))
            except KTransformersError as error:
                raise KTransformersError(f"{rule.where}: {error}") from None
            self._held |= {join_key(key, name): (rule, child) for name, child in answer.children.items()}
        is_all_on_gpu = answer.op == "KExpertsMarlin"
        return Placement(
            key=key,
            device=answer.device,
            holdings=self.holdings(module, key, answer),
            rule=rule,
            is_matched=rule is not None,
            op=answer.op,
            out_device=named.get("out_device"),
            prefill_device=named.get("prefill_device"),
            gpu=answer.gpu,
            is_native=answer.is_native,
            share=ExpertShare(range(len(module.get_parameter("down_proj"))) if is_all_on_gpu else ()),
            is_away=self.homes.of(key) != self.homes.default,
        )

    def _named_devices(self, rule: Rule) -> dict[str, torch.device]:
        given = ((kwarg, name, where) for kwarg, (name, where) in rule.devices.items() if name != devices.AUTO)
        return {kwarg: named_device(name, where, kwarg, self.cpu_only) for kwarg, name, where in given}

    def holdings(self, module: nn.Module, key: str, answer: OperatorPlan) -> tuple[Holding, ...]:
        holdings = []
        for attribute in own_tensors(module):
            if (stored := self.checkpoint.tensors.get(name := join_key(key, attribute))) is not None:
                packed = attribute in answer.packed
                holdings += [
                    self._holding(tensor, answer.device, packed, name in self.exact)
                    for tensor in answer.packed.get(attribute, [stored])
                ]
        return tuple(holdings)

    def _holding(self, tensor: LazyTensor, device: torch.device, packed: bool, is_exact: bool) -> Holding:
        kind = tensor.type if packed else type_of(dense_dtype(tensor, device, is_exact))
        if (tensor, device, packed) in self._counted:
            return Holding(kind.name, tensor.stored_type.name, 0, 0)
        self._counted.add((tensor, device, packed))
        weights = tensor.rows * tensor.columns
        size = packed_bytes(tensor) if packed else weights * kind.block_bytes
        return Holding(kind.name, tensor.stored_type.name, size, weights)
