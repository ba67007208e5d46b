"""The bytes that decoding a token reads on each device, and how fast the CPU can read at all."""

import time
from collections import Counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from ktransformers import machine
from ktransformers.families.routing import ACTIVE_COUNT_NAMES
from ktransformers.kernels.cpu import native, share_threads_with_torch
from ktransformers.operators.experts import StockExperts
from ktransformers.optimize.plan import Plan

_PROBE_BYTES = 1 << 30  # well past the CPU's caches
_PROBE_PASSES = 5
_ACTIVE_EXPERTS = ("top_k", *ACTIVE_COUNT_NAMES)  # on a router or a config
_CACHED = ("keys", "values", "indexer_keys", "conv_states", "recurrent_states")


def weight_bytes(model: PreTrainedModel, plan: Plan) -> Counter[torch.device]:
    """Of each embedding one row, and of the experts the active ones. `model` is the stock one, before the plan acts."""
    totals: Counter[torch.device] = Counter()
    for key, placement in plan.placements.items():
        module, size = model.get_submodule(key), placement.bytes
        if isinstance(module, nn.Embedding):
            size //= module.num_embeddings
        elif isinstance(module, StockExperts):
            count = len(module.down_proj)  # type: ignore[attr-defined]
            size = size * _active_experts(model, key) // count
            if placement.gpu:  # as if all were chosen equally often
                resident = size * len(placement.share.residents) // count
                totals[placement.gpu] += resident
                size -= resident
        elif module is model.get_output_embeddings() and not size:  # tied, and counted with the embedding
            size = next(
                plan.placements[name].bytes
                for name, other in model.named_modules()
                if other is model.get_input_embeddings()
            )
        totals[placement.device] += size
    return totals


def cache_bytes(cache: Any) -> Counter[torch.device]:
    """What the layers hold, without their spare room."""
    totals: Counter[torch.device] = Counter()
    for layer in getattr(cache, "layers", ()):
        if hasattr(layer, "paged_bytes"):  # asking for its tensors would copy them
            totals[layer.device] += layer.paged_bytes
            continue
        for tensor in tree_leaves([getattr(layer, name, None) for name in _CACHED]):
            if isinstance(tensor, torch.Tensor):
                totals[tensor.device] += tensor.nbytes
    return totals


def read_bandwidth(cpu: native.Cpu) -> float:
    """Bytes a second on the threads of `cpu`, in the best of a few passes. Each node reads its own memory."""
    share_threads_with_torch(cpu)
    size = min(_PROBE_BYTES, machine.available_memory() // 2)
    if not cpu.nodes:
        return _best_speed(cpu, np.ones(size, np.uint8))
    nodes = (native.Cpu(cpu.isa, node.threads, nodes=[node]) for node in cpu.nodes if node.threads)
    return sum(_best_speed(local, _local_bytes(local, size)) for local in nodes)


def _local_bytes(cpu: native.Cpu, size: int) -> NDArray[np.uint8]:
    row = np.ones((1, 128), np.uint8)  # packing it gets all the pages
    matrix = native.Matrix("F32", size // (16 * row.nbytes), 1, row.nbytes // 4)
    cpu.pack(matrix, 0, 0, row)
    return np.frombuffer(memoryview(matrix), np.uint8)


def _best_speed(cpu: native.Cpu, probe: NDArray[np.uint8]) -> float:
    seconds = []
    for _ in range(_PROBE_PASSES):
        start = time.perf_counter()
        cpu.read_through(probe)
        seconds.append(time.perf_counter() - start)
    return probe.nbytes / min(seconds)


def _active_experts(model: PreTrainedModel, key: str) -> int:
    owners = [*model.get_submodule(key.rpartition(".")[0]).modules(), model.config.get_text_config()]
    counts = (getattr(owner, name, None) for owner in owners for name in _ACTIVE_EXPERTS)
    return next(count for count in counts if isinstance(count, int))
