"""From rules and file headers to a plan: what replaces each module, where it runs and how many bytes it holds."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from ktransformers import machine
from ktransformers.errors import KTransformersError, format_bytes, warn
from ktransformers.kernels import devices
from ktransformers.kernels.cpu import native, select_cpu
from ktransformers.kernels.devices import CPU
from ktransformers.kernels.gpu.device import all_gpus, gpu_at
from ktransformers.loading.matching import match_gpu_experts, match_tensors
from ktransformers.module_keys import layer_index
from ktransformers.operators.experts import KTransformersExperts
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan.gpu_experts import check_gpu_options, find_shared_experts
from ktransformers.optimize.plan.placement import (
    Homes,
    Placement,
    exact_tensors,
    named_device,
    place_modules,
    routing_tensors,
    split_layers,
)
from ktransformers.optimize.plan.tiers import Tiers, plan_tiers
from ktransformers.optimize.plan.vram import Budget, Demand
from ktransformers.optimize.rules.classes import is_shipped
from ktransformers.optimize.rules.rule_file import SHIPPED, RuleFile
from ktransformers.weights.checkpoint import Checkpoint
from ktransformers.weights.files import Source
from ktransformers.weights.held import HeldModel
from ktransformers.weights.packed import slice_experts
from ktransformers.weights.sources import open_weights
from ktransformers.weights.types import FLOAT_TYPES, TYPES


@dataclass(frozen=True)
class NodeLoad:
    node: native.Node
    experts: int  # the bytes of its slices
    bytes: int  # with an even share of the other weights in RAM
    available: int | None


def plan_node_loads(
    model: PreTrainedModel, placements: Mapping[str, Placement], checkpoint: Checkpoint
) -> list[NodeLoad]:
    if not (nodes := checkpoint.cpu.nodes):
        return []
    experts, others = [0] * len(nodes), 0
    for key, placement in placements.items():
        if placement.device != CPU:
            continue
        if placement.operator and issubclass(placement.operator, KTransformersExperts):
            [down] = placement.operator._matrices(key, model.get_submodule(key), checkpoint)["down_proj"]
            slicing = slice_experts(down, nodes)
            experts = [size + round(placement.bytes * slicing.share(index)) for index, size in enumerate(experts)]
        else:
            others += placement.bytes
    return [
        NodeLoad(node, size, size + others // len(nodes), machine.available_on_node(node.id))
        for node, size in zip(nodes, experts, strict=True)
    ]


def warn_of_full_nodes(loads: list[NodeLoad]) -> None:
    for load in loads:
        if load.available is not None and load.bytes > load.available:
            warn(
                f"NUMA node {load.node.id} should hold {format_bytes(load.bytes)}, and has "
                f"{format_bytes(load.available)} available. The rest goes to other nodes, where it is slower to read."
            )


@dataclass(frozen=True)
class Plan:
    rule_file: RuleFile
    checkpoint: Checkpoint
    placements: dict[str, Placement]  # of every module, parents first; the root's key is ""
    tiers: Tiers
    budgets: dict[torch.device, Budget]  # of each GPU that is used
    node_loads: list[NodeLoad]  # empty unless NUMA nodes are in use
    exact_tensors: set[str]  # fp32 on any device
    routing_tensors: set[str]  # those of them whose modules get fp32 inputs

    @property
    def device(self) -> torch.device:
        return self.placements[""].device

    def bytes_by_device(self) -> dict[torch.device, int]:
        totals: Counter[torch.device] = Counter()
        for placement in self.placements.values():
            totals[placement.device] += placement.bytes
        return dict(totals) | {device: budget.total for device, budget in self.budgets.items()}

    def check_memory(self, freed: int = 0) -> None:
        """`freed` bytes of RAM are given back while loading."""
        for device, budget in self.budgets.items():
            budget.check(device)
        needed, available = self.bytes_by_device().get(devices.CPU, 0), devices.available_memory(devices.CPU) + freed
        if needed > available:
            raise KTransformersError(
                f"the model needs {format_bytes(needed)} of memory on cpu, and {format_bytes(available)} is "
                f"available. {self._advice()}"
            )

    def _advice(self) -> str:
        holdings = [holding for placement in self.placements.values() for holding in placement.holdings]
        floats = [holding for holding in holdings if holding.type in FLOAT_TYPES]
        if 2 * sum(holding.bytes for holding in floats) < sum(holding.bytes for holding in holdings):
            return "Use a smaller quantization."
        return (
            'Most of it would be held as floats: use the default rules with quantize="q8_0" or "q4_0", or a GGUF file.'
        )


def make_plan(model: PreTrainedModel, rule_file: RuleFile, weights: Source | HeldModel, options: Options) -> Plan:
    """Changes nothing and reads no weight."""
    checkpoint, gpu_source = _open_checkpoints(model, weights, options)
    homes, cpu_only = _homes(model, rule_file, options), options.device == "cpu"
    placements = place_modules(model, rule_file, checkpoint, homes, cpu_only)
    if _is_open(rule_file, options) and homes.default != devices.CPU:
        placements = place_modules(model, rule_file, checkpoint, _spread(model, placements, options), cpu_only)

    used = dict.fromkeys(each.input_device for each in placements.values() if each.holdings)
    gpus = [device for device in used if device != devices.CPU]
    shared = find_shared_experts(model, placements, checkpoint, gpu_source, options)
    is_chunked = not any(plan_tiers(model, placements, options.fuse).obstacles or [True])
    demands = {gpu: Demand(model, placements, shared, gpu, options, is_chunked) for gpu in gpus}
    check_gpu_options(model, shared, bool(gpus), options)
    budgets = {gpu: demand.best_budget() for gpu, demand in demands.items()}
    for experts in shared:
        placements[experts.key] = experts.apply(placements[experts.key], budgets[experts.gpu].experts_per_layer)

    tiers = plan_tiers(model, placements, options.fuse)
    loads = plan_node_loads(model, placements, checkpoint)
    plan = Plan(rule_file, checkpoint, placements, tiers, budgets, loads, exact_tensors(model), routing_tensors(model))
    _warn_of_idle_input(model, plan)
    _warn_of_idle_gpus(plan, options)
    if sum(load.bytes for load in loads) <= devices.available_memory(devices.CPU):  # or `check_memory` refuses it
        warn_of_full_nodes(loads)
    return plan


def _open_checkpoints(
    model: PreTrainedModel, weights: Source | HeldModel, options: Options
) -> tuple[Checkpoint, Checkpoint | None]:
    """The model's, and that of the GPU's experts if they have another source than the CPU's."""
    stored = open_weights(weights, experts=options.expert_weights is None)
    stored_experts = None if options.expert_weights is None else open_weights(options.expert_weights)
    tensors = match_tensors(model, stored, stored_experts)
    quantize = TYPES[options.quantize.upper()] if options.quantize else None
    cpu = select_cpu(options.threads, options.bf16_products, options.numa_nodes)
    checkpoint = Checkpoint(stored, stored_experts, tensors, cpu, quantize)
    if stored_experts and options.gpu_experts and (found := match_gpu_experts(model, weights)):
        return checkpoint, replace(checkpoint, stored=found[0], stored_experts=None, tensors=found[1])
    return checkpoint, None


def _homes(model: PreTrainedModel, rule_file: RuleFile, options: Options) -> Homes:
    starts = {
        layer: named_device(name, rule.where, "transfer_map", options.device == "cpu")
        for rule in rule_file.rules
        if rule.transfer_map and any(key and rule.matches(key, module) for key, module in model.named_modules())
        for layer, name in rule.transfer_map.items()
    }
    return Homes(devices.resolve(options.device or devices.AUTO), starts)


def _is_open(rule_file: RuleFile, options: Options) -> bool:
    """Whether the user has left the choice of devices to us."""
    named = {name for rule in rule_file.rules for name, _ in rule.devices.values()} | {options.device or devices.AUTO}
    return named <= {devices.AUTO, "cpu"} and not any(rule.transfer_map for rule in rule_file.rules)


def _spread(model: PreTrainedModel, placements: dict[str, Placement], options: Options) -> Homes:
    """Over all GPUs; or over none if the rules keep the linear layers on the CPU, since the rest is not worth it."""
    linears = [placements[key] for key, module in model.named_modules() if key and isinstance(module, torch.nn.Linear)]
    if linears and all(placement.device == devices.CPU for placement in linears):
        return Homes(devices.CPU)
    first, *others = devices.usable_gpus()
    demand = Demand(model, placements, [], first, options, is_chunked=True)
    budget = demand.best_budget()
    layers = range(1 + max((layer for key in placements if (layer := layer_index(key)) is not None), default=-1))
    sizes = [demand.layer_bytes[i] + budget.setup.cache_tokens * demand.layer_token_bytes[i] for i in layers]
    room = {gpu: devices.available_memory(gpu) - budget.working for gpu in (first, *others)}
    room[first] -= demand.layer_bytes[None]
    return split_layers(sizes, room)


def _warn_of_idle_gpus(plan: Plan, options: Options) -> None:
    """And of what was asked of them in vain."""
    if options.device != "cpu" and all_gpus() and not devices.usable_gpus() and not plan.budgets:
        warn(f"{all_gpus()[0].name} is not used: {all_gpus()[0].obstacle}. Everything runs on the CPU.")
    elif old := next((gpu_at(device) for device in plan.budgets if gpu_at(device).obstacle), None):
        warn(f"our kernels cannot run on {old.name}: {old.obstacle}. It runs the stock modules, in bf16.")
    if options.deferred_experts and set(plan.tiers.devices.values()) <= {devices.CPU}:
        warn(
            f"deferred_experts has no effect, since all layers run as modules: {next(iter(plan.tiers.obstacles), '')}."
        )
    for each in plan.placements.values():
        if each.operator and is_shipped(each.operator) and each.prefill_device not in (None, each.device, each.gpu):
            assert each.rule is not None
            warn(f"{each.rule.where}: prefill_device has no effect on {each.key}, whose weights stay on {each.device}.")
            break


def _warn_of_idle_input(model: PreTrainedModel, plan: Plan) -> None:
    """Rules that took no module, and a `quantize` that found nothing to quantize."""
    placements = plan.placements.values()
    used = {placement.rule.number for placement in placements if placement.rule}
    for rule in plan.rule_file.rules:
        if rule.number in used or plan.rule_file.path.parent == SHIPPED:  # they cover more than any one model has
            continue
        if rule.translations and not rule.operator:  # it was for a module that needs no rule today
            continue
        key = next((key for key, module in model.named_modules() if key and rule.matches(key, module)), None)
        if key is not None and (winner := plan.placements[key].rule) and winner.line:
            warn(f"{rule.where}: the rule matches nothing that is left: the rule on line {winner.line} takes {key}.")
        else:
            warn(f"{rule.where}: the rule matches nothing in {type(model).__name__}.")

    holdings = (holding for placement in placements for holding in placement.holdings)
    if (kind := plan.checkpoint.quantize) and not any(holding.type == kind.name for holding in holdings):
        warn(f"quantize={kind.name.lower()!r} has no effect: it rounds only float weights that our operators hold.")
