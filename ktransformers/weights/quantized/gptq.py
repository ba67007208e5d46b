"""GPTQ, AWQ and AutoRound, which writes either. All their tensors are transposed: a weight's row is a column."""

import numpy as np

from ktransformers.weights.quantized.grouped import GroupedTensor, TensorParts
from ktransformers.weights.tensor import FileTensor, LazyTensor
from ktransformers.weights.types import FLOAT_TYPES, INTEGERS, Rows, pack_nibbles, unpack_nibbles

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word's eight rows
_FORMATS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}  # the others are laid out for one GPU kernel


class _Gptq(GroupedTensor):
    """A word of `qweight` holds neighbouring columns of one row; a word of `qzeros`, neighbouring rows."""

    def __init__(self, codes: FileTensor, scales: FileTensor, zeros: FileTensor, parts: TensorParts) -> None:
        if zeros.type.name != "I32":
            raise parts.error(zeros, f"has the type {zeros.type.name}. Only a pack_dtype of int32 can be read")
        groups, rows = scales.shape
        self._bits = 32 * zeros.columns // rows
        if self._bits not in INTEGERS:
            raise parts.error(codes, f"holds {self._bits}-bit weights. Those of 4 and 8 bits can be read")
        self._word_fields = 32 // self._bits
        columns = self._check_codes(codes, rows, parts)
        parts.check(scales, FLOAT_TYPES)
        parts.check(zeros, ("I32",), (groups, rows // self._word_fields))
        index_name = codes.name.removesuffix("qweight") + "g_idx"
        if group_index := parts.take(index_name):
            parts.check(group_index, ("I32", "I64"), (columns,))
        elif parts.config.get("desc_act") and not parts.config.get("static_groups") and groups > 1:
            parts.require(index_name, codes)

        group_columns = _group_size(columns, scales, parts)
        super().__init__(codes, INTEGERS[self._bits], (rows, columns), group_columns, scales, True, group_index)
        self._zeros = zeros
        self._stores_zeros_less_one = _stores_zeros_less_one(parts)
        # GPTQModel subtracts from whole words, so that a zero point of 0 borrows from its neighbour.
        self._borrows = "gptqmodel" in str(parts.config.get("meta"))

    def _check_codes(self, codes: FileTensor, rows: int, parts: TensorParts) -> int:
        """Returns the number of columns."""
        parts.check(codes, ("I32",), (codes.rows, rows))
        return codes.rows * self._word_fields

    def _read_codes(self, start: int, stop: int) -> Rows:
        return _transposed(self._codes, start, stop)

    def _read_scales(self, start: int, stop: int) -> Rows:
        return _transposed(self._scales, start, stop)

    def _read_zero_points(self, start: int, stop: int) -> Rows:
        if self._stores_zeros_less_one and self._borrows:
            return self._fields(self._zeros, start, stop, added=0xFFFFFFFF // ((1 << self._bits) - 1))
        zero_points = self._fields(self._zeros, start, stop) + np.uint8(self._stores_zeros_less_one)
        return zero_points & np.uint8((1 << self._bits) - 1)

    def _fields(self, tensor: FileTensor, start: int, stop: int, added: int = 0) -> Rows:
        """Rows of a tensor whose words hold neighbouring rows, a byte for each field."""
        words = tensor.read_columns(start // self._word_fields, -(-stop // self._word_fields)).view(np.uint32)
        packed = np.ascontiguousarray((words + np.uint32(added)).T).view(np.uint8)
        fields = (unpack_nibbles(packed) if self._bits == 4 else packed).reshape(len(packed), -1, self._word_fields)
        rows = self._in_order(fields.swapaxes(1, 2)).reshape(len(packed) * self._word_fields, -1)
        return rows[start % self._word_fields :][: stop - start]

    def _in_order(self, fields: Rows) -> Rows:
        return fields


class _Awq(_Gptq):
    """The words of both `qweight` and `qzeros` hold neighbouring rows, the even ones first."""

    def _check_codes(self, codes: FileTensor, rows: int, parts: TensorParts) -> int:
        parts.check(codes, ("I32",), (codes.rows, rows // 8))
        return codes.rows

    def _read_codes(self, start: int, stop: int) -> Rows:
        return pack_nibbles(self._fields(self._codes, start, stop))

    def _read_zero_points(self, start: int, stop: int) -> Rows:
        return self._fields(self._zeros, start, stop)

    def _in_order(self, fields: Rows) -> Rows:
        return fields.take(_AWQ_NIBBLES, axis=1)


def read(codes: FileTensor, parts: TensorParts) -> LazyTensor:
    parts.take(codes.name)
    if parts.method not in ("gptq", "awq", "auto-round"):
        raise parts.error(codes, "is quantized, but no quantization_config in config.json says whether by GPTQ or AWQ")
    if (known := _FORMATS.get(parts.method)) and (layout := _layout(parts) or known[0]) not in known:
        raise parts.error(
            codes, f"is in the {layout!r} layout of {parts.method}. These can be read: {', '.join(known)}"
        )
    if parts.config.get("rotation"):  # GPTQModel's
        raise parts.error(codes, "needs its activations to be rotated (rotation), which is not supported")
    scales, zeros = (parts.require(codes.name.removesuffix("qweight") + name, codes) for name in ("scales", "qzeros"))
    is_awq = parts.method == "awq" or "awq" in _packing(parts)
    return (_Awq if is_awq else _Gptq)(codes, scales, zeros, parts)


def _group_size(columns: int, scales: FileTensor, parts: TensorParts) -> int:
    """The config has one for all, but a layer may have its own. The last group may be cut short."""
    overrides = (each for key in ("dynamic", "extra_config") for each in (parts.config.get(key) or {}).values())
    for settings in (parts.config, *overrides):
        size = (settings or {}).get("group_size") or -1
        if -(-columns // size) == scales.rows:
            return size
    if columns % scales.rows:
        raise parts.error(scales, f"has {scales.rows} groups, which no group_size gives for {columns} columns")
    return columns // scales.rows


def _layout(parts: TensorParts) -> str:
    keys = ("checkpoint_format", "version", "format") if parts.method == "awq" else ("checkpoint_format", "format")
    layout = next(filter(None, map(parts.config.get, keys)), "")
    return str(getattr(layout, "value", layout)).lower()


def _packing(parts: TensorParts) -> str:
    """AutoRound's, which its older releases call the backend."""
    if parts.method != "auto-round":
        return ""
    packing = str(parts.config.get("packing_format") or parts.config.get("backend") or "auto")
    return "auto_round:auto_gptq" if packing == "auto" else packing


def _stores_zeros_less_one(parts: TensorParts) -> bool:
    if parts.method == "auto-round":
        return "gptq" in _packing(parts).replace("gptqmodel", "")
    return _layout(parts) != "gptq_v2"


def _transposed(tensor: FileTensor, start: int, stop: int) -> Rows:
    items = tensor.read_columns(start, stop).view(f"u{tensor.type.block_bytes}")
    return np.ascontiguousarray(items.T).view(np.uint8)
