"""The small kernels of a decoder layer: norm, RoPE, the KV cache write and the activation.

Views are [tokens, heads, width], and their last stride is 1.
"""

import torch
import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from ktransformers.kernels.cpu import native
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.matrix import activate

_BLOCK = 1024  # values for each program of an elementwise kernel


def norm(gpu: Gpu, x: torch.Tensor, weights: torch.Tensor, epsilon: float, offset: float, out: torch.Tensor) -> None:
    """RMS norm of each head."""
    tokens, heads, width = x.shape
    block = next_power_of_2(width)
    heads_per_program = min(next_power_of_2(heads), cdiv(_BLOCK, block))
    gpu.launch(
        _norm_kernel,
        (tokens, cdiv(heads, heads_per_program)),
        *(x, weights, out, *x.stride()[:2], *out.stride()[:2], heads, width, float(epsilon), float(offset)),
        HEADS=heads_per_program,
        BLOCK=block,
        num_warps=min(16, max(4, block // 512)),
    )


@triton.jit
def _norm_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    is_inside = (head < heads) & (column < width)
    values = tl.load(x + token * token_stride + head * head_stride + column, is_inside, 0).to(tl.float32)
    factors = offset + tl.load(weights + column, column < width).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + epsilon)
    tl.store(out + token * out_token_stride + head * out_head_stride + column, normed * factors, is_inside)


def rotate(gpu: Gpu, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, pairing: native.Pairing) -> None:
    """RoPE, in place. `cos` and `sin` are [tokens, pairs], with the same strides."""
    tokens, heads, width = x.shape
    heads_per_program = min(next_power_of_2(heads), 16)
    gpu.launch(
        _rotate_kernel,
        (tokens, cdiv(heads, heads_per_program)),
        *(x, cos, sin, *x.stride()[:2], cos.stride(0), heads, width // 2),
        READS_HALVES=pairing == native.Pairing.HALVES,
        WRITES_HALVES=pairing != native.Pairing.NEIGHBOURS,
        HEADS=heads_per_program,
        PAIRS=next_power_of_2(width // 2),
    )


@triton.jit
def _rotate_kernel(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    table_stride: tl.tensor,
    heads: tl.tensor,
    pairs: tl.tensor,
    READS_HALVES: tl.constexpr,
    WRITES_HALVES: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    is_inside, row = (head < heads) & (pair < pairs), x + token * token_stride + head * head_stride
    first = tl.load(row + (pair if READS_HALVES else 2 * pair), is_inside).to(tl.float32)
    second = tl.load(row + (pair + pairs if READS_HALVES else 2 * pair + 1), is_inside).to(tl.float32)
    cosine = tl.load(cos + token * table_stride + pair, pair < pairs)
    sine = tl.load(sin + token * table_stride + pair, pair < pairs)
    tl.debug_barrier()  # one thread writes where another reads
    tl.store(row + (pair if WRITES_HALVES else 2 * pair), first * cosine - second * sine, is_inside)
    tl.store(row + (pair + pairs if WRITES_HALVES else 2 * pair + 1), second * cosine + first * sine, is_inside)


def store(gpu: Gpu, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor, kv_cache: torch.Tensor) -> None:
    """Writes each token's keys and values side by side, to row `slots[token]` of all the blocks' rows."""
    tokens, heads, key_width = keys.shape
    gpu.launch(
        _store_kernel,
        (tokens, cdiv(heads * kv_cache.shape[-1], _BLOCK)),
        *(keys, values, slots, kv_cache, *keys.stride()[:2], *values.stride()[:2], heads),
        KEY_WIDTH=key_width,
        WIDTH=kv_cache.shape[-1],
        BLOCK=_BLOCK,
    )


@triton.jit
def _store_kernel(
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    kv_cache: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_token_stride: tl.tensor,
    value_head_stride: tl.tensor,
    heads: tl.tensor,
    KEY_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, offset = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head, column = offset // WIDTH, offset % WIDTH
    is_inside, is_key = head < heads, column < KEY_WIDTH
    key = tl.load(keys + token * key_token_stride + head * key_head_stride + column, is_inside & is_key)
    values += token * value_token_stride - KEY_WIDTH
    value = tl.load(values + head * value_head_stride + column, is_inside & ~is_key)
    row = kv_cache + tl.load(slots + token).to(tl.int64) * heads * WIDTH
    tl.store(row + offset, tl.where(is_key, key, value), is_inside)


def apply_gating(gpu: Gpu, gate: torch.Tensor, up: torch.Tensor, gating: tuple[float, ...]) -> None:
    """Into `gate`. Both are contiguous."""
    gpu.launch(_gating_kernel, (cdiv(gate.numel(), _BLOCK),), gate, up, gating, gate.numel(), BLOCK=_BLOCK)


@triton.jit
def _gating_kernel(gate: tl.tensor, up: tl.tensor, gating: tl.tuple, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    offset = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gates, ups = tl.load(gate + offset, offset < size), tl.load(up + offset, offset < size)
    tl.store(gate + offset, activate(gates.to(tl.float32), ups.to(tl.float32), gating), offset < size)
