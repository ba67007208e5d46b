"""Which decoder layers run natively, what keeps the others to their modules, and what cache each one needs."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ktransformers.families import family_of
from ktransformers.kernels.devices import CPU, compute_dtype
from ktransformers.kernels.gpu.device import gpu_at
from ktransformers.module_keys import layer_index
from ktransformers.operators.experts import StockExperts
from ktransformers.optimize.plan.placement import Placement
from ktransformers.optimize.rules.classes import is_shipped
from ktransformers.runtime.experts.gating import identify_gating
from ktransformers.runtime.kv_cache.spec import CacheSpec, PagedSpec
from ktransformers.runtime.program import Experts, LatentWeights, Linear, Program, Slice, Unsupported
from ktransformers.runtime.watch import is_stock


@dataclass(frozen=True)
class Tiers:
    decoder: str  # its key
    obstacles: tuple[str | None, ...]  # for each layer; None if it runs natively
    native_specs: dict[int, CacheSpec]  # of the layers that do
    module_specs: list[CacheSpec]  # of the others, whose stock caches may hold every token whatever their window

    @property
    def devices(self) -> dict[int, torch.device]:
        """Of the native layers."""
        return {index: spec.paged[0].device for index, spec in self.native_specs.items()}


def plan_tiers(model: PreTrainedModel, placements: Mapping[str, Placement], fuse: bool) -> Tiers:
    decoder = model.base_model
    keys = {module: key for key, module in model.named_modules()}
    layers = decoder.layers if isinstance(decoder._modules.get("layers"), nn.ModuleList) else ()
    specs, native = cache_specs(model, placements), {}
    obstacles: list[str | None] = []
    # As in the stock model, a checkpoint in fp32 gets a cache in fp32.
    projections = (each for key, each in placements.items() if key.endswith((".k_proj", ".kv_a_proj_with_mqa")))
    is_fp32 = all(each.tensors[0].stored_type in ("F32", "F64") for each in projections if each.tensors)
    for index, layer in enumerate(layers):
        names = {module: name for name, module in layer.named_modules()}
        placed = {module: placements[f"{keys[layer]}.{name}".rstrip(".")] for module, name in names.items()}
        device = placements.get(f"{keys[layer]}.input_layernorm", placements[""]).device
        try:
            _require_native(decoder, index, device, placed, fuse)
        except Unsupported as error:
            subject = "" if error.module is None else f"{names[error.module] or 'the layer'} "
            obstacles.append(f"{subject}{error}")
            continue
        obstacles.append(None)
        [spec] = specs.pop(index)
        dtype = compute_dtype(device) if device != CPU or is_fp32 else torch.float16
        native[index] = spec.to(device, dtype)
    unbounded = [
        replace(spec, paged=tuple(replace(each, window=0) for each in spec.paged))
        for own in specs.values()
        for spec in own
    ]
    return Tiers(keys[decoder], tuple(obstacles), native, unbounded)


def cache_specs(model: PreTrainedModel, placements: Mapping[str, Placement]) -> dict[int | None, list[CacheSpec]]:
    """By layer, in the type that its modules compute in. A family declares its own, and those of others are guessed."""
    decoder, config = model.base_model, model.config.get_text_config()
    family, kinds = family_of(decoder), dict(enumerate(getattr(config, "layer_types", None) or ()))
    declared: dict[int | None, list[CacheSpec]] = {}
    guessed: dict[int | None, list[CacheSpec]] = defaultdict(list)
    for key, module in model.named_modules():
        index, device = layer_index(key), placements[key].device
        if family and key.endswith((".self_attn", ".linear_attn")) and index is not None and is_stock(module, decoder):
            declared[index] = [family.cache_spec(decoder.layers[index]).to(device, compute_dtype(device))]
        elif (
            index is not None
            and kinds.get(index) != "linear_attention"
            and (width := _cached_width(key, module, config))
        ):
            guessed[index].append(CacheSpec((PagedSpec(1, width, 0),)).to(device, compute_dtype(device)))
    return dict(guessed) | declared


def _cached_width(key: str, module: nn.Module, config: PreTrainedConfig) -> int:
    """The values of each token that go from this module into the cache, as far as its name tells."""
    name = key.rpartition(".")[2]
    if name in ("k_proj", "v_proj", "kv_proj", "kv_a_proj_with_mqa", "wk"):
        return getattr(module, "out_features", 0)
    if name in ("qkv_proj", "query_key_value", "c_attn", "Wqkv"):  # less the queries
        return max(0, getattr(module, "out_features", 3 * config.hidden_size) - config.hidden_size)
    return 0


def _require_native(
    decoder: PreTrainedModel, index: int, device: torch.device, placed: Mapping[object, Placement], fuse: bool
) -> None:
    if not fuse:
        raise Unsupported("fuse is off")
    if (family := family_of(decoder)) is None:
        raise Unsupported(f"there are no native steps for {type(decoder).__name__}")
    if "forward" in vars(decoder):
        raise Unsupported("the decoder has a forward of its own")
    if device != CPU and (obstacle := gpu_at(device).obstacle):
        raise Unsupported(f"our kernels cannot run on {device}: {obstacle}")
    layer = decoder.layers[index]
    experts = [module for module in layer.modules() if isinstance(module, StockExperts)]
    in_experts = {part for module in cast(list[nn.Module], experts) for part in module.modules() if part is not module}
    for module in layer.modules():  # what is inside the experts runs wherever they do
        _require_unchanged(module, placed[module], placed[module].device if module in in_experts else device, decoder)
    program = cast(Program, _DryRun(decoder.config.hidden_size, device, placed))
    family.compose(program, decoder, range(index, index + 1), with_norm=False)


def _require_unchanged(module: nn.Module, placement: Placement, device: torch.device, decoder: nn.Module) -> None:
    """A family describes the stock modules. Only our operators on the layer's device may stand in for those."""
    operator = placement.operator
    if operator and not is_shipped(operator):
        raise Unsupported(f"is a {operator.__name__}", module)
    elsewhere = {placement.input_device, placement.out_device or device} - {device}
    if elsewhere and (placement.rule or placement.tensors):
        raise Unsupported(f"is on {elsewhere.pop()}", module)
    if operator and not placement.is_native:
        raise Unsupported(f"runs as {placement.op}" if placement.op else f"is a {operator.__name__}", module)
    if "forward" in vars(module):
        raise Unsupported("has a forward of its own", module)
    if not (type(module) is nn.Linear or is_stock(module, decoder) or placement.key.endswith(".act_fn")):
        raise Unsupported(f"is a {type(module).__name__}", module)


class _DryRun:
    """A program that adds no steps. It refuses those whose weights the plan leaves in a form that no step takes."""

    def __init__(self, hidden_size: int, device: torch.device, placed: Mapping[object, Placement]) -> None:
        self.hidden, self._device, self._placed = Slice(0, hidden_size), device, placed

    def add_register(self, width: int, is_exact: bool = False) -> Slice:
        return Slice(1, width)

    def linears(self, source: Slice, linears: Sequence[tuple[Linear, Slice]]) -> None:
        for linear, _ in linears:
            if self._device == CPU and self._placed[linear].op is None and source.width % 16:
                raise Unsupported("is dense, and no multiple of 16 wide", linear)

    def latent_attention(self, queries: Slice, latents: Slice, cache: object, mla: LatentWeights, out: Slice) -> None:
        if not self._placed[mla].operator:
            raise Unsupported("is not a KDeepseekV2Attention", mla)

    def submit_experts(self, source: Slice, experts: Experts) -> None:
        if not self._placed[experts].operator:
            raise Unsupported("is not a KTransformersExperts", experts)
        if identify_gating(experts) is None:
            raise Unsupported("has an activation without a kernel", experts)

    def __getattr__(self, step: str) -> Callable[..., None]:
        getattr(Program, step)  # which must exist
        return lambda *arguments: None
