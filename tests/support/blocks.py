"""Random weights of every type, and gguf-py's reading of them."""

import gguf
import numpy as np

from ktransformers.kernels.cpu import native

ISAS = native.supported_isas()
TYPES = list(native.tile_columns())
FLOAT_TYPES = ["F32", "F16", "BF16"]
QUANTIZED_TYPES = [kind for kind in TYPES if kind not in FLOAT_TYPES]

# The offsets of a block's fp16 fields. Random bytes there could be infinite.
_HALVES = {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}


def block_columns(kind):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]


def dequantize(rows, kind):
    return gguf.dequantize(np.ascontiguousarray(rows), gguf.GGMLQuantizationType[kind])


def random_rows(kind, rows, columns, seed=0, fill=None):
    """uint8 [rows, row bytes], with weights of about 1 / sqrt(columns). `fill` sets every other byte."""
    rng = np.random.default_rng(seed)
    ggml_type = gguf.GGMLQuantizationType[kind]
    if kind in FLOAT_TYPES:
        values = rng.normal(0, columns**-0.5, (rows, columns)).astype(np.float32)
        return gguf.quantize(values, ggml_type).view(np.uint8)

    width, size = gguf.GGML_QUANT_SIZES[ggml_type]
    blocks = rng.integers(0, 256, (rows, columns // width, size), dtype=np.uint8)
    if fill is not None:
        blocks[:] = fill
    factors = rng.uniform(0.5, 1, (rows, columns // width, 1)) * rng.choice([-1, 1], (rows, columns // width, 1))

    def with_scales(scale):
        for offset in _HALVES.get(kind, [0]):
            blocks[..., offset : offset + 2] = (factors * scale).astype(np.float16).view(np.uint8)
        return blocks.reshape(rows, -1)

    spread = np.sqrt(np.mean(dequantize(with_scales(1), kind) ** 2))
    return with_scales(1 if fill is not None else columns**-0.5 / spread)


def packed(cpu, kind, rows, count=1):
    """A native matrix from `count` stacked matrices' rows."""
    width, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    matrix = native.Matrix(kind, count, len(rows) // count, rows.shape[1] // size * width)
    for index, part in enumerate(np.split(rows, count)):
        cpu.pack(matrix, index, 0, part)
    return matrix


def as_the_kernel_sees(x, kind):
    """Quantized weights multiply int8 activations with a scale for each 32."""
    if kind in FLOAT_TYPES:
        return x.astype(np.float64)
    groups = x.astype(np.float32).reshape(-1, 32)
    largest = np.abs(groups).max(axis=1, keepdims=True)
    codes = np.rint(groups * (np.float32(127) / np.where(largest > 0, largest, 1)))
    return (codes.astype(np.float64) * (largest / np.float32(127))).reshape(x.shape)
