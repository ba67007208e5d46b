"""The gated activation between an MLP's projections. `gating` holds the fields of `Gating` in csrc/kernels/target.h."""

import torch
import triton
import triton.language as tl

from ktransformers.kernels.gpu.device import Gpu

_BLOCK = 1024


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, gating: tl.tuple) -> tl.tensor:
    """The comparisons let a NaN through."""
    alpha, cubic, gate_limit, activated_limit, up_limit, up_offset, gate_floor = gating
    gate = tl.where(gate > gate_limit, gate_limit, tl.where(gate < gate_floor, gate_floor, gate))
    activated = gate / (1 + tl.exp(tl.minimum(-gate * (alpha + cubic * gate * gate), 80.0)))
    up = tl.where(up > up_limit, up_limit, tl.where(up < -up_limit, -up_limit, up))
    return tl.where(activated > activated_limit, activated_limit, activated) * (up + up_offset)


def apply_gating(gpu: Gpu, gate: torch.Tensor, up: torch.Tensor, gating: tuple[float, ...]) -> None:
    """Into `gate`. Both are contiguous, and may be the same tensor."""
    gpu.launch(_gating_kernel, (triton.cdiv(gate.numel(), _BLOCK),), gate, up, gating, gate.numel(), BLOCK=_BLOCK)


@triton.jit
def _gating_kernel(gate: tl.tensor, up: tl.tensor, gating: tl.tuple, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    offset = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gates, ups = tl.load(gate + offset, offset < size), tl.load(up + offset, offset < size)
    tl.store(gate + offset, activate(gates.to(tl.float32), ups.to(tl.float32), gating), offset < size)
