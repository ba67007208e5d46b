"""Which of each layer's experts a GPU holds, and whether the GPU options can be honoured."""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from ktransformers.errors import OptionError
from ktransformers.families.routing import active_experts
from ktransformers.kernels.devices import CPU
from ktransformers.operators.base_operator import PackedExperts
from ktransformers.operators.experts import StockExperts
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan.expert_profile import read_expert_profile
from ktransformers.optimize.plan.placement import Placement, PlannedTensor
from ktransformers.runtime.gpu_resources import GpuExperts
from ktransformers.weights.checkpoint import Checkpoint
from ktransformers.weights.packed import packed_bytes


@dataclass(frozen=True)
class HybridLayer:
    """A layer whose experts are in RAM, and whose other modules are on a GPU."""

    key: str
    gpu: torch.device
    experts: PackedExperts
    ranking: Sequence[int]  # the order in which its experts move to the GPU
    projection_bytes: int  # of one expert's largest matrix in RAM
    gpu_tensors: tuple[PlannedTensor, ...]  # if all were on the GPU
    source: Checkpoint | None  # of the GPU's experts, if they have their own
    may_move: bool
    may_stream: bool

    def gpu_count(self, requested: int) -> int:
        return min(requested, self.experts.count) if self.may_move else 0

    def gpu_bytes(self, requested: int) -> int:
        return self.gpu_count(requested) * (sum(tensor.bytes for tensor in self.gpu_tensors) // self.experts.count)

    def is_streamed(self, requested: int) -> bool:
        return self.may_stream and self.gpu_count(requested) < self.experts.count

    def place(self, placement: Placement, requested: int) -> Placement:
        ids = self.ranking[: self.gpu_count(requested)]
        placement = replace(placement, gpu_experts=GpuExperts(ids, self.is_streamed(requested), self.source))
        if len(ids) < self.experts.count:
            return placement
        # Nothing is left for the CPU, and so nothing stays in RAM.
        return replace(placement, device=self.gpu, gpu=None, op=self.experts.gpu_op, tensors=self.gpu_tensors)


def expert_counts(model: PreTrainedModel) -> dict[str, int]:
    """The number in each experts module, by its key. `model` is the stock one, before a plan acts."""
    keys = [key for key, module in model.named_modules() if isinstance(module, StockExperts)]
    return {key: len(model.get_parameter(f"{key}.down_proj")) for key in keys}


def find_hybrid_layers(
    model: PreTrainedModel,
    placements: Mapping[str, Placement],
    checkpoint: Checkpoint,
    gpu_source: Checkpoint | None,
    options: Options,
) -> list[HybridLayer]:
    profile = options.expert_profile
    rankings = {} if profile is None else read_expert_profile(profile, expert_counts(model))
    return [
        HybridLayer(
            key=key,
            gpu=placement.gpu,
            experts=experts,
            ranking=rankings.get(key, range(experts.count)),
            projection_bytes=max(map(packed_bytes, experts.matrices(checkpoint))) // experts.count,
            gpu_tensors=tuple(map(PlannedTensor.packed, experts.matrices(gpu_source or checkpoint))),
            source=gpu_source,
            may_move=options.gpu_experts is not None or not experts.is_op_named,
            may_stream=options.gpu_prefill_threshold > 0 and placement.prefill_device != CPU,
        )
        for key, placement in placements.items()
        if placement.gpu and (experts := placement.experts)
    ]


def check_gpu_options(model: PreTrainedModel, hybrids: Sequence[HybridLayer], uses_gpu: bool, options: Options) -> None:
    reason = "no layer has experts in RAM beside a GPU" if uses_gpu else "no GPU is used"
    for name, off in (("gpu_experts", 0), ("deferred_experts", 0), ("refresh_gpu_experts", False)):
        if getattr(options, name) and not hybrids:
            raise OptionError(f"{name}={getattr(options, name)} cannot be honoured: {reason}.", name, off)

    top_k = active_experts(model.config)
    if (deferred := options.deferred_experts) and top_k and deferred >= top_k:
        problem = f"deferred_experts={deferred} would defer all of a token's {top_k} experts. The most is {top_k - 1}."
        raise OptionError(problem, "deferred_experts", top_k - 1)
    if (most := min((layer.experts.count for layer in hybrids), default=None)) and (options.gpu_experts or 0) > most:
        problem = f"gpu_experts={options.gpu_experts} is more than the {most} experts that a layer has."
        raise OptionError(problem, "gpu_experts", most)

    name = "refresh_gpu_experts"
    if options.refresh_gpu_experts and not any(layer.may_stream for layer in hybrids):
        raise OptionError(f"{name} learns from streamed prompts, and streaming is turned off.", name, False)
    if options.refresh_gpu_experts and any(layer.source for layer in hybrids):
        problem = f"{name} takes experts from RAM, but with expert_weights the GPU's are from another source."
        raise OptionError(problem, name, False)

    name, backend = "attention_backend", options.attention_backend
    if backend in ("flashinfer", "triton") and not uses_gpu:
        raise OptionError(f"{name}={backend!r} cannot be honoured: {reason}.", name, "auto")
    if backend in ("flashinfer", "triton") and not importlib.util.find_spec(backend):
        package = "flashinfer-python==0.7.8" if backend == "flashinfer" else backend
        raise OptionError(f"{name}={backend!r} is not installed. Run `pip install {package}`.", name, "auto")
