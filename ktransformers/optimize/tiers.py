"""Which decoder layers run as native steps, and what keeps the others to their modules."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ktransformers.families import all_families
from ktransformers.kernels.devices import CPU
from ktransformers.operators._gating import identify_gating
from ktransformers.operators._watch import is_stock
from ktransformers.operators.attention import KDeepseekV2Attention, StockMLA
from ktransformers.operators.experts import KTransformersExperts, StockExperts
from ktransformers.operators.linear import KTransformersLinear
from ktransformers.optimize.placement import Placement

_NATIVE_OPS = {KTransformersLinear: "KLinearCPUInfer", KTransformersExperts: "KExpertsCPU", KDeepseekV2Attention: None}


@dataclass(frozen=True)
class Tiers:
    decoder: str  # its key
    obstacles: tuple[str | None, ...]  # for each layer; None if it runs natively
    half_cache: bool

    @property
    def native_layers(self) -> list[int]:
        return [index for index, obstacle in enumerate(self.obstacles) if obstacle is None]


def plan_tiers(model: PreTrainedModel, placements: Mapping[str, Placement], fuse: bool) -> Tiers:
    decoder = model.base_model
    key = next(key for key, module in model.named_modules() if module is decoder)
    layers = decoder._modules.get("layers")
    if not isinstance(layers, nn.ModuleList):
        return Tiers(key, (), False)
    prefix = f"{key}.layers" if key else "layers"
    common = "fuse is off" if not fuse else _decoder_obstacle(decoder, key, placements)
    obstacles = tuple(
        common or _layer_obstacle(layer, f"{prefix}.{i}", decoder, placements) for i, layer in enumerate(layers)
    )
    # As in the stock model, a checkpoint in fp32 gets a cache in fp32.
    keys = (placement for name, placement in placements.items() if name.endswith((".k_proj", ".kv_a_proj_with_mqa")))
    return Tiers(
        key,
        obstacles,
        any(placement.holdings[0].stored_type not in ("F32", "F64") for placement in keys if placement.holdings),
    )


def _decoder_obstacle(decoder: Any, key: str, placements: Mapping[str, Placement]) -> str | None:
    if decoder.config.model_type not in all_families() or not type(decoder).__module__.startswith("transformers."):
        return f"there are no native steps for {type(decoder).__name__}"
    if "forward" in vars(decoder):
        return "the decoder has a forward of its own"
    if decoder.config.hidden_size % 16:
        return "the hidden size is no multiple of 16"
    if key and placements[key].device != CPU and placements[key].rule:
        return f"{key} is on {placements[key].device}"
    return None


def _layer_obstacle(layer: Any, key: str, decoder: nn.Module, placements: Mapping[str, Placement]) -> str | None:
    if not hasattr(layer, "self_attn"):
        return "there are no native steps for linear attention"
    for name, module in layer.named_modules():
        if problem := _obstacle(module, placements[f"{key}.{name}" if name else key], decoder):
            return f"{name or 'the layer'} {problem}"
    return None


def _obstacle(module: Any, placement: Placement, decoder: nn.Module) -> str | None:
    operator = placement.operator
    if operator and operator not in _NATIVE_OPS:
        return f"is a {operator.__name__}"
    if (elsewhere := {placement.device, placement.out_device or CPU} - {CPU}) and (
        placement.rule or placement.holdings
    ):
        return f"is on {elsewhere.pop()}"
    if operator and placement.op != _NATIVE_OPS[operator]:
        return f"runs as {placement.op}"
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
        is_packed = placement.op is not None
        return None if is_packed or not (module.in_features % 16) else "is dense, and no multiple of 16 wide"
    if hasattr(module, "act_fn") and hasattr(module, "down_proj"):
        if not type(module.act_fn).__name__.startswith("SiLU"):
            return "has another activation than SiLU"
        return "is no multiple of 16 wide" if module.down_proj.in_features % 16 else None
    return None
