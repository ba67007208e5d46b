"""Tile sizes of the Triton attention kernels.

Hopper has 227 kB of shared memory and matrix instructions of 64 rows. The other tiles fit 99 kB, which all GPUs have.
"""

from typing import NamedTuple

from ktransformers.kernels.gpu.attention.base import LatentShape, Shape
from ktransformers.kernels.gpu.device import HOPPER


class DecodeTile(NamedTuple):
    heads: int
    tokens: int  # divides a page
    warps: int
    stages: int  # reading the page table takes half, so 5 keeps two tiles of the cache in flight
    resident: int  # programs that a multiprocessor holds at once
    is_transposed: bool = False  # heads are the products' columns, so that few of them still fill an instruction


class PrefillTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def padded(size: int) -> int:
    """The side of a Triton matrix that holds `size`."""
    return max(1 << (size - 1).bit_length(), 16)


def decode_tile(capability: tuple[int, int], shape: Shape) -> DecodeTile:
    is_hopper = capability == HOPPER
    if not isinstance(shape, LatentShape):
        tokens = 64 if shape.width <= 128 else 32
        return DecodeTile(16, tokens, warps=4, stages=5 if is_hopper else 3, resident=2)
    # Each tile of heads reads the whole cache, so it holds as many as its accumulators have room for.
    if is_hopper and shape.heads > 32:
        return DecodeTile(64, 64, warps=8, stages=2, resident=1)
    if is_hopper and shape.heads > 16:
        return DecodeTile(32, 64, warps=8, stages=3, resident=1, is_transposed=True)
    return DecodeTile(16, 32, warps=4, stages=5, resident=2 if is_hopper else 1)


def prefill_tile(capability: tuple[int, int], key_width: int, value_width: int) -> PrefillTile:
    widest = max(key_width, value_width)
    if capability == HOPPER:
        return PrefillTile(128, 64 if widest <= 128 else 32, warps=8, stages=3)
    if widest <= 128:
        return PrefillTile(128, 64 if widest <= 64 else 32, warps=8, stages=3)
    return PrefillTile(64, 32, warps=8, stages=2)
