"""The compressed-tensors format of llm-compressor, and of Kimi-K2-Thinking."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ktransformers.weights.quantized import nvfp4, scaled
from ktransformers.weights.quantized.grouped import TensorParts
from ktransformers.weights.tensor import FileTensor, LazyTensor
from ktransformers.weights.types import FLOAT_TYPES, INTEGERS, Rows, unpack_nibbles


class _Integers(scaled.ScaledRows):
    """Codes and zero points are signed if they are stored a byte each, and biased if they are packed."""

    def __init__(
        self, codes: FileTensor, bits: int, block: Sequence[int] | None, symmetric: bool, parts: TensorParts
    ) -> None:
        weight = codes.name.removesuffix("_packed")
        is_packed = weight != codes.name
        parts.check(codes, ("I32", "U8") if is_packed else ("I8",))
        self._bits = bits if is_packed else 8
        shape = (*codes.shape[:-1], codes.type.row_bytes(codes.columns) * 8 // self._bits)
        scales = parts.require(f"{weight}_scale", codes)
        parts.check(scales, FLOAT_TYPES)
        zero_name = f"{weight}_zero_point"
        self._zero_points = None if symmetric else parts.require(zero_name, codes)
        parts.take(zero_name)
        if group_index := parts.take(f"{weight}_g_idx"):
            parts.check(group_index, ("I32", "I64"), shape[-1:])
        super().__init__(codes, INTEGERS[self._bits], shape, scales, block, not symmetric, group_index)

        if self._zero_points and self._zero_points.type.name == "I8":
            parts.check(self._zero_points, ("I8",), scales.shape)
        elif self._zero_points:
            parts.check(self._zero_points, ("I32",), (-(-self.rows * self._bits // 32), self._grid[1]))

    def _read_codes(self, start: int, stop: int) -> Rows:
        codes = super()._read_codes(start, stop)
        return codes ^ np.uint8(128) if self._codes.type.name == "I8" else codes

    def _read_zero_points(self, start: int, stop: int) -> Rows | None:
        if self._zero_points is None:
            return None
        if self._zero_points.type.name == "I8":
            return self._by_row(self._zero_points, start, stop) + np.uint8(1 << self._bits - 1)
        word_rows = 32 // self._bits  # they are packed down the columns
        words = self._zero_points.read(start // word_rows, -(-stop // word_rows))
        fields = (unpack_nibbles(words) if self._bits == 4 else words).reshape(len(words), -1, word_rows)
        return fields.swapaxes(1, 2).reshape(len(words) * word_rows, -1)[start % word_rows :][: stop - start]


def read(codes: FileTensor, parts: TensorParts) -> LazyTensor:
    module = codes.name.rpartition(".")[0]
    scheme = _scheme(module, codes, parts)
    parts.take(codes.name)
    parts.take(f"{module}.weight_shape")
    kind, bits = scheme.get("type", "int"), scheme.get("num_bits", 8)
    group_size = scheme.get("group_size") or 0
    block = scheme.get("block_structure") or ((1, group_size) if group_size > 0 else None)
    if isinstance(block, str):  # as in "128x128"
        block = [int(size) for size in block.split("x")]
    if kind == "float" and not scheme.get("symmetric", True):
        raise parts.error(codes, "holds floats with zero points, which cannot be read")
    if kind == "int" and bits in INTEGERS:
        return _Integers(codes, bits, block, scheme.get("symmetric", True), parts)
    if kind == "float" and bits == 8:
        parts.take(f"{module}.weight_zero_point")  # zeros
        return scaled.read_fp8(codes, block, parts)
    if kind == "float" and bits == 4:
        scales = parts.require(f"{module}.weight_scale", codes)
        is_nvfp4 = scales.type.name == "F8_E4M3" or f"{module}.weight_global_scale" in parts.tensors
        return (nvfp4.read_compressed if is_nvfp4 else scaled.read_mxfp4)(codes, scales, parts)
    raise parts.error(codes, f"holds {bits}-bit {kind} weights. Those of 4 and 8 bits can be read")


def _scheme(module: str, codes: FileTensor, parts: TensorParts) -> Mapping[str, Any]:
    """How the module's weights are quantized. Names win over patterns, in sorted order, and those over classes."""
    transforms = (parts.config.get("transform_config") or {}).get("config_groups") or {}
    if any("weight" not in use["location"] for transform in transforms.values() for use in transform["apply"]):
        raise parts.error(codes, "needs its activations to be rotated (transform_config), which is not supported")

    groups = [group for group in (parts.config.get("config_groups") or {}).values() if group.get("weights")]
    if len(groups) == 1:
        return groups[0]["weights"]
    targets = {target: group["weights"] for group in groups for target in group.get("targets", ())}
    patterns = (target for target in sorted(targets) if target.startswith("re:") and _matches(target[3:], module))
    own_class = "Embedding" if module.endswith("embed_tokens") else "Linear"
    if (scheme := targets.get(module) or targets.get(next(patterns, own_class))) is None:
        raise parts.error(codes, "is quantized, but no group of a quantization_config in config.json says how")
    return scheme


def _matches(pattern: str, module: str) -> bool:
    try:
        return re.match(pattern, module) is not None
    except re.error as error:
        raise ValueError(f"the target {pattern!r} is no valid pattern") from error
