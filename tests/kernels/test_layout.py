"""The layout is what docs/kernels.md says: a reader written from that page gets the same weights."""

import gguf
import numpy as np
import pytest
import torch

from ktransformers.kernels.cpu import native
from tests.support import blocks


def plane(data, bits):
    """[..., bytes] as [..., 16 rows, columns]."""
    words = data.unflatten(-1, (-1, 1, 16, 4)).int()
    fields = words >> torch.arange(0, 8, bits).view(-1, 1, 1) & (1 << bits) - 1
    return fields.flatten(-4, -3).transpose(-3, -2).flatten(-2)


def codes(data, bits):
    low_bits = 1 << bits.bit_length() - 1
    low = plane(data[: 64 * low_bits], low_bits)
    return low if bits == low_bits else low | plane(data[64 * low_bits :], bits - low_bits) << low_bits


class TileReader:
    """Takes a tile's fields in order, each as [16 rows, ...], with the tensor operations that a GPU has."""

    def __init__(self, tile):
        self.rest = tile

    def bytes(self, count):
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken.clone()

    def values(self, dtype, count=1):
        return self.bytes(16 * count * dtype.itemsize).view(dtype).view(count, 16).T.float()

    def half(self):
        return self.values(torch.float16)

    def codes(self, bits, groups=1):
        return torch.cat([codes(self.bytes(64 * bits), bits) for _ in range(groups)], dim=1)

    def numbers(self, bits, count):
        stream = self.bytes(2 * bits * count).view(-1, 16, 2 if bits * count % 32 else 4).transpose(0, 1)
        digits = stream.reshape(16, -1, 1) >> torch.arange(8) & 1
        return (digits.view(16, count, bits) << torch.arange(bits)).sum(-1)

    def signs(self, even):
        """[16, 32 octets, 8] of 0 or 1, and each octet's spare bit."""
        bits = self.bytes(512).view(8, 16, 4, 1).transpose(0, 1) >> torch.arange(8) & 1
        signs = bits.view(16, 8, 4, 2, 4).permute(0, 1, 4, 3, 2).reshape(16, 32, 8)
        spare = signs.sum(-1) & 1
        signs[..., 7] ^= spare * even
        return signs, spare


def spans(values):
    return values.repeat_interleave(256 // values.shape[1], dim=1)


def read_codebook_tile(kind, tile):
    codec = getattr(gguf.quants, kind)
    grid = torch.from_numpy(codec.grid[0, 0])
    index_bits = {"IQ1_S": 11, "IQ1_M": 12, "IQ2_S": 10, "IQ3_S": 9}.get(kind, 8)
    indices = tile.numbers(index_bits, 256 // grid.shape[1])
    if kind.startswith("IQ1"):
        factors = tile.numbers(4, 8) if kind == "IQ1_S" else tile.numbers(3, 16)
        downward = spans(factors >> 3 if kind == "IQ1_S" else indices >> 11)
        return tile.half() * spans(2 * (factors & 7) + 1) * (grid[indices & 2047].flatten(1) + 0.125 - downward / 4)
    signs, spare = tile.signs(even=kind.endswith("XS"))
    if kind.endswith("XXS"):
        factors = (spare.view(16, 8, 4) << torch.arange(4)).sum(-1)
    else:
        factors = tile.numbers(4, 8 if kind == "IQ3_S" else 16)
    magnitudes = grid[indices + 256 * spare if kind == "IQ2_XS" else indices].flatten(1)
    unit = {"IQ3_XXS": 1 / 4, "IQ3_S": 1}.get(kind, 1 / 8)
    return tile.half() * unit * spans(2 * factors + 1) * magnitudes * (1 - 2 * signs.flatten(1))


def read_tile(kind, tile):
    """One tile as [16, columns]."""
    stored = blocks.BY_NAME[kind]
    if kind in blocks.FLOAT_TYPES:
        return tile.values(stored.dtype, 32)
    if kind in native.codebook_types():
        return read_codebook_tile(kind, tile)
    if kind.startswith("FP8"):
        return tile.values(torch.float32) * tile.values(torch.float8_e4m3fn, stored.block_columns)
    if kind.startswith("MXFP4"):
        return 2 ** (tile.values(torch.uint8) - 128) * torch.tensor(gguf.quants.MXFP4.kvalues)[tile.codes(4)]
    if kind.startswith("NVFP4"):  # less the rows' own scales
        groups = native.tile_columns()[kind] // 32
        scales = tile.values(torch.float8_e4m3fn, 2 * groups).repeat_interleave(16, dim=1)
        return scales * torch.tensor(gguf.quants.NVFP4.kvalues)[tile.codes(4, groups)] / 2
    if kind.startswith("IQ4"):
        scale = tile.half() * (spans(tile.numbers(6, 8) - 32) if kind == "IQ4_XS" else 1)
        return scale * torch.tensor(gguf.quants.IQ4_NL.kvalues)[tile.codes(4, stored.block_columns // 32)]
    if kind.startswith("INT"):
        scale, zero = tile.values(stored.scale_dtype), tile.values(torch.uint8) if stored.has_zero_point else 8
        return scale * (tile.codes(int(kind[3]), stored.block_columns // 32) - zero)
    bits = int(kind[1])
    if kind.endswith("_0"):
        return tile.half() * (tile.codes(bits) - (1 << bits - 1))
    if kind.endswith("_1"):
        scale, minimum = tile.half(), tile.half()
        return scale * tile.codes(bits) + minimum
    if kind == "Q3_K":
        centered, factors = tile.codes(3, 8) - 4, tile.numbers(6, 16) - 32
        return tile.half() * spans(factors) * centered
    if kind == "Q6_K":
        factors = tile.values(torch.int8, 16)
        return tile.half() * spans(factors) * (tile.codes(6, 8) - 32)
    scale, offset, factors = tile.half(), tile.half(), tile.numbers(*((4, 32) if kind == "Q2_K" else (6, 16)))
    return scale * spans(factors[:, 0::2]) * tile.codes(bits, 8) - offset * spans(factors[:, 1::2])


def read_panel(kind, panel):
    row_scales = panel.values(torch.float32) if kind.startswith("NVFP4") else 1
    tiles = panel.rest.view(512 // native.tile_columns()[kind], -1)
    return torch.cat([read_tile(kind, TileReader(tile)) for tile in tiles], dim=1) * row_scales


@pytest.mark.parametrize("kind", blocks.TYPES)
def test_a_reader_written_from_the_documented_layout_agrees(kind):
    stored = blocks.random_rows(kind, 32, 512)
    memory = torch.from_numpy(np.array(blocks.packed(native.Cpu("portable", 1), kind, stored)))
    weights = torch.cat([read_panel(kind, TileReader(panel)) for panel in memory.view(2, -1)])
    np.testing.assert_array_equal(weights, blocks.dequantize(stored, kind))
