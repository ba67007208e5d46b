"""One instruction set's kernels, against torch."""

from collections.abc import Callable
from functools import partial

import torch

from ktransformers import machine
from ktransformers.engine.health import samples
from ktransformers.kernels.cpu import native

_BATCHES = (1, 70)  # decode and prefill have kernels of their own
_FP32_SUMS = 1e-5
_INT8_ACTIVATIONS = 0.03  # which the down projection of integer experts gets. They cost about 0.01.
_EXPERT_TOLERANCES = {"BF16": _FP32_SUMS, "Q4_K": _INT8_ACTIVATIONS, "INT4_G128": _INT8_ACTIVATIONS}


def cpu_checks(isa: str) -> dict[str, Callable[[], object]]:
    cpu = native.Cpu(isa, min(machine.usable_cores(), native.MAX_THREADS))
    return {
        **{f"linear {type}": partial(_check_linear, cpu, type) for type in native.tile_columns()},
        **{f"experts {type}": partial(_check_experts, cpu, type) for type in _EXPERT_TOLERANCES},
    }


def _check_linear(cpu: native.Cpu, type: str) -> None:
    matrix = samples.random_weights(cpu, type, 1, 75, 512)
    for tokens in _BATCHES:
        x = samples.random_activations(tokens, 512)
        out = cpu.linear(matrix.packed, 0, x.numpy())
        samples.require_close(torch.from_numpy(out), x.double() @ matrix.values[0].T, _FP32_SUMS)


def _check_experts(cpu: native.Cpu, type: str) -> None:
    gate, up, down = experts = samples.random_experts(cpu, type)
    fused = native.Experts([(gate.packed, up.packed, down.packed)], native.Gating())
    for tokens in _BATCHES:
        hidden, (ids, weights) = samples.random_activations(tokens, samples.WIDTH), samples.random_routing(tokens)
        out = cpu.experts(fused, hidden.numpy(), ids.numpy(), weights.numpy())
        expected = samples.experts_in_torch(experts, hidden, ids, weights)
        samples.require_close(torch.from_numpy(out), expected, _EXPERT_TOLERANCES[type])
