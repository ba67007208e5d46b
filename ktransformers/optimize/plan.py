"""From rules and file headers to a plan: what replaces each module, where it runs and how many bytes it holds."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel

from ktransformers.errors import KTransformersError, format_bytes, warn
from ktransformers.kernels import devices
from ktransformers.kernels.cpu import select_cpu
from ktransformers.operators._planning import Answer, Request
from ktransformers.optimize.classes import is_shipped
from ktransformers.optimize.layers import layer_index
from ktransformers.optimize.matching import match_tensors
from ktransformers.optimize.options import Options
from ktransformers.optimize.placement import Holding, Placement
from ktransformers.optimize.rules import SHIPPED, Rule, RuleFile
from ktransformers.optimize.tiers import Tiers, plan_tiers
from ktransformers.weights.checkpoint import Checkpoint
from ktransformers.weights.loader import dense_dtype, join_key, own_tensors
from ktransformers.weights.packed import packed_bytes
from ktransformers.weights.sources import StoredModel, open_weights
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.types import FLOAT_TYPES, TYPES, type_of


@dataclass(frozen=True)
class Plan:
    rule_file: RuleFile
    checkpoint: Checkpoint
    placements: dict[str, Placement]  # of every module, parents first; the root's key is ""
    tiers: Tiers

    @property
    def device(self) -> torch.device:
        return self.placements[""].device

    def bytes_by_device(self) -> dict[torch.device, int]:
        totals: Counter[torch.device] = Counter()
        for placement in self.placements.values():
            totals[placement.device] += placement.bytes
        return dict(totals)

    def check_memory(self) -> None:
        for device, needed in self.bytes_by_device().items():
            if needed > (available := devices.available_memory(device)):
                raise KTransformersError(
                    f"the model needs {format_bytes(needed)} of memory on {device}, and {format_bytes(available)} is "
                    f"available. {self._advice(device)}"
                )

    def _advice(self, device: torch.device) -> str:
        if device != devices.CPU:
            return "Place more of it on the CPU."
        holdings = [holding for placement in self.placements.values() for holding in placement.holdings]
        floats = [holding for holding in holdings if holding.type in FLOAT_TYPES]
        if 2 * sum(holding.bytes for holding in floats) < sum(holding.bytes for holding in holdings):
            return "Use a smaller quantization."
        return (
            'Most of it would be held as floats: use the default rules with quantize="q8_0" or "q4_0", or a GGUF file.'
        )


def make_plan(model: PreTrainedModel, rule_file: RuleFile, stored: StoredModel, options: Options) -> Plan:
    """Changes nothing and reads no weight."""
    quantize = TYPES[options.quantize.upper()] if options.quantize else None
    stored_experts = None if options.expert_weights is None else open_weights(options.expert_weights)
    tensors = match_tensors(model, stored, stored_experts)
    checkpoint = Checkpoint(stored, stored_experts, tensors, select_cpu(options.threads), quantize)
    planner = _Planner(rule_file, checkpoint, options)
    placements = {placement.key: placement for placement in planner.place_children(model, "", None)}

    # The model as a whole is where its first decoder layer is.
    first_layer = next((placement for key, placement in placements.items() if layer_index(key) == 0), None)
    device = first_layer.device if first_layer else planner.default_device
    root = Placement("", device, planner.holdings(model, "", Answer(device)))
    plan = Plan(rule_file, checkpoint, {"": root} | placements, plan_tiers(model, placements, options.fuse))
    _warn_of_idle_input(model, plan)
    return plan


class _Planner:
    def __init__(self, rule_file: RuleFile, checkpoint: Checkpoint, options: Options) -> None:
        self.rules = rule_file.rules
        self.checkpoint = checkpoint
        self.cpu_only = options.device == "cpu"
        self.default_device = devices.resolve(options.device or devices.AUTO)
        self._counted: set[tuple[LazyTensor, torch.device, bool]] = set()
        self._held: dict[str, tuple[Rule, Answer]] = {}  # by key, the modules that their parent's operator holds

    def place_children(self, parent: nn.Module, parent_key: str, closed_by: Placement | None) -> Iterator[Placement]:
        """Walks in pre-order. `closed_by` is the ancestor, if any, whose rule is not recursive."""
        for name, module in parent.named_children():
            key = join_key(parent_key, name)
            rule = None if closed_by else next((rule for rule in self.rules if rule.matches(key, module)), None)
            if key in self._held and not (rule and rule.operator and not is_shipped(rule.operator)):
                placement = self._place_with_ancestor(key, module, *self._held[key])
            elif closed_by:
                placement = self._place_with_ancestor(key, module, closed_by.rule, Answer(closed_by.device))
            else:
                placement = self._place(key, module, rule)
            yield placement
            closes = placement.rule is not None and not placement.rule.recursive
            yield from self.place_children(module, key, placement if closes else None)

    def _place_with_ancestor(self, key: str, module: nn.Module, rule: Rule | None, answer: Answer) -> Placement:
        return Placement(key, answer.device, self.holdings(module, key, answer), rule, op=answer.op)

    def _place(self, key: str, module: nn.Module, rule: Rule | None) -> Placement:
        named = self._named_devices(rule) if rule else {}
        device = named.get("generate_device") or named.get("device")
        answer = Answer(device or self.default_device)
        if rule and rule.operator:
            try:
                if isinstance(module, nn.ModuleList | nn.ModuleDict):
                    raise KTransformersError(
                        f"{rule.operator.__name__} cannot replace {key}, a {type(module).__name__}. Match its items."
                    )
                answer = rule.operator._plan(
                    Request(key, module, self.checkpoint, rule.kwargs, answer.device, not device)
                )
            except KTransformersError as error:
                raise KTransformersError(f"{rule.where}: {error}") from None
            self._held |= {join_key(key, name): (rule, child) for name, child in answer.children.items()}
        holdings = self.holdings(module, key, answer)
        return Placement(key, answer.device, holdings, rule, rule is not None, answer.op, named.get("out_device"))

    def _named_devices(self, rule: Rule) -> dict[str, torch.device]:
        named = {}
        for kwarg, (name, where) in rule.devices.items():
            if name != devices.AUTO:
                try:
                    named[kwarg] = devices.CPU if self.cpu_only else devices.resolve(name)
                except KTransformersError as error:
                    raise KTransformersError(f"{where}: {kwarg}: {error}") from None
        return named

    def holdings(self, module: nn.Module, key: str, answer: Answer) -> tuple[Holding, ...]:
        holdings = []
        for attribute in own_tensors(module):
            if (stored := self.checkpoint.tensors.get(join_key(key, attribute))) is not None:
                packed = attribute in answer.packed
                holdings += [
                    self._holding(tensor, answer.device, packed) for tensor in answer.packed.get(attribute, [stored])
                ]
        return tuple(holdings)

    def _holding(self, tensor: LazyTensor, device: torch.device, packed: bool) -> Holding:
        kind = tensor.type if packed else type_of(dense_dtype(tensor, device))
        if (tensor, device, packed) in self._counted:
            return Holding(kind.name, tensor.stored_type.name, 0, 0)
        self._counted.add((tensor, device, packed))
        weights = tensor.rows * tensor.columns
        size = packed_bytes(tensor) if packed else weights * kind.block_bytes
        return Holding(kind.name, tensor.stored_type.name, size, weights)


def _warn_of_idle_input(model: PreTrainedModel, plan: Plan) -> None:
    """Rules that took no module, and a `quantize` that found nothing to quantize."""
    placements = plan.placements.values()
    used = {placement.rule for placement in placements}
    for rule in plan.rule_file.rules:
        if rule in used or plan.rule_file.path.parent == SHIPPED:  # they cover more than any one model has
            continue
        key = next((key for key, module in model.named_modules() if key and rule.matches(key, module)), None)
        if key is not None and (winner := plan.placements[key].rule):
            warn(f"{rule.where}: the rule matches nothing that is left: the rule on line {winner.line} takes {key}.")
        else:
            warn(f"{rule.where}: the rule matches nothing in {type(model).__name__}.")

    holdings = (holding for placement in placements for holding in placement.holdings)
    if (kind := plan.checkpoint.quantize) and not any(holding.type == kind.name for holding in holdings):
        warn(f"quantize={kind.name.lower()!r} has no effect: it rounds only float weights that our CPU operators hold.")
