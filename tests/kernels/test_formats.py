"""Packing loses nothing, and the layout is what docs/packed-layout.md says."""

import mmap

import gguf
import numpy as np
import pytest
import torch

from ktransformers.kernels.cpu import native
from tests.support import blocks


@pytest.mark.parametrize("isa", blocks.ISAS)
@pytest.mark.parametrize("kind", blocks.TYPES)
@pytest.mark.parametrize("rows", [1, 16, 37])
def test_dequantizing_equals_gguf_py(isa, kind, rows):
    cpu = native.Cpu(isa, 2)
    stored = blocks.random_rows(kind, 2 * rows, 75 if kind in blocks.FLOAT_TYPES else 3 * blocks.block_columns(kind))
    matrix = blocks.packed(cpu, kind, stored, count=2)
    expected = blocks.dequantize(stored, kind)[rows:]
    np.testing.assert_array_equal(cpu.dequantize(matrix, 1, np.arange(rows)), expected)
    picks = np.random.default_rng(0).integers(0, rows, (3, 20))
    np.testing.assert_array_equal(cpu.dequantize(matrix, 1, picks), expected[picks])


@pytest.mark.parametrize("isa", blocks.ISAS)
def test_every_half_float_is_read_exactly(isa):
    cpu = native.Cpu(isa, 1)
    halves = np.arange(1 << 16, dtype=np.uint16).reshape(-1, 64)
    matrix = blocks.packed(cpu, "F16", halves.view(np.uint8))
    np.testing.assert_array_equal(cpu.dequantize(matrix, 0, np.arange(len(halves))), halves.view(np.float16))


@pytest.mark.parametrize("kind", blocks.TYPES)
def test_packed_memory_is_page_aligned_no_larger_and_the_same_for_every_isa(kind):
    stored = blocks.random_rows(kind, 32, 512)
    views = [np.frombuffer(blocks.packed(native.Cpu(isa, 1), kind, stored), np.uint8) for isa in blocks.ISAS]
    for view in views:
        assert view.ctypes.data % mmap.PAGESIZE == 0
        assert view.nbytes == stored.nbytes == native.packed_bytes(kind, 1, 32, 512)
        np.testing.assert_array_equal(view, views[0])


def plane(data, bits):
    """[..., bytes] as [..., 16 rows, columns]."""
    words = data.unflatten(-1, (-1, 1, 16, 4)).int()
    fields = words >> torch.arange(0, 8, bits).view(-1, 1, 1) & (1 << bits) - 1
    return fields.flatten(-4, -3).transpose(-3, -2).flatten(-2)


def codes(data, bits):
    if 8 % bits == 0:
        return plane(data, bits)
    low_bytes = data.shape[-1] * 4 // bits
    return plane(data[..., :low_bytes], 4) | plane(data[..., low_bytes:], bits - 4) << 4


def read_tile(kind, tile):
    """One tile as [16, columns], with the tensor operations that a GPU has."""

    def halves(start):
        return tile[start : start + 32].view(torch.float16).float()[:, None]

    def groups(data, bits):
        return torch.cat([codes(group, bits) for group in data.split(64 * bits)], dim=1)

    if kind in blocks.FLOAT_TYPES:
        return tile.view({"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[kind]).view(32, 16).T
    bits = int(kind[1])
    if kind.endswith("_0"):
        return halves(0) * (groups(tile[32:], bits) - (1 << bits - 1))
    if kind == "Q6_K":
        factors = tile[3072:3328].view(torch.int8).view(16, 16).T
        return (halves(3328) * factors).repeat_interleave(16, 1) * (groups(tile[:3072], 6) - 32)
    scales, offsets = codes(tile[64:256], 6).repeat_interleave(32, 1).chunk(2, dim=1)
    return halves(0) * scales * groups(tile[256:], bits) - halves(32) * offsets


@pytest.mark.parametrize("kind", [*blocks.FLOAT_TYPES, "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K"])
def test_a_reader_written_from_the_documented_layout_agrees(kind):
    stored = blocks.random_rows(kind, 32, 512)
    memory = torch.from_numpy(np.array(blocks.packed(native.Cpu("portable", 1), kind, stored)))
    panels = memory.view(2, 512 // native.tile_columns()[kind], -1)
    weights = torch.cat([torch.cat([read_tile(kind, tile) for tile in panel], dim=1) for panel in panels])
    np.testing.assert_array_equal(weights.float(), blocks.dequantize(stored, kind))


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_quantizing_equals_gguf_py(kind):
    rng = np.random.default_rng(0)
    weights = (rng.normal(size=(300, 256)) * np.logspace(-9, 4, 300)[:, None]).astype(np.float32)
    weights[5] = 0
    weights[6] = np.resize([127, -127, 0.5, -0.5, 1.5, 2.5, 63.5], 256)  # ties, in magnitude and in rounding
    weights[100:200] = torch.from_numpy(weights[100:200]).bfloat16().float()
    expected = gguf.quantize(weights, gguf.GGMLQuantizationType[kind])
    np.testing.assert_array_equal(native.Cpu("portable", 2).quantize(kind, weights), expected)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_quantizing_does_not_hide_a_broken_weight(kind, value):
    weights = np.ones((1, 32), np.float32)
    weights[0, 7] = value
    scale = native.Cpu("portable", 1).quantize(kind, weights)[0, :2].view(np.float16)
    assert not np.isfinite(scale)
