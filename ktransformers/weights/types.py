"""The types that weights are stored in, and the block types that hold quantized safetensors."""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

Rows = NDArray[np.uint8]  # [rows, bytes of a row], as a file holds them


@dataclass(frozen=True)
class WeightType:
    name: str
    block_columns: int
    block_bytes: int
    dtype: torch.dtype | None = None  # None for a quantized type
    header_bytes: ClassVar[int] = 0  # of a row, before its blocks

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    @property
    def is_integer(self) -> bool:
        return self.dtype is not None and not self.dtype.is_floating_point

    def row_bytes(self, columns: int) -> int:
        return self.header_bytes + columns // self.block_columns * self.block_bytes

    def cut(self, rows: Rows, start: int, stop: int) -> Rows:
        """The rows that have only those columns, which are whole blocks."""
        if start and self.header_bytes:
            return np.hstack([rows[:, : self.header_bytes], rows[:, self.row_bytes(start) : self.row_bytes(stop)]])
        return rows[:, self.row_bytes(start) - self.header_bytes : self.row_bytes(stop)]

    def decode(self, rows: Rows) -> torch.Tensor:
        if self.dtype is not None:
            return torch.from_numpy(rows).view(self.dtype)
        return torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[self.name]))

    def encode(self, values: torch.Tensor) -> Rows:
        """The inverse of `decode`, for unquantized types."""
        assert self.dtype is not None
        return values.to(self.dtype).contiguous().flatten().view(torch.uint8).numpy().reshape(len(values), -1)


_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}

# By the names that GGUF and safetensors share.
TYPES = {kind.name: WeightType(kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()} | {
    name: WeightType(name, 1, dtype.itemsize, dtype) for name, dtype in _DTYPES.items()
}
# Codes and scales in safetensors, which mean something only together.
TYPES |= {name: WeightType(name, 1, 1) for name in ("F8_E4M3", "F8_E5M2", "F8_E8M0")} | {"F4": WeightType("F4", 2, 1)}
F32 = TYPES["F32"]
FLOAT_TYPES = ("F32", "F16", "BF16")


def type_of(dtype: torch.dtype) -> WeightType:
    return next(kind for kind in TYPES.values() if kind.dtype == dtype)


@dataclass(frozen=True)
class Element:
    name: str
    bits: int

    def values(self, codes: Rows) -> torch.Tensor:
        fields = torch.from_numpy(unpack_nibbles(codes) if self.bits == 4 else codes)
        if self in (MXFP4, NVFP4):
            return torch.tensor(_E2M1_VALUES, device="cpu")[fields.int()]
        return (fields.view(torch.float8_e4m3fn) if self == FP8 else fields).float()


INTEGERS = {4: Element("INT4", 4), 8: Element("INT8", 8)}
FP8 = Element("FP8", 8)
MXFP4 = Element("MXFP4", 4)
NVFP4 = Element("NVFP4", 4)
_E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)


@dataclass(frozen=True, kw_only=True)
class GroupType(WeightType):
    element: Element
    scale_dtype: torch.dtype
    has_zero_point: bool

    @property
    def _block(self) -> np.dtype[np.void]:
        zero_point = [("zero_point", "u1")] if self.has_zero_point else []
        codes = f"V{self.block_columns * self.element.bits // 8}"
        return np.dtype([("scale", f"V{self.scale_dtype.itemsize}"), *zero_point, ("codes", codes)])

    @property
    def _middle_code(self) -> int:
        return 1 << self.element.bits - 1 if self.element in INTEGERS.values() else 0

    def join(self, codes: Rows, scales: torch.Tensor, zero_points: Rows | None, groups: NDArray[np.int64]) -> Rows:
        """`scales` and `zero_points` are [rows, groups], and `groups` gives each block's group."""
        blocks = np.empty((len(codes), len(groups)), self._block)
        blocks["codes"] = np.ascontiguousarray(codes).view(self._block["codes"])
        blocks["scale"] = scales.to(self.scale_dtype).view(torch.uint8).numpy().view(self._block["scale"])[:, groups]
        if self.has_zero_point:
            blocks["zero_point"] = self._middle_code if zero_points is None else zero_points[:, groups]
        return blocks.view(np.uint8)

    def decode(self, rows: Rows) -> torch.Tensor:
        blocks = np.ascontiguousarray(rows).view(self._block)
        values = self.element.values(blocks["codes"].copy().view(np.uint8)).view(*blocks.shape, -1)
        values -= torch.from_numpy(blocks["zero_point"].copy())[..., None] if self.has_zero_point else self._middle_code
        scales = torch.from_numpy(blocks["scale"].copy().view(np.uint8)).view(self.scale_dtype)
        return (values * scales.float()[..., None]).flatten(1)


@cache
def group_type(element: Element, columns: int, scale_dtype: torch.dtype | None, has_zero_points: bool) -> GroupType:
    """The smallest of the types in csrc/formats/ that holds such blocks exactly."""
    suffix, has_zero_point = "", element in INTEGERS.values()
    if element == MXFP4:
        scale_dtype = torch.float8_e8m0fnu
    elif element == NVFP4:
        scale_dtype = torch.float8_e4m3fn
    elif (element, columns) != (INTEGERS[4], 32) or scale_dtype not in (torch.float16, torch.bfloat16):
        scale_dtype = torch.float32
    elif scale_dtype == torch.bfloat16 and not has_zero_points:
        suffix, has_zero_point = "_SYM", False
    else:
        suffix = "_BF16" if scale_dtype == torch.bfloat16 else "_F16"
    size = scale_dtype.itemsize + has_zero_point + columns * element.bits // 8
    name = f"{element.name}_G{columns}{suffix}"
    return GroupType(name, columns, size, element=element, scale_dtype=scale_dtype, has_zero_point=has_zero_point)


@dataclass(frozen=True, kw_only=True)
class RowScaledType(WeightType):
    """A row is an fp32 scale, and then blocks of another type. So views can mix the rows of several tensors."""

    blocks: WeightType
    header_bytes: ClassVar[int] = 4

    def join(self, scales: NDArray[np.float32], blocks: Rows) -> Rows:
        return np.hstack([scales[:, None].view(np.uint8), blocks])

    def decode(self, rows: Rows) -> torch.Tensor:
        scales, blocks = (np.ascontiguousarray(part) for part in np.hsplit(rows, [self.header_bytes]))
        return self.blocks.decode(blocks) * F32.decode(scales)


# As they are held, with their outer scales. Each has the name of its blocks.
NVFP4_TYPES = {
    blocks.name: RowScaledType(blocks.name, blocks.block_columns, blocks.block_bytes, blocks=blocks)
    for blocks in (TYPES["NVFP4"], group_type(NVFP4, 16, None, False))
}
_GROUP_TYPES = [
    group_type(element, columns, dtype, has_zero_points)
    for element in (*INTEGERS.values(), FP8, MXFP4)
    for columns in (32, 64, 128)
    for dtype in (torch.float32, torch.float16, torch.bfloat16)
    for has_zero_points in (False, True)
]
# The files' types, and those that we repack into.
BY_NAME = TYPES | {kind.name: kind for kind in _GROUP_TYPES} | NVFP4_TYPES


def unpack_nibbles(packed: Rows) -> Rows:
    """Two bytes for each one, its low half first."""
    wide = packed.astype(np.uint16, order="C")
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)


def pack_nibbles(nibbles: Rows) -> Rows:
    pairs = np.ascontiguousarray(nibbles).view(np.uint16)
    return (pairs | pairs >> 4).astype(np.uint8)
