"""Weights that lie row by row beside a grid of scales: FP8 by block, channel or tensor, MXFP4 and MXFP8."""

import math
from collections.abc import Sequence

import numpy as np

from ktransformers.weights import views
from ktransformers.weights.quantized.grouped import EXPONENT_TYPES, GroupedTensor, TensorParts, as_bytes
from ktransformers.weights.tensor import FileTensor, LazyTensor
from ktransformers.weights.types import FLOAT_TYPES, FP8, MXFP4, Element, Rows

_MICROSCALED_BLOCK = (1, 32)
_LEAST_GROUP_COLUMNS = 32  # that the FP8 kernels take


class ScaledRows(GroupedTensor):
    """Each scale covers `block`, which is (rows, columns). The last blocks of a matrix may be cut short."""

    def __init__(
        self,
        codes: FileTensor,
        element: Element,
        shape: tuple[int, ...],
        scales: FileTensor,
        block: Sequence[int] | None,
        has_zero_points: bool = False,
        group_index: FileTensor | None = None,
    ) -> None:
        self._block_rows, group_columns = _block_size(shape, scales, block)
        super().__init__(codes, element, shape, group_columns, scales, has_zero_points, group_index)
        self._grid = -(-shape[-2] // self._block_rows), -(-shape[-1] // group_columns)
        # ModelOpt's fused experts share one scale.
        self._grid_count = 1 if scales.rows * scales.columns == 1 else math.prod(shape[:-2])

    def _read_codes(self, start: int, stop: int) -> Rows:
        return self._codes.read_as_rows(self.rows, start, stop)

    def _read_scales(self, start: int, stop: int) -> Rows:
        return self._by_row(self._scales, start, stop)

    def _by_row(self, grid: FileTensor, start: int, stop: int) -> Rows:
        """For each row of weights, its row of the grid."""
        matrices, rows = np.divmod(np.arange(start, stop), self.shape[-2])
        wanted = matrices % self._grid_count * self._grid[0] + rows // self._block_rows
        grid_rows = self._grid_count * self._grid[0]
        return grid.read_as_rows(grid_rows, int(wanted[0]), int(wanted[-1]) + 1)[wanted - wanted[0]]


class _Fp8Rows(ScaledRows):
    def transposed(self) -> LazyTensor | None:
        """Qwen3-VL-MoE's experts are stored the other way round. Their blocks are tall enough to become groups."""
        is_tall = math.gcd(self._block_rows, self.shape[-2]) % _LEAST_GROUP_COLUMNS == 0
        return _Fp8Columns(self) if is_tall else None


class _Fp8Columns(GroupedTensor):
    def __init__(self, source: _Fp8Rows) -> None:
        *leading, rows, columns = source.shape
        super().__init__(source._codes, FP8, (*leading, columns, rows), source._block_rows, source._scales, False)
        self._source = source
        self._code_bytes = views.transpose(as_bytes(source._codes))

    def transposed(self) -> LazyTensor:
        return self._source

    def _read_codes(self, start: int, stop: int) -> Rows:
        return self._code_bytes.read(start, stop)

    def _read_scales(self, start: int, stop: int) -> Rows:
        matrices, rows = np.divmod(np.arange(start, stop), self.shape[-2])
        matrices %= self._source._grid_count
        stored = self._scales.read_as_rows(self._source._grid_count, int(matrices[0]), int(matrices[-1]) + 1)
        grids = stored.reshape(len(stored), *self._source._grid, -1)  # the last axis is a scale's bytes
        return grids[matrices - matrices[0], :, rows // self._source._group_columns].reshape(len(rows), -1)


def holds_codes(tensor: FileTensor, parts: TensorParts) -> bool:
    if tensor.type.name in ("I8", "U8"):  # also the types of scales, zero points and plain integers
        return _scales_name(tensor, parts) is not None
    is_weight = len(tensor.shape) >= 2 and not tensor.name.endswith(("scale", "zero_point"))
    return is_weight and tensor.type.name in ("F8_E4M3", "F8_E5M2", "F4")


def read(codes: FileTensor, parts: TensorParts) -> LazyTensor:
    if codes.type.name in ("I8", "U8", "F4"):
        return read_mxfp4(codes, _take_scales(codes, parts), parts)
    return read_fp8(codes, parts.config.get("weight_block_size"), parts)


def read_fp8(codes: FileTensor, block: Sequence[int] | None, parts: TensorParts) -> LazyTensor:
    parts.check(codes, ("F8_E4M3",))
    scales = _take_scales(codes, parts)
    parts.check(scales, FLOAT_TYPES + EXPONENT_TYPES)
    return _Fp8Rows(codes, FP8, codes.shape, scales, block)


def read_mxfp4(codes: FileTensor, scales: FileTensor, parts: TensorParts) -> LazyTensor:
    if scales.type.is_float:
        raise parts.error(codes, "holds integer codes, which can be read only as compressed-tensors, GPTQ or AWQ")
    shape = (*codes.shape[:-1], 2 * codes.type.row_bytes(codes.columns))
    parts.check(scales, EXPONENT_TYPES, (*shape[:-1], shape[-1] // 32))
    return ScaledRows(codes, MXFP4, shape, scales, _MICROSCALED_BLOCK)


def read_gpt_oss(codes: FileTensor, parts: TensorParts) -> LazyTensor:
    """The codes are [experts, rows, groups, 16], and the model's parameter is [experts, columns, rows]."""
    scales = parts.require(codes.name.removesuffix("blocks") + "scales", codes)
    parts.take(codes.name)
    parts.check(scales, EXPONENT_TYPES)
    parts.check(codes, ("U8",), (*scales.shape, 16))
    shape = (*scales.shape[:-1], 32 * scales.columns)
    return views.transpose(ScaledRows(codes, MXFP4, shape, scales, _MICROSCALED_BLOCK))


def _take_scales(codes: FileTensor, parts: TensorParts) -> FileTensor:
    return parts.require(_scales_name(codes, parts) or f"{codes.name}_scale_inv", codes)


def _scales_name(codes: FileTensor, parts: TensorParts) -> str | None:
    """Despite its name, `scale_inv` multiplies too."""
    names = [f"{codes.name}_scale_inv", f"{codes.name}_scale", f"{codes.name}_weight_scale"]
    if codes.name.endswith(".weight"):
        names += [codes.name.removesuffix("weight") + name for name in ("scale", "qscale_weight")]
    return next((name for name in names if name in parts.tensors), None)


def _block_size(shape: tuple[int, ...], scales: FileTensor, declared: Sequence[int] | None) -> tuple[int, int]:
    *leading, rows, columns = shape
    count = scales.rows * scales.columns / math.prod(leading)  # for each matrix
    if count == 1 or scales.rows * scales.columns == 1:
        return rows, columns
    if count == rows and scales.shape in ((*leading, rows), (*leading, rows, 1)):
        return 1, columns

    stored = scales.shape
    if not leading and stored[1::2] == (1, 1):  # ModelOpt keeps the axes that it has reduced
        stored = stored[::2]
    grid = stored[-2:]
    even = [(rows // grid[0], columns // grid[1])] if len(grid) == 2 and all(grid) else []
    for height, width in [declared] if declared else [*even, (128, 128)]:
        if height and width and stored == (*leading, -(-rows // height), -(-columns // width)):
            return height, width
    blocks = f" in blocks of {list(declared)}" if declared else ""
    raise TensorParts.error(
        scales, f"has the shape {list(scales.shape)}, which does not fit weights of {list(shape)}{blocks}"
    )
