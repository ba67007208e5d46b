"""The residual add and the RMSNorm that follows it, in one launch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.experts import ExpertResults, weighted_sum
from ktransformers.kernels.gpu.inputs import Inputs, store_inputs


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
