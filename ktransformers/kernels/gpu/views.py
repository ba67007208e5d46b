"""Some of a register's columns as kernels take them: [tokens, heads, width], with a last stride of 1."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class View(NamedTuple):
    start: torch.Tensor
    token_stride: int
    head_stride: int
    WIDTH: tl.constexpr
    COLUMNS: tl.constexpr  # of all heads


def view_of(tensor: torch.Tensor) -> View:
    _, heads, width = tensor.shape
    return View(tensor, tensor.stride(0), tensor.stride(1), tl.constexpr(width), tl.constexpr(heads * width))


@triton.jit
def head_starts(view: tl.tuple, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return view.start + token * view.token_stride + head * view.head_stride


@triton.jit
def places(view: tl.tuple, token: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`column` counts through all heads, so a kernel's heads need not be the view's."""
    offset = column if view.WIDTH == view.COLUMNS else column // view.WIDTH * view.head_stride + column % view.WIDTH
    return view.start + token * view.token_stride + offset


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0).to(tl.float32)
