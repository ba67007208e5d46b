"""The gated activation between an MLP's projections, and plain ones.

`gating` holds the fields of `Gating` in csrc/kernels/target.h.
"""

import torch
import triton
import triton.language as tl

from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.views import load_floats, places, view_of

_BLOCK = 1024


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, gating: tl.tuple) -> tl.tensor:
    """The comparisons let a NaN through."""
    alpha, cubic, gate_limit, activated_limit, up_limit, up_offset, gate_floor = gating
    gate = tl.where(gate > gate_limit, gate_limit, tl.where(gate < gate_floor, gate_floor, gate))
    activated = gate / (1 + tl.exp(tl.minimum(-gate * (alpha + cubic * gate * gate), 80.0)))
    up = tl.where(up > up_limit, up_limit, tl.where(up < -up_limit, -up_limit, up))
    return tl.where(activated > activated_limit, activated_limit, activated) * (up + up_offset)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Its small values set the slowest decays, and 1 + e would round most of their digits away."""
    e = tl.exp(x)
    return tl.where(x > 20, x, tl.where(x < -4, e * (1 - e * (1 / 2 - e / 3)), tl.log(1 + e)))


def apply_gating(gpu: Gpu, gate: torch.Tensor, up: torch.Tensor, gating: tuple[float, ...]) -> None:
    """Into `gate`. Both are contiguous, and may be the same tensor."""
    gpu.launch(_gating_kernel, (triton.cdiv(gate.numel(), _BLOCK),), gate, up, gating, gate.numel(), BLOCK=_BLOCK)


@triton.jit
def _gating_kernel(gate: tl.tensor, up: tl.tensor, gating: tl.tuple, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    offset = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gates, ups = tl.load(gate + offset, offset < size), tl.load(up + offset, offset < size)
    tl.store(gate + offset, activate(gates.to(tl.float32), ups.to(tl.float32), gating), offset < size)


def apply_sigmoid(gpu: Gpu, values: torch.Tensor, input_scale: float, factor: float, is_silu: bool = False) -> None:
    """values = factor * sigmoid(input_scale * values), or SiLU in its place, for [tokens, heads, width]."""
    tokens, heads, width = values.shape
    block = min(triton.next_power_of_2(heads * width), _BLOCK)
    grid, arguments = (tokens, triton.cdiv(heads * width, block)), (view_of(values), float(input_scale), float(factor))
    gpu.launch(_sigmoid_kernel, grid, *arguments, IS_SILU=is_silu, BLOCK=block, num_warps=triton.cdiv(block, 256))


@triton.jit
def _sigmoid_kernel(
    values: tl.tuple, input_scale: tl.tensor, factor: tl.tensor, IS_SILU: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own, is_inside = places(values, tl.program_id(0).to(tl.int64), column), column < values.COLUMNS
    inputs = load_floats(own, is_inside) * input_scale
    tl.store(own, (factor * inputs if IS_SILU else factor) * tl.sigmoid(inputs), is_inside)
