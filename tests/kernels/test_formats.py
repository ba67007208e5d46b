"""Packing loses nothing."""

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


@pytest.mark.parametrize("kind", blocks.TYPES)
def test_packed_memory_is_page_aligned_no_larger_and_the_same_for_every_isa(kind):
    stored = blocks.random_rows(kind, 32, 512)
    views = [np.frombuffer(blocks.packed(native.Cpu(isa, 1), kind, stored), np.uint8) for isa in blocks.ISAS]
    for view in views:
        assert view.ctypes.data % mmap.PAGESIZE == 0
        assert view.nbytes == stored.nbytes == native.packed_bytes(kind, 1, 32, 512)
        np.testing.assert_array_equal(view, views[0])


@pytest.mark.parametrize("isa", blocks.ISAS)
def test_every_mxfp4_exponent_is_read_exactly(isa):
    cpu = native.Cpu(isa, 1)
    stored = np.full((256, 17), 0x91, np.uint8)
    stored[:, 0] = np.arange(256)
    actual = cpu.dequantize(blocks.packed(cpu, "MXFP4", stored), 0, np.arange(256))
    np.testing.assert_array_equal(actual, blocks.dequantize(stored, "MXFP4"))


@pytest.mark.parametrize("isa", blocks.ISAS)
@pytest.mark.parametrize("kind", ["NVFP4", "NVFP4_G16"])
def test_every_nvfp4_scale_is_read_exactly(isa, kind):
    cpu, stored = native.Cpu(isa, 1), blocks.random_rows(kind, 256, 64)
    stored[:, 4] = np.arange(256)
    expected = blocks.dequantize(stored, kind)
    rows = np.flatnonzero(~np.isnan(expected[:, 0]))  # the readers refuse a NaN
    assert len(rows) >= 254
    np.testing.assert_array_equal(cpu.dequantize(blocks.packed(cpu, kind, stored), 0, rows), expected[rows])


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
