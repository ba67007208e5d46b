"""The types that weights are stored in."""

from dataclasses import dataclass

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

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    @property
    def is_integer(self) -> bool:
        return self.dtype is not None and not self.dtype.is_floating_point

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_columns * self.block_bytes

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
