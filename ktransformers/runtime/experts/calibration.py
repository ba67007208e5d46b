"""Decides, once the weights are loaded, from how many tokens each layer's CPU experts are streamed, and pins them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np

from ktransformers.errors import warn
from ktransformers.kernels.cpu import native
from ktransformers.kernels.gpu import break_even
from ktransformers.kernels.gpu.break_even import Costs, CpuSeconds
from ktransformers.kernels.gpu.pinning import pin_all
from ktransformers.kernels.gpu.streaming import copy_rate, row_bytes
from ktransformers.runtime.experts.hybrid import HybridExperts
from ktransformers.runtime.gpu_resources import GpuResources

Layers = Mapping[GpuResources, Sequence[HybridExperts]]
ProgressBar = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]

_SAMPLE_BYTES = 1 << 28  # of the experts that the CPU is timed on; more than most CPUs' caches hold
_MAILBOX_BYTES = 2 + 4  # for each hidden value: bf16 there, and fp32 back


def calibrate(
    hybrids: Mapping[GpuResources, Mapping[str, HybridExperts]], top_k: int, progress_bar: ProgressBar
) -> None:
    """`hybrids` are each GPU's layers that have CPU experts, by key. Their mailboxes must be pinned already."""
    streamed = {each: [layer for layer in hybrids[each].values() if layer.streamed_bytes] for each in hybrids}
    losses = []
    if not _prepare_streaming({each: layers for each, layers in streamed.items() if layers}, top_k, progress_bar):
        losses.append("the experts are not pinned")
    for resources, layers in hybrids.items():
        found = resources.calibration
        found.prefill_thresholds |= {key: each.prefill_threshold for key, each in layers.items() if each.streamed_bytes}
        if found.mailbox_tokens and found.mailbox_tokens < resources.setup.chunk_tokens:
            losses.append(f"{resources.gpu.device} hands the CPU only {found.mailbox_tokens:,} tokens at a time")
    if losses:
        outcome = ", and ".join(losses)
        warn(f"the driver limits pinned memory, as it does on WSL2, so {outcome}. Long prompts may be slower.")


def _prepare_streaming(layers: Layers, top_k: int, progress_bar: ProgressBar) -> bool:
    """Sets the layers' thresholds, and pins the experts of those that will stream. False if the driver refuses.

    Pinning a large model takes a while, so it follows the decision. After a refusal nothing stays pinned, on any GPU,
    and the decision is made again at the rate of pageable memory.
    """
    kinds: dict[Hashable, CpuSeconds] = {}
    costs = {layer: _costs(each.cpu, layer, top_k, kinds) for each in layers for layer in layers[each]}
    to_measure = {  # each GPU's layer with the most to copy, since a short copy shows mostly its latency
        resources: max(layers[resources], key=lambda layer: len(layer.cpu_ids))
        for resources in layers
        if resources.setup.prefill_threshold is None
    }

    def decide(resources: GpuResources) -> None:
        setup, timed = resources.setup, to_measure[resources]
        rate = resources.calibration.copy_rate = copy_rate(resources.gpu, timed.streamed_bytes[0], timed.cpu_ids)
        for layer in layers[resources]:
            threshold = costs[layer].threshold(rate, setup.chunk_tokens)
            if setup.refreshes_experts and not threshold:  # it was asked for, and only streamed prompts can do it
                threshold = min(setup.chunk_tokens, setup.cache_tokens) // 2
            layer.prefill_threshold = threshold

    def decide_pinned(resources: GpuResources) -> bool:
        sample = [(resources.gpu, part) for part in to_measure[resources].streamed_bytes[0]]
        if not pin_all(sample):
            return False
        try:
            decide(resources)
        finally:
            for gpu, part in sample:
                gpu.unpin(part)
        return True

    if all(map(decide_pinned, to_measure)) and _pin(layers, progress_bar):
        return True
    for resources in to_measure:
        decide(resources)
    return False


def _pin(layers: Layers, progress_bar: ProgressBar) -> bool:
    streamed = [(resources, layer) for resources in layers for layer in layers[resources] if layer.prefill_threshold]
    memory = [(each.gpu, part) for each, layer in streamed for in_ram in layer.streamed_bytes for part in in_ram]
    if not memory:
        return True
    with progress_bar("Pinning", sum(part.nbytes for _, part in memory)) as advance:
        is_pinned = pin_all(memory, advance)
    for resources, layer in streamed:
        resources.calibration.are_experts_pinned = is_pinned
        if is_pinned and layer.cpu_experts:
            layer.cpu_experts.withhold_from_forks()
    return is_pinned


def _costs(cpu: native.Cpu, layer: HybridExperts, top_k: int, kinds: dict[Hashable, CpuSeconds]) -> Costs:
    """Layers of one kind, which is their shapes and weight types, share their timings through `kinds`."""
    experts, count = layer.cpu_experts, len(layer.cpu_ids)
    assert experts is not None
    expert_bytes = sum(map(row_bytes, layer.streamed_bytes))
    size = min(layer.count, max(1, _SAMPLE_BYTES // expert_bytes))
    size -= size % min(size, top_k)  # so that whole tokens give each the same number of pairs
    kind = layer.count, *((matrix.type.name, matrix.rows, matrix.columns) for matrix in experts.matrices)
    if kind not in kinds:
        sample = np.linspace(0, layer.count - 1, size).astype(np.int64)  # spread out, as NUMA nodes hold runs of them

        def work_for(tokens_each: int) -> Callable[[], object]:
            ids = np.tile(sample, tokens_each).reshape(-1, min(size, top_k))
            hidden = np.random.default_rng(0).standard_normal((len(ids), layer.hidden_size), np.float32)
            return partial(cpu.experts, experts.native, hidden, ids, np.ones(ids.shape, np.float32))

        kinds[kind] = break_even.timed_on_demand(work_for)

    share = count / layer.count if layer.cpu_share is None else layer.cpu_share
    return Costs(
        weight_bytes=count * expert_bytes,
        token_bytes=_MAILBOX_BYTES * layer.hidden_size,
        cpu_seconds=lambda tokens: kinds[kind](tokens * top_k * share / count) * count / size,
    )
