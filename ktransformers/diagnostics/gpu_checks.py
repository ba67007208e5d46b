"""One GPU's kernels, against torch."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from ktransformers.diagnostics import kernel_checks
from ktransformers.kernels.cpu import native
from ktransformers.kernels.gpu.attention import GroupedShape, LatentShape, Shape, choose_backend
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.experts import ExpertKernels, combine
from ktransformers.kernels.gpu.handoff import SIGNALLINGS, check_signalling
from ktransformers.kernels.gpu.matrix import GpuMatrix, Multiplier, Segments

# Each type and tiling takes seconds to compile. So: one type of each kind, and for one of them every way to multiply.
_BATCHES = {"INT4_G128": (1, 40, 140)} | dict.fromkeys(("BF16", "FP8_G128", "Q8_0", "Q4_K", "IQ2_XS", "MXFP4"), (1,))
_SHAPES: dict[str, Shape] = {
    "latent": LatentShape(16, 512, 64, 192**-0.5),
    "grouped": GroupedShape(8, 2, 128, 128**-0.5),
}
_SILU = (1.0, 0.0, math.inf, math.inf, math.inf, 0.0)
_BF16_ROUNDING = 2**-8  # of the weights and the result of one product


def gpu_checks(gpu: Gpu) -> dict[str, Callable[[], object]]:
    cpu = native.Cpu(native.supported_isas()[0], 1)
    backends = ["triton", "flashinfer"] if importlib.util.find_spec("flashinfer") else ["triton"]
    return {
        **{f"linear {type}": partial(_check_linear, gpu, cpu, type, batches) for type, batches in _BATCHES.items()},
        "experts INT4_G128": partial(_check_experts, gpu, cpu, "INT4_G128"),
        **{
            f"{kind} attention by {backend}": partial(choose_backend, gpu, backend, [shape])
            for backend in backends
            for kind, shape in _SHAPES.items()
        },
        **{f"hand-off ({way})": partial(check_signalling, gpu, cpu, way) for way in SIGNALLINGS},
    }


def _check_linear(gpu: Gpu, cpu: native.Cpu, type: str, batches: Sequence[int]) -> None:
    rows, columns = 75, 1024  # enough columns to be split
    weights = kernel_checks.random_weights(cpu, type, 1, rows, columns)
    matrix = GpuMatrix(Multiplier(gpu, type, 1, rows, columns), _upload(gpu, weights))
    for tokens in batches:
        x = kernel_checks.random_activations(tokens, columns)
        out = matrix.linear(x.bfloat16().to(gpu.device))
        kernel_checks.require_close(out, x.double() @ weights.values[0].T, _BF16_ROUNDING)


def _check_experts(gpu: Gpu, cpu: native.Cpu, type: str) -> None:
    experts = kernel_checks.random_experts(cpu, type)
    hidden, (ids, weights) = kernel_checks.random_activations(2, kernel_checks.WIDTH), kernel_checks.random_routing(2)
    expected = kernel_checks.experts_in_torch(experts, hidden, ids, weights)

    hidden, ids, weights = (tensor.to(gpu.device) for tensor in (hidden.bfloat16(), ids.int(), weights))
    places = torch.arange(kernel_checks.EXPERTS, dtype=torch.int32, device=gpu.device)
    pieces = [[(_upload(gpu, each), Segments(ids.flatten(), places))] for each in experts]
    kernels = ExpertKernels([Multiplier(gpu, type, *each.values.shape) for each in experts], [None] * 3, _SILU)
    results, out = hidden.new_empty((ids.numel(), kernel_checks.WIDTH)), torch.empty_like(hidden)
    kernels.apply(hidden, ids.flatten(), pieces.__getitem__, results)
    combine(gpu, results, ids, weights, places, None, out)
    kernel_checks.require_close(out, expected, 3 * _BF16_ROUNDING)


def _upload(gpu: Gpu, weights: kernel_checks.Weights) -> torch.Tensor:
    return torch.from_numpy(np.array(weights.packed)).view(len(weights.values), -1).to(gpu.device)
