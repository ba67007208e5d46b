"""What all quantized safetensors come to: codes, with a scale and maybe a zero point for each group of columns."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ktransformers.errors import KTransformersError
from ktransformers.weights.tensor import ColumnOrder, FileTensor, LazyTensor
from ktransformers.weights.types import TYPES, Element, GroupType, Rows, group_type, pack_nibbles, unpack_nibbles

EXPONENT_TYPES = ("F8_E8M0", "U8")  # scales that are 2^(byte - 127)
_BYTE_SCALES = dict.fromkeys(EXPONENT_TYPES, torch.float8_e8m0fnu) | {"F8_E4M3": torch.float8_e4m3fn}


def as_bytes(part: FileTensor) -> FileTensor:
    """The same tensor as U8, which a view can transpose without decoding it."""
    shape = (*part.shape[:-1], part.type.row_bytes(part.columns))
    return FileTensor(part.name, TYPES["U8"], shape, part.file, part.offset)


class TensorParts:
    """A checkpoint's tensors, from which a reader takes the codes, scales and zero points of each weight."""

    def __init__(self, tensors: Mapping[str, FileTensor], config: Mapping[str, Any]) -> None:
        self.tensors = tensors
        self.config = config
        method = config.get("quant_method") or ""
        self.method = str(getattr(method, "value", method)).lower().removeprefix("intel/")
        self.taken: set[str] = set()

    def take(self, name: str) -> FileTensor | None:
        self.taken.add(name)
        return self.tensors.get(name)

    def require(self, name: str, owner: FileTensor) -> FileTensor:
        if (tensor := self.take(name)) is None:
            raise self.error(owner, f"cannot be read without {name}, which is missing")
        return tensor

    def check(self, tensor: FileTensor, types: tuple[str, ...], shape: tuple[int, ...] | None = None) -> None:
        if tensor.type.name not in types:
            raise self.error(tensor, f"has the type {tensor.type.name}, and should have {' or '.join(types)}")
        if shape is not None and tensor.shape != shape:
            raise self.error(tensor, f"has the shape {list(tensor.shape)}, and should have {list(shape)}")

    @staticmethod
    def error(tensor: LazyTensor, problem: str) -> KTransformersError:
        where = f"{tensor.file}: " if isinstance(tensor, FileTensor) else ""
        return KTransformersError(f"{where}{tensor.name} {problem}.")


class GroupedTensor(LazyTensor):
    """Joins the parts into blocks as rows are read. `group_index` is act-order's group for each column."""

    type: GroupType

    def __init__(
        self,
        codes: FileTensor,
        element: Element,
        shape: tuple[int, ...],
        group_columns: int,
        scales: FileTensor,
        has_zero_points: bool,
        group_index: FileTensor | None = None,
    ) -> None:
        block_columns = math.gcd(group_columns, shape[-1], 128)
        super().__init__(codes.name, group_type(element, block_columns, scales.type.dtype, has_zero_points), shape)
        self.is_reordered = group_index is not None
        self._group_columns = group_columns
        self._codes = codes
        self._scales = scales
        self._group_index = group_index

    @abstractmethod
    def _read_codes(self, start: int, stop: int) -> Rows:
        """In the order of their columns, the first in the low bits. Integers are unsigned."""

    @abstractmethod
    def _read_scales(self, start: int, stop: int) -> Rows:
        """One for each group, in their stored type."""

    def _read_zero_points(self, start: int, stop: int) -> Rows | None:
        """One for each group, or None for the middle code."""
        return None

    def read(self, start: int, stop: int) -> Rows:
        codes = self._read_codes(start, stop)
        if (order := self.column_order(start)) is not None:
            in_nibbles = self.type.element.bits == 4
            codes = pack_nibbles(unpack_nibbles(codes).take(order, axis=1)) if in_nibbles else codes.take(order, axis=1)

        groups = np.arange(0, self.columns, self.type.block_columns) // self._group_columns  # of each block
        scales = torch.from_numpy(np.ascontiguousarray(self._read_scales(start, stop)))
        scales = scales.view(_BYTE_SCALES.get(self._scales.type.name, self._scales.type.dtype))  # type: ignore[arg-type]
        zero_points = self._read_zero_points(start, stop)
        return self.type.join(codes, scales, zero_points, groups)

    def column_order(self, row: int) -> ColumnOrder | None:
        if self._group_index is None:
            return None
        stored = self._group_index.decode(0, 1).numpy().ravel()
        in_order = np.arange(self.columns) // self._group_columns
        if np.array_equal(stored, in_order) or (stored == -1).all():  # compressed-tensors' mark for unset
            return None
        order = np.argsort(stored, kind="stable")
        if not np.array_equal(stored[order], in_order):
            raise TensorParts.error(self._group_index, f"does not give each group {self._group_columns} columns")
        return order.astype(np.int32)
