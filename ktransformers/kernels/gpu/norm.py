"""The residual add and the RMSNorm that follows it, in one launch. And the indexers' LayerNorm."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.experts import ExpertResults, weighted_sum
from ktransformers.kernels.gpu.inputs import Inputs, store_inputs
from ktransformers.kernels.gpu.views import head_starts, load_floats, view_of


class RmsNorm(NamedTuple):
    """Its factors are `weights + offset`."""

    weights: torch.Tensor
    epsilon: float
    offset: float


class Residual(NamedTuple):
    """`factor` times the sum of the updates and of the routed experts."""

    updates: Sequence[torch.Tensor] = ()
    experts: ExpertResults | None = None
    factor: float = 1.0


def add_norm(
    gpu: Gpu,
    x: torch.Tensor,
    residual: Residual,
    norm: RmsNorm | None = None,
    out: torch.Tensor | None = None,
    shuffled: Inputs | None = None,
) -> None:
    """Adds to `x` in place, and writes its norm to `out` and to `shuffled`. All are contiguous [tokens, width]."""
    tokens, width = x.shape
    block = triton.next_power_of_2(width)
    gpu.launch(
        _add_norm_kernel,
        (tokens,),
        *(x, tuple(residual.updates) or None, residual.experts, float(residual.factor), norm, out, shuffled, width),
        HAS_EXPERTS=residual.experts is not None,
        SHUFFLES=shuffled is not None,
        KEEPS_SUM=out is not x and bool(residual.updates or residual.experts),
        BLOCK=block,
        num_warps=min(16, max(4, block // 256)),
        maxnreg=128,  # or the assembler would spill a few to fit a second program
    )


def layer_norm(gpu: Gpu, values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, epsilon: float) -> None:
    """Of each head of [tokens, heads, width], in place."""
    tokens, heads, width = values.shape
    block = triton.next_power_of_2(width)
    arguments = view_of(values), weight, bias, float(epsilon)
    gpu.launch(_layer_norm_kernel, (tokens, heads), *arguments, BLOCK=block, num_warps=min(16, triton.cdiv(block, 256)))


@triton.jit
def _add_norm_kernel(
    x: tl.tensor,
    updates: tl.tuple,
    experts: tl.tuple,
    factor: tl.tensor,
    norm: tl.tuple,
    out: tl.tensor,
    shuffled: tl.tuple,
    width: tl.tensor,
    HAS_EXPERTS: tl.constexpr,
    SHUFFLES: tl.constexpr,
    KEEPS_SUM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    offsets, is_inside = token * width + column, column < width
    values = tl.load(x + offsets, is_inside, 0).to(tl.float32)
    if HAS_EXPERTS:
        values += factor * weighted_sum(experts, token, column, width)
    if updates is not None:
        for index in tl.static_range(len(updates)):
            values += factor * tl.load(updates[index] + offsets, is_inside, 0).to(tl.float32)
    tl.debug_barrier()  # in a narrow row, several threads read the value that one of them writes
    if KEEPS_SUM:
        tl.store(x + offsets, values, is_inside)
    if norm is not None:
        factors = norm.offset + tl.load(norm.weights + column, is_inside, 0).to(tl.float32)
        normed = values * tl.rsqrt(tl.sum(values * values) / width + norm.epsilon) * factors
        tl.store(out + offsets, normed, is_inside)
        if SHUFFLES:
            store_inputs(shuffled, token, True, 0, width, normed[None, :])


@triton.jit
def _layer_norm_kernel(
    source: tl.tuple, weight: tl.tensor, bias: tl.tensor, epsilon: tl.tensor, BLOCK: tl.constexpr
) -> None:
    column = tl.arange(0, BLOCK)
    own, is_inside = head_starts(source, tl.program_id(0).to(tl.int64), tl.program_id(1)), column < source.WIDTH
    values = load_floats(own + column, is_inside)
    values = tl.where(is_inside, values - tl.sum(values) / source.WIDTH, 0)
    values *= tl.rsqrt(tl.sum(values * values) / source.WIDTH + epsilon) * load_floats(weight + column, is_inside)
    tl.store(own + column, values + load_floats(bias + column, is_inside), is_inside)
