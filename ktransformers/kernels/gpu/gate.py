"""Multiplies values by a gate. In the gated norm of recurrent layers, each head gets an RMSNorm too.

The n-gram embedding's gate is made from keys and queries.
"""

from typing import Literal

import torch
import triton
import triton.language as tl

from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.inputs import Inputs, store_inputs
from ktransformers.kernels.gpu.norm import RmsNorm
from ktransformers.kernels.gpu.views import head_starts, load_floats, places, view_of

GateActivation = Literal["identity", "sigmoid", "silu"]

_LEAST_PRODUCT = tl.constexpr(1e-6)  # whose root the stock n-gram gate takes


def apply_gate(
    gpu: Gpu,
    values: torch.Tensor,
    gate: torch.Tensor,
    out: torch.Tensor,
    activation: GateActivation,
    norm: RmsNorm | None = None,
    norm_before_gate: bool = True,
    shuffled: Inputs | None = None,
) -> None:
    """All are [tokens, heads, width], and `out` may be an input. Neighbouring values may share a column of `gate`.

    The norm has weights for one head or for all. `shuffled` gets the result too, and must take blocks of a head.
    """
    tokens, heads, width = values.shape
    block = triton.next_power_of_2(width)
    gpu.launch(
        _gate_kernel,
        (tokens, heads),
        *(view_of(values), view_of(gate), view_of(out), norm, shuffled),
        ACTIVATION=activation,
        WEIGHTS=norm.weights.numel() if norm else 0,
        NORM_BEFORE_GATE=norm_before_gate,
        SHUFFLES=shuffled is not None,
        BLOCK=block,
        num_warps=min(16, triton.cdiv(block, 256)),
    )


def ngram_gate(gpu: Gpu, keys: torch.Tensor, queries: torch.Tensor, value: torch.Tensor) -> None:
    """Into `keys`. All are [tokens, heads, width], and `value` has one head."""
    tokens, heads, width = keys.shape
    block, views = triton.next_power_of_2(width), map(view_of, (keys, queries, value))
    gpu.launch(_ngram_gate_kernel, (tokens, heads), *views, BLOCK=block, num_warps=min(16, triton.cdiv(block, 256)))


@triton.jit
def _gate_kernel(
    source: tl.tuple,
    gate: tl.tuple,
    out: tl.tuple,
    norm: tl.tuple,
    shuffled: tl.tuple,
    ACTIVATION: tl.constexpr,
    WEIGHTS: tl.constexpr,
    NORM_BEFORE_GATE: tl.constexpr,
    SHUFFLES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * source.WIDTH
    column, is_inside = first + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < source.WIDTH
    values = load_floats(places(source, token, column), is_inside)
    factors = load_floats(places(gate, token, column // (source.COLUMNS // gate.COLUMNS)), is_inside)
    if ACTIVATION == "sigmoid":
        factors = tl.sigmoid(factors)
    elif ACTIVATION == "silu":
        factors *= tl.sigmoid(factors)
    result = values * factors
    if norm is not None:
        normed = values if NORM_BEFORE_GATE else result
        result *= tl.rsqrt(tl.sum(normed * normed) / source.WIDTH + norm.epsilon)
        result *= norm.offset + load_floats(norm.weights + column % WEIGHTS, is_inside)
    tl.debug_barrier()  # in place and in a narrow head, several threads read the value that one of them writes
    tl.store(places(out, token, column), result, is_inside)
    if SHUFFLES:
        store_inputs(shuffled, token, True, first, first + source.WIDTH, result[None, :])


@triton.jit
def _ngram_gate_kernel(keys: tl.tuple, queries: tl.tuple, value: tl.tuple, BLOCK: tl.constexpr) -> None:
    token, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    own, is_inside = head_starts(keys, token, head) + column, column < keys.WIDTH
    query = load_floats(head_starts(queries, token, head) + column, is_inside)
    product = tl.sum(load_floats(own, is_inside) * query) * keys.WIDTH**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(product), _LEAST_PRODUCT))
    logit = tl.where(product > 0, root, tl.where(product < 0, -root, product))  # which lets a NaN through
    tl.store(own, tl.sigmoid(logit) * load_floats(places(value, token, column), is_inside), is_inside)
