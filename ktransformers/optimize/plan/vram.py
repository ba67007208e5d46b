"""Fills each GPU: the layers' own weights, the cache and working memory, and then as many experts as fit.

It also refuses the GPU options that cannot be honoured.
"""

import importlib.util
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ktransformers.errors import KTransformersError, OptionError, format_bytes
from ktransformers.families.routing import active_experts
from ktransformers.kernels import devices
from ktransformers.kernels.devices import CPU
from ktransformers.module_keys import layer_index
from ktransformers.operators.base_operator import PackedExperts
from ktransformers.operators.experts import StockExperts, count_experts
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan.expert_profile import read_expert_profile
from ktransformers.optimize.plan.placement import Placement, PlannedTensor, is_mostly_floats
from ktransformers.runtime.gpu_resources import GpuExperts, GpuSetup
from ktransformers.runtime.kv_cache.spec import BLOCK_SIZE, CacheSpec, Capacity
from ktransformers.runtime.rope import context_limit
from ktransformers.weights.loader import Checkpoint
from ktransformers.weights.packed import packed_bytes

RESERVE = 1 << 30  # for the kernels' code, graphs, libraries' workspaces and the allocator's slack
_STREAM_BUFFER = 1 << 28
_CONTEXTS = (32768, 16384, 8192, 4096)  # by default, the first that fits
_CHUNKS = (8192, 4096, 2048, 1024)  # likewise. Experts are streamed once for each chunk, so larger is faster.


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

    def stream_buffer_bytes(self) -> int:
        """Room for a whole number of experts, of the largest projection."""
        return self.projection_bytes * min(self.experts.count, max(1, _STREAM_BUFFER // self.projection_bytes))

    def place(self, placement: Placement, requested: int) -> Placement:
        ids = self.ranking[: self.gpu_count(requested)]
        placement = replace(placement, gpu_experts=GpuExperts(ids, self.is_streamed(requested), self.source))
        if len(ids) < self.experts.count:
            return placement
        # Nothing is left for the CPU, and so nothing stays in RAM.
        return replace(placement, device=self.gpu, gpu=None, op=self.experts.gpu_op, tensors=self.gpu_tensors)


def find_hybrid_layers(
    model: PreTrainedModel,
    placements: Mapping[str, Placement],
    checkpoint: Checkpoint,
    gpu_source: Checkpoint | None,
    options: Options,
) -> list[HybridLayer]:
    profile = options.expert_profile
    rankings = {} if profile is None else read_expert_profile(profile, count_experts(model))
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
            may_stream=options.gpu_prefill_threshold != 0 and placement.prefill_device != CPU,
        )
        for key, placement in placements.items()
        if placement.gpu and (experts := placement.experts)
    ]


@dataclass(frozen=True)
class VramBudget:
    """One GPU's bytes."""

    weights: int
    experts: int
    cache: int
    working: int
    available: int
    experts_per_layer: int
    setup: GpuSetup
    advice: str = ""  # if it does not fit
    experts_that_fit: int | None = None  # of each layer, if it does not fit and fewer would help

    @property
    def total(self) -> int:
        return self.weights + self.experts + self.cache + self.working

    @property
    def fits(self) -> bool:
        return self.total <= self.available

    def check(self, device: torch.device) -> None:
        if self.fits:
            return
        message = (
            f"the model needs {format_bytes(self.total)} of memory on {device}, and {format_bytes(self.available)} is "
            f"available: {format_bytes(self.weights)} for weights, {format_bytes(self.experts)} for experts, "
            f"{format_bytes(self.cache)} for a cache of {self.setup.cache_tokens:,} tokens and "
            f"{format_bytes(self.working)} to work in. {self.advice}"
        )
        if self.experts_that_fit is None:
            raise KTransformersError(message)
        raise OptionError(message, "gpu_experts", self.experts_that_fit)


class VramPlanner:
    """Chooses the context, the prefill chunk and the number of experts for one GPU, given the modules placed there."""

    def __init__(
        self,
        model: PreTrainedModel,
        placements: Mapping[str, Placement],
        specs: Mapping[int, CacheSpec],
        hybrids: list[HybridLayer],
        device: torch.device,
        options: Options,
        is_chunked: bool,
    ) -> None:
        self._is_chunked = is_chunked  # layers that run as modules take a prompt whole, and keep more of it alive
        self._options, self._available = options, devices.available_memory(device)
        self._placements = [placement for placement in placements.values() if placement.device == device]
        self._device, self._specs = device, specs
        self._hybrids = [layer for layer in hybrids if layer.gpu == device]
        limit = context_limit(model.config)
        self._contexts = [options.max_context] if options.max_context else [int(min(c, limit)) for c in _CONTEXTS]
        config = model.config.get_text_config()
        self._hidden_size = getattr(config, "hidden_size", 0)

        self.layer_bytes: Counter[int | None] = Counter()  # of weights; under None, of those outside the layers
        for placement in self._placements:
            self.layer_bytes[layer_index(placement.key)] += placement.bytes
        widths = {"hidden": 8 * self._hidden_size}  # a token's activations, which the layers share
        for key, module in model.named_modules():
            if layer_index(key) is not None and device in (placements[key].device, placements[key].gpu):
                name = key.rpartition(".")[2]
                widths[name] = max(widths.get(name, 0), _working_width(name, module, config))
        self._token_working_bytes = 2 * sum(widths.values())

    def best_budget(self) -> VramBudget:
        """If nothing fits, the smallest, so that a plan can show by how much it is too large."""
        requested = self._options.gpu_experts
        if budget := self._largest_fitting(requested or 0):
            most = max((layer.experts.count for layer in self._hybrids), default=0)
            return budget if requested is not None else (self._with_most_experts(budget, most) or budget)
        smallest = self.budget(self._contexts[-1], _CHUNKS[-1], requested or 0)
        without_experts = self._largest_fitting(0)
        fitting = without_experts and self._with_most_experts(without_experts, requested or 0)
        count = fitting.experts_per_layer if fitting else None
        return replace(smallest, advice=self._advice(smallest), experts_that_fit=count)

    def budget(self, context: int, chunk: int, experts_per_layer: int) -> VramBudget:
        options, context = self._options, -(-context // BLOCK_SIZE) * BLOCK_SIZE
        streamed = [layer for layer in self._hybrids if layer.is_streamed(experts_per_layer)]
        buffer = max((layer.stream_buffer_bytes() for layer in streamed), default=0)
        chunk = max(min(chunk, max(context, _CHUNKS[-1])), (options.gpu_prefill_threshold or 0) * 2 if streamed else 0)
        whole_prompt = 3 * 2 * self._hidden_size * context  # its embeddings, and the results before and after the norm
        in_flight = min(chunk, context) if self._is_chunked else context * 3 // 2
        setup = GpuSetup(
            chunk_tokens=chunk,
            cache_tokens=context,
            stream_buffer_bytes=buffer,
            prefill_threshold=options.gpu_prefill_threshold,
            refreshes_experts=options.refresh_gpu_experts,
            deferred_experts=options.deferred_experts,
            attention_backend=options.attention_backend,
            uses_graphs=options.use_cuda_graph,
            handoff=options.handoff,
        )
        return VramBudget(
            weights=self.layer_bytes.total(),
            experts=sum(layer.gpu_bytes(experts_per_layer) for layer in self._hybrids),
            cache=sum(self.cache_bytes(layer, context) for layer in self._specs),
            working=RESERVE + 2 * buffer + in_flight * self._token_working_bytes + whole_prompt,
            available=self._available,
            experts_per_layer=experts_per_layer,
            setup=setup,
        )

    def budgets_without_experts(self) -> Iterator[VramBudget]:
        """The most wanted first, and the smallest last."""
        return (self.budget(context, chunk, 0) for context in self._contexts for chunk in _CHUNKS)

    def cache_bytes(self, layer: int, context: int) -> int:
        return Capacity(context).bytes_by_device(self._specs.get(layer, CacheSpec()).paged)[self._device]

    def _largest_fitting(self, experts_per_layer: int) -> VramBudget | None:
        """With the longest context that fits, and then the largest chunk."""
        budgets = (self.budget(context, chunk, experts_per_layer) for context in self._contexts for chunk in _CHUNKS)
        return next((each for each in budgets if each.fits), None)

    def _with_most_experts(self, budget: VramBudget, most: int) -> VramBudget | None:
        setup = budget.setup
        budgets = (self.budget(setup.cache_tokens, setup.chunk_tokens, count) for count in range(most, -1, -1))
        return next((each for each in budgets if each.fits), None)

    def _advice(self, budget: VramBudget) -> str:
        if fewer := self._with_most_experts(budget, budget.experts_per_layer):
            return f"It fits with gpu_experts={fewer.experts_per_layer}."
        for experts in dict.fromkeys([budget.experts_per_layer, 0]):
            contexts = range((budget.setup.cache_tokens - 1) // 1024 * 1024, 0, -1024)
            if context := next((each for each in contexts if self.budget(each, _CHUNKS[-1], experts).fits), None):
                also = " and gpu_experts=0" if experts != budget.experts_per_layer else ""
                return f"It fits with max_context={context}{also}."
        smaller = 'quantize="q8_0" or "q4_0"' if is_mostly_floats(self._placements) else "a smaller quantization"
        return f'It runs with device="cpu". For the GPU, use {smaller}, or rules that place less there.'


def _working_width(name: str, module: Any, config: Any) -> int:
    if isinstance(module, StockExperts):
        _, *sizes = module.down_proj.shape  # type: ignore[attr-defined]
        hidden, middle = reversed(sizes) if module.is_transposed else sizes
        return (active_experts(config) or 8) * (hidden + 3 * middle)
    if isinstance(module, nn.Linear) and name != "kv_b_proj":
        return module.out_features + module.in_features
    return 0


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
