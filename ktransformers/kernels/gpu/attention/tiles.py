"""Tile sizes of the Triton attention kernels.

Hopper has 227 kB of shared memory and matrix instructions of 64 rows. The other tiles fit 99 kB, which all GPUs have.
"""

from typing import NamedTuple

from ktransformers.kernels.gpu.attention.base import LatentShape, Shape

HOPPER = (9, 0)


class DecodeTile(NamedTuple):
    heads: int
    tokens: int  # divides a page
    warps: int
    stages: int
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
    return DecodeTile(16, 32, 4, 3, 1)


def prefill_tile(capability: tuple[int, int], key_width: int, rope: int, value_width: int) -> PrefillTile:
    return PrefillTile(64, 32, 4, 2)
