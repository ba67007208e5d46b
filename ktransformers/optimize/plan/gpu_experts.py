"""Routed experts that the CPU and a GPU share: which the GPU keeps, and whether the options make sense."""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from ktransformers.errors import OptionError
from ktransformers.families.routing import active_experts
from ktransformers.kernels.devices import CPU
from ktransformers.operators.experts import KTransformersExperts, StockExperts
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan.expert_profile import read_expert_profile
from ktransformers.optimize.plan.placement import Holding, Placement
from ktransformers.runtime.gpu_resources import ExpertShare
from ktransformers.weights.checkpoint import Checkpoint
from ktransformers.weights.packed import packed_bytes
from ktransformers.weights.tensor import LazyTensor


@dataclass(frozen=True)
class SharedExperts:
    """One layer's."""

    key: str
    gpu: torch.device
    count: int
    ranking: Sequence[int]  # the first are the first to get a place
    projection_bytes: int  # of one expert's largest matrix in RAM
    residents: Sequence[LazyTensor]  # the matrices that those on the GPU are taken from
    source: Checkpoint | None
    may_stay: bool
    may_stream: bool

    @property
    def resident_bytes(self) -> int:
        return sum(map(packed_bytes, self.residents)) // self.count

    def kept(self, per_layer: int) -> int:
        return min(per_layer, self.count) if self.may_stay else 0

    def apply(self, placement: Placement, per_layer: int) -> Placement:
        kept = self.kept(per_layer)
        share = ExpertShare(self.ranking[:kept], self.may_stream and kept < self.count, self.source)
        if kept < self.count:
            return replace(placement, share=share)
        # Nothing is left for the CPU, and so nothing stays in RAM.
        holdings = tuple(
            Holding(tensor.type.name, tensor.stored_type.name, packed_bytes(tensor), tensor.rows * tensor.columns)
            for tensor in self.residents
        )
        return replace(placement, device=self.gpu, gpu=None, op="KExpertsMarlin", holdings=holdings, share=share)


def expert_counts(model: PreTrainedModel) -> dict[str, int]:
    """The number in each experts module, by its key. `model` is the stock one, before a plan acts."""
    keys = [key for key, module in model.named_modules() if isinstance(module, StockExperts)]
    return {key: len(model.get_parameter(f"{key}.down_proj")) for key in keys}


def find_shared_experts(
    model: PreTrainedModel,
    placements: Mapping[str, Placement],
    checkpoint: Checkpoint,
    gpu_source: Checkpoint | None,
    options: Options,
) -> list[SharedExperts]:
    counts = expert_counts(model)
    rankings = {} if options.expert_profile is None else read_expert_profile(options.expert_profile, counts)

    def matrices(key: str, source: Checkpoint) -> list[LazyTensor]:
        by_projection = KTransformersExperts._matrices(key, model.get_submodule(key), source)
        return [part for parts in by_projection.values() for part in parts]

    return [
        SharedExperts(
            key=key,
            gpu=placement.gpu,
            count=counts[key],
            ranking=rankings.get(key, range(counts[key])),
            projection_bytes=max(map(packed_bytes, matrices(key, checkpoint))) // counts[key],
            residents=matrices(key, gpu_source or checkpoint),
            source=gpu_source,
            may_stay=options.gpu_experts is not None or not placement.rule.kwargs.get("generate_op"),
            may_stream=options.gpu_prefill_threshold > 0 and placement.prefill_device != CPU,
        )
        for key in counts
        if (placement := placements[key]).gpu and placement.rule
    ]


def check_gpu_options(
    model: PreTrainedModel, shared: Sequence[SharedExperts], uses_gpu: bool, options: Options
) -> None:
    reason = "no layer has experts in RAM beside a GPU" if uses_gpu else "no GPU is used"
    for name, off in (("gpu_experts", 0), ("deferred_experts", 0), ("refresh_gpu_experts", False)):
        if getattr(options, name) and not shared:
            raise OptionError(f"{name}={getattr(options, name)} cannot be honoured: {reason}.", name, off)

    top_k = active_experts(model.config)
    if (deferred := options.deferred_experts) and top_k and deferred >= top_k:
        problem = f"deferred_experts={deferred} would defer all of a token's {top_k} experts. The most is {top_k - 1}."
        raise OptionError(problem, "deferred_experts", top_k - 1)
    if (most := min((experts.count for experts in shared), default=None)) and (options.gpu_experts or 0) > most:
        problem = f"gpu_experts={options.gpu_experts} is more than the {most} experts that a layer has."
        raise OptionError(problem, "gpu_experts", most)

    name = "refresh_gpu_experts"
    if options.refresh_gpu_experts and not any(experts.may_stream for experts in shared):
        raise OptionError(f"{name} learns from streamed prompts, and streaming is turned off.", name, False)
    if options.refresh_gpu_experts and any(experts.source for experts in shared):
        problem = f"{name} takes experts from RAM, but with expert_weights the GPU's are from another source."
        raise OptionError(problem, name, False)

    name, backend = "attention_backend", options.attention_backend
    if backend in ("flashinfer", "triton") and not uses_gpu:
        raise OptionError(f"{name}={backend!r} cannot be honoured: {reason}.", name, "auto")
    if backend in ("flashinfer", "triton") and not importlib.util.find_spec(backend):
        package = "flashinfer-python==0.7.8" if backend == "flashinfer" else backend
        raise OptionError(f"{name}={backend!r} is not installed. Run `pip install {package}`.", name, "auto")
