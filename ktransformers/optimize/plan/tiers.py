"""Which decoder layers run as native steps, and what keeps the others to their modules."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ktransformers.families import all_families
from ktransformers.kernels.devices import CPU
from ktransformers.kernels.gpu.device import gpu_at
from ktransformers.operators.attention import StockMLA
from ktransformers.operators.experts import StockExperts
from ktransformers.optimize.plan.placement import Placement
from ktransformers.optimize.rules.classes import is_shipped
from ktransformers.runtime.experts.gating import identify_gating
from ktransformers.runtime.watch import is_stock


@dataclass(frozen=True)
class Tiers:
    decoder: str  # its key
    obstacles: tuple[str | None, ...]  # for each layer; None if it runs natively
    devices: dict[int, torch.device]  # of the layers that do
    half_cache: bool  # on the CPU, in the layers whose weights keep it within fp16's range


def plan_tiers(model: PreTrainedModel, placements: Mapping[str, Placement], fuse: bool) -> Tiers:
    decoder = model.base_model
    key = next(key for key, module in model.named_modules() if module is decoder)
    layers = decoder._modules.get("layers")
    if not isinstance(layers, nn.ModuleList):
        return Tiers(key, (), {}, False)
    prefix = f"{key}.layers" if key else "layers"
    common = "fuse is off" if not fuse else _decoder_obstacle(decoder)
    homes = [placements.get(f"{prefix}.{i}.input_layernorm", placements[""]).device for i in range(len(layers))]
    obstacles = tuple(
        common or _layer_obstacle(layer, f"{prefix}.{i}", homes[i], decoder, placements)
        for i, layer in enumerate(layers)
    )
    # As in the stock model, a checkpoint in fp32 gets a cache in fp32.
    keys = (placement for name, placement in placements.items() if name.endswith((".k_proj", ".kv_a_proj_with_mqa")))
    return Tiers(
        key,
        obstacles,
        {index: homes[index] for index, obstacle in enumerate(obstacles) if obstacle is None},
        any(placement.holdings[0].stored_type not in ("F32", "F64") for placement in keys if placement.holdings),
    )


def _decoder_obstacle(decoder: Any) -> str | None:
    if decoder.config.model_type not in all_families() or not type(decoder).__module__.startswith("transformers."):
        return f"there are no native steps for {type(decoder).__name__}"
    if "forward" in vars(decoder):
        return "the decoder has a forward of its own"
    if decoder.config.hidden_size % 16:
        return "the hidden size is no multiple of 16"
    return None


def _layer_obstacle(
    layer: Any, key: str, home: torch.device, decoder: nn.Module, placements: Mapping[str, Placement]
) -> str | None:
    if not hasattr(layer, "self_attn"):
        return "there are no native steps for linear attention"
    if home != CPU and (obstacle := gpu_at(home).obstacle):
        return f"our kernels cannot run on {home}: {obstacle}"
    in_experts = tuple(f"{name}." for name, module in layer.named_modules() if isinstance(module, StockExperts))
    for name, module in layer.named_modules():
        placement = placements[f"{key}.{name}" if name else key]
        # What is inside the experts runs wherever they do.
        if problem := _obstacle(module, placement, placement.device if name.startswith(in_experts) else home, decoder):
            return f"{name or 'the layer'} {problem}"
    return None


def _obstacle(module: Any, placement: Placement, home: torch.device, decoder: nn.Module) -> str | None:
    operator = placement.operator
    if operator and not is_shipped(operator):
        return f"is a {operator.__name__}"
    if (elsewhere := {placement.input_device, placement.out_device or home} - {home}) and (
        placement.rule or placement.holdings
    ):
        return f"is on {elsewhere.pop()}"
    if operator and not placement.is_native:
        return f"runs as {placement.op or operator.__name__}"
    if "forward" in vars(module):
        return "has a forward of its own"
    if not (type(module) is nn.Linear or is_stock(module, decoder) or placement.key.endswith(".act_fn")):
        return f"is a {type(module).__name__}"

    if isinstance(module, StockExperts):
        if not operator:
            return "is not a KTransformersExperts"
        return None if identify_gating(module) else "has an activation without a kernel"
    if isinstance(module, StockMLA) and not operator:
        return "is not a KDeepseekV2Attention"
    if type(module) is nn.Linear:
        is_packed = placement.op is not None or home != CPU
        return None if is_packed or not (module.in_features % 16) else "is dense, and no multiple of 16 wide"
    if hasattr(module, "act_fn") and hasattr(module, "down_proj"):
        if not type(module.act_fn).__name__.startswith("SiLU"):
            return "has another activation than SiLU"
        return "is no multiple of 16 wide" if module.down_proj.in_features % 16 else None
    return None
