"""Random weights of every type, and reference dequantizers, which are gguf-py's for GGUF's types."""

import gguf
import numpy as np
import pytest
import torch

from ktransformers.kernels.cpu import native
from ktransformers.weights.types import BY_NAME, GroupType, RowScaledType

ISAS = native.supported_isas()
TYPES = list(native.tile_columns())
FLOAT_TYPES = ["F32", "F16", "BF16"]
INTEGER_TYPES = [kind for kind in TYPES if kind not in FLOAT_TYPES and not kind.startswith("FP8")]


# The offsets of a block's scales. Random bytes there could be infinite.
_SCALES = {
    "Q4_1": [0, 2],
    "Q5_1": [0, 2],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
}


def block_columns(kind):
    return BY_NAME[kind].block_columns


def columns_of(rows, kind):
    return (rows.shape[1] - BY_NAME[kind].header_bytes) // BY_NAME[kind].block_bytes * block_columns(kind)


def dequantize(rows, kind):
    if kind.startswith("NVFP4"):
        outer, stored = (part.copy() for part in np.hsplit(rows, [4]))
        blocks = BY_NAME[kind].blocks
        values = gguf.quants.NVFP4.dequantize(stored) if kind == "NVFP4" else blocks.decode(stored).numpy()
        return values * outer.view(np.float32)
    if isinstance(BY_NAME[kind], GroupType):
        return BY_NAME[kind].decode(rows).numpy()
    return gguf.dequantize(np.ascontiguousarray(rows), gguf.GGMLQuantizationType[kind])


def random_rows(kind, rows, columns, seed=0, fill=None):
    """uint8 [rows, row bytes], with weights of about 1 / sqrt(columns). `fill` sets every other byte."""
    rng = np.random.default_rng(seed)
    if kind in FLOAT_TYPES:
        values = rng.normal(0, columns**-0.5, (rows, columns)).astype(np.float32)
        return gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)

    shape = (rows, columns // block_columns(kind))
    blocks = rng.integers(0, 256, (*shape, BY_NAME[kind].block_bytes), dtype=np.uint8)
    if fill is not None:
        blocks[:] = fill
    if getattr(BY_NAME[kind], "has_zero_point", False):  # a code, and as far from `fill` as can be
        place = BY_NAME[kind].scale_dtype.itemsize
        blocks[..., place] = ~blocks[..., place] >> 8 - BY_NAME[kind].element.bits
    if kind.startswith("FP8"):
        blocks[blocks & 127 == 127] -= 1  # NaN
    if isinstance(BY_NAME[kind], RowScaledType):
        return _with_nvfp4_scales(blocks, kind, rng, is_normalized=fill is None)
    factors = torch.from_numpy(rng.uniform(0.5, 1, (*shape, 1)) * rng.choice([-1, 1], (*shape, 1)))

    def with_scales(scale):
        _set_scales(blocks, kind, factors * scale)
        return blocks.reshape(rows, -1)

    spread = np.sqrt(np.mean(dequantize(with_scales(1), kind) ** 2))
    return with_scales(1 if fill is not None else columns**-0.5 / spread)


def _with_nvfp4_scales(blocks, kind, rng, is_normalized):
    """Block scales of 32 to 240, and an outer scale that differs from row to row."""
    spans = block_columns(kind) // 16
    blocks[..., :spans] = rng.integers(0x60, 0x78, (*blocks.shape[:2], spans))
    size = (blocks.shape[1] * block_columns(kind)) ** -0.5 / 300 if is_normalized else 1
    outer = rng.uniform(0.5, 1, len(blocks)) * size
    return BY_NAME[kind].join(outer.astype(np.float32), blocks.reshape(len(blocks), -1))


def _set_scales(blocks, kind, scales):
    if kind.startswith("MXFP4"):
        blocks[..., :1] = (scales.abs().log2().round() + 127).byte()
    elif kind == "IQ1_M":  # a nibble at the top of each of the last four uint16
        nibbles = scales.half().numpy().view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
    else:
        stored = scales.to(getattr(BY_NAME[kind], "scale_dtype", torch.float16)).view(torch.uint8).numpy()
        for offset in _SCALES.get(kind, [0]):
            blocks[..., offset : offset + stored.shape[-1]] = stored


def gguf_tensors(name, kind, rows, shape):
    """For `Contents.tensors`, with the leading dimensions `shape`. NVFP4's matrices keep their first row's scale."""
    header, stored = (part.copy() for part in np.split(rows.reshape(*shape, -1), [BY_NAME[kind].header_bytes], -1))
    if not header.size:
        return {name: (kind, stored)}
    scales = torch.from_numpy(header.view(np.float32)[..., 0, :].flatten())
    return {name: (kind, stored), name.removesuffix("weight") + "scale": scales}


def packed(cpu, kind, rows, count=1, orders=None):
    """A native matrix from `count` stacked matrices' rows."""
    matrix = native.Matrix(kind, count, len(rows) // count, columns_of(rows, kind), orders)
    for index, part in enumerate(np.split(rows, count)):
        cpu.pack(matrix, index, 0, part)
    return matrix


def as_the_kernel_sees(x, kind):
    """Integer weights multiply int8 activations with a scale for each 32."""
    if kind not in INTEGER_TYPES:
        return x.astype(np.float64)
    padded = np.pad(x.astype(np.float32), [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 32)])
    groups = padded.reshape(-1, 32)
    largest = np.abs(groups).max(axis=1, keepdims=True)
    codes = np.rint(groups * (np.float32(127) / np.where(largest > 0, largest, 1)))
    return (codes.astype(np.float64) * (largest / np.float32(127))).reshape(padded.shape)[..., : x.shape[-1]]


def check_product(out, kind, stored, x):
    """Against fp64 on the same rounded activations, so that only fp32 rounding is allowed for."""
    weights, seen = dequantize(stored, kind).astype(np.float64), as_the_kernel_sees(x, kind)
    bound = 2.0**-20 * np.abs(seen).sum(1, keepdims=True) * np.abs(weights).max(1)
    assert (np.abs(out - seen @ weights.T) <= bound).all()


# One of each decoder and each kind of arithmetic.
_REPRESENTATIVE = {
    "BF16",
    "Q5_0",
    "Q8_0",
    "Q2_K",
    "Q4_K",
    "Q6_K",
    "IQ2_XS",
    "IQ3_XXS",
    "MXFP4",
    "NVFP4",
    "INT4_G128",
    "FP8_G128",
}


def marks(kind):
    return () if kind in _REPRESENTATIVE else pytest.mark.full
