"""What lies between the projections and attention, in one launch: each head's RMSNorm, RoPE and the KV cache write.

Views are [tokens, heads, width], and their last stride is 1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ktransformers.kernels.cpu import native
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.norm import RmsNorm
from ktransformers.kernels.gpu.views import View, head_starts, view_of

PAD_SLOT_ID = -1  # of a token that is not written to the cache
_BLOCK = 1024  # values for each program, or one head


@dataclass(frozen=True)
class Rope:
    cos: torch.Tensor  # [tokens, pairs]
    sin: torch.Tensor  # with the same strides
    pairing: native.Pairing
    first: int = 0  # the column of a head at which it starts
    is_inverse: bool = False


@dataclass(frozen=True)
class Heads:
    """Queries or keys, and what is done to them.

    The norm comes first, and covers as many columns as it has weights. Those may have a row for each head.
    """

    source: torch.Tensor
    norm: RmsNorm | None = None
    rope: Rope | None = None


class _Rotation(NamedTuple):
    cos: torch.Tensor
    sin: torch.Tensor
    token_stride: int
    FIRST: tl.constexpr
    PAIRS: tl.constexpr
    READS_HALVES: tl.constexpr
    WRITES_HALVES: tl.constexpr
    SIGN: tl.constexpr  # of the angles


class _Job(NamedTuple):
    source: View
    norm: RmsNorm | None
    rotation: _Rotation | None
    NORMED: tl.constexpr
    NORM_STRIDE: tl.constexpr  # from one head's weights to the next one's
    HEADS: tl.constexpr
    TILE_HEADS: tl.constexpr
    TILE_COLUMNS: tl.constexpr


def transform(gpu: Gpu, heads: Heads, out: torch.Tensor) -> None:
    """`out` may be the source."""
    job, programs = _job(heads)
    gpu.launch(_rope_kernel, (len(out), programs), job, view_of(out), None, None, None, None, QUERY_TILES=programs)


def transform_and_cache(
    gpu: Gpu,
    queries: Heads,
    out: torch.Tensor,
    keys: Heads,
    values: torch.Tensor | None,
    slots: torch.Tensor,
    kv_cache: torch.Tensor,
) -> None:
    """The queries go to `out`. A token's keys and values go side by side, to row `slots[token]` of all blocks' rows."""
    (query_job, query_programs), (key_job, key_programs) = _job(queries), _job(keys, values)
    cached = key_job, None if values is None else view_of(values), slots, view_of(kv_cache.flatten(0, 1))
    grid = len(out), query_programs + key_programs
    gpu.launch(_rope_kernel, grid, query_job, view_of(out), *cached, QUERY_TILES=query_programs)


def cache_rows(gpu: Gpu, keys: Heads, values: torch.Tensor | None, slots: torch.Tensor, kv_cache: torch.Tensor) -> None:
    """Likewise, without queries."""
    job, programs = _job(keys, values)
    cached = job, None if values is None else view_of(values), slots, view_of(kv_cache.flatten(0, 1))
    gpu.launch(_rope_kernel, (len(slots), programs), None, None, *cached, QUERY_TILES=0)


def _job(heads: Heads, values: torch.Tensor | None = None) -> tuple[_Job, int]:
    """With its number of programs for each token."""
    _, count, width = heads.source.shape
    columns = triton.next_power_of_2(max(width, 0 if values is None else values.shape[2]))
    tile_heads = min(triton.next_power_of_2(count), triton.cdiv(_BLOCK, columns))
    rotation = None
    if rope := heads.rope:
        halves = rope.pairing == native.Pairing.HALVES, rope.pairing != native.Pairing.NEIGHBOURS
        constants = map(tl.constexpr, (rope.first, rope.cos.shape[1], *halves, -1 if rope.is_inverse else 1))
        rotation = _Rotation(rope.cos, rope.sin, rope.cos.stride(0), *constants)
    normed = heads.norm.weights.shape[-1] if heads.norm else 0
    norm_stride = normed if heads.norm and heads.norm.weights.ndim > 1 else 0
    sizes = map(tl.constexpr, (normed, norm_stride, count, tile_heads, columns))
    return _Job(view_of(heads.source), heads.norm, rotation, *sizes), triton.cdiv(count, tile_heads)


@triton.jit
def _rope_kernel(
    queries: tl.tuple,
    out: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    slots: tl.tensor,
    kv_cache: tl.tuple,
    QUERY_TILES: tl.constexpr,
) -> None:
    """The grid is (tokens, the queries' tiles of heads and then the keys')."""
    token, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if QUERY_TILES > 0 and tile < QUERY_TILES:
        _transform(queries, token, tile, None, out, token)
    elif slots is not None:
        slot = tl.load(slots + token).to(tl.int64)
        if slot >= 0:
            _transform(keys, token, tile - QUERY_TILES, values, kv_cache, slot)


@triton.jit
def _transform(
    job: tl.tuple, token: tl.tensor, tile: tl.tensor, values: tl.tuple, out: tl.tuple, out_row: tl.tensor
) -> None:
    head = tile * job.TILE_HEADS + tl.arange(0, job.TILE_HEADS)[:, None]
    column = tl.arange(0, job.TILE_COLUMNS)[None, :]
    source, target = head_starts(job.source, token, head), head_starts(out, out_row, head)
    is_head = head < job.HEADS
    is_inside = is_head & (column < job.source.WIDTH)
    scale = 1.0
    if job.norm is not None:
        normed = tl.load(source + column, is_head & (column < job.NORMED), 0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(normed * normed, 1, keep_dims=True) / job.NORMED + job.norm.epsilon)
    result = _load_normed(job, source, head, column, is_inside, scale)

    if job.rotation is not None:
        rope = job.rotation
        place = column - rope.FIRST
        is_rotated = (place >= 0) & (place < 2 * rope.PAIRS)
        pair = place % rope.PAIRS if rope.WRITES_HALVES else place // 2
        is_second = place >= rope.PAIRS if rope.WRITES_HALVES else place % 2 == 1
        at = rope.FIRST + (pair if rope.READS_HALVES else 2 * pair)
        first = _load_normed(job, source, head, at, is_head & is_rotated, scale)
        at += rope.PAIRS if rope.READS_HALVES else 1
        second = _load_normed(job, source, head, at, is_head & is_rotated, scale)
        cos = tl.load(rope.cos + token * rope.token_stride + pair, is_rotated, 0)
        sin = tl.load(rope.sin + token * rope.token_stride + pair, is_rotated, 0) * rope.SIGN
        rotated = tl.where(is_second, second * cos + first * sin, first * cos - second * sin)
        result = tl.where(is_rotated, rotated, result)

    tl.debug_barrier()  # in place, one thread writes where another reads
    tl.store(target + column, result, is_inside)
    if values is not None:
        is_value = is_head & (column < values.WIDTH)
        carried = tl.load(head_starts(values, token, head) + column, is_value)
        tl.store(target + job.source.WIDTH + column, carried, is_value)


@triton.jit
def _load_normed(
    job: tl.tuple, source: tl.tensor, head: tl.tensor, column: tl.tensor, mask: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    loaded = tl.load(source + column, mask, 0).to(tl.float32)
    if job.norm is not None:
        is_normed = (column >= 0) & (column < job.NORMED)
        weights = job.norm.weights + column
        if job.NORM_STRIDE > 0:
            weights, is_normed = weights + head * job.NORM_STRIDE, is_normed & mask
        factors = job.norm.offset + tl.load(weights, is_normed, 0).to(tl.float32)
        loaded = tl.where(is_normed, loaded * scale * factors, loaded)
    return loaded
