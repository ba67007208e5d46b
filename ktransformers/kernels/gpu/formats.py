"""Reads the packed layout (docs/kernels.md) on a GPU.

Tensor cores want each thread to hold two neighbouring columns of every eight, but a word of codes holds a whole octet.
A product may take its columns in any order, so blocks come out in the order that gives a thread whole groups, and the
inputs are shuffled to match. While they are decoded, tensors have the axes [row, octet, quad, pair, group, half].
"""

from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from ktransformers.kernels.cpu import native

PANEL_ROWS = tl.constexpr(16)
GROUP_COLUMNS = tl.constexpr(32)
_LINE = tl.constexpr(64)  # the bytes of one word in each row of a panel
_COUNTING = tl.constexpr(8)


@dataclass(frozen=True)
class Format:
    """What a kernel is compiled for."""

    family: str
    bits: int
    tile_columns: int
    tile_bytes: int
    header_bytes: int  # of a panel: its rows' scales, if they have any
    step_columns: int  # decoded at a time
    scale_type: Any

    @classmethod
    def of(cls, name: str) -> "Format":
        columns = native.tile_columns()[name]
        header_bytes = native.packed_bytes(name, 1, 16, 0)
        tile = columns, native.packed_bytes(name, 1, 16, columns) - header_bytes, header_bytes
        if name in ("F32", "F16", "BF16"):
            return cls("FLOAT", 16, *tile, 64, {"F32": tl.float32, "F16": tl.float16, "BF16": tl.bfloat16}[name])
        if name.startswith("FP8"):
            return cls("FP8", 8, *tile, columns, tl.float32)
        if name in ("INT4_G128", "INT4_G64"):
            return cls("MARLIN", 4, *tile, columns, tl.float32)
        if name == "INT4_G32_SYM":
            return cls("Q_0", 4, *tile, 256, tl.bfloat16)
        if name.startswith("INT"):
            scale_type = {"F16": tl.float16, "BF16": tl.bfloat16}.get(name.rpartition("_")[2], tl.float32)
            return cls("INT", int(name[3]), *tile, 256 if name[3] == "4" else 128, scale_type)
        if name.startswith("Q"):
            return cls(f"Q{name[2:]}", int(name[1]), *tile, 128 if name == "Q8_0" else 256, tl.float16)
        return cls(name.partition("_G")[0], 4, *tile, 256, tl.float16)

    @property
    def step_order(self) -> NDArray[np.int64]:
        """The column at each place of a step."""
        columns = np.arange(self.step_columns)
        if self.family == "MARLIN":  # [word, quad, byte // 2, byte % 2] to [nibble % 4, word, nibble // 4]
            return columns.reshape(-1, 2, 2, 2).transpose(3, 1, 0, 2).ravel()
        if self.family in ("FLOAT", "FP8"):
            return columns
        return columns.reshape(-1, 16, 2).transpose(1, 0, 2).ravel()


def table_of(name: str) -> NDArray[np.int32]:
    """The numbers 0 to 7, then 128 as two bf16, or else a codebook: four magnitudes a word, for IQ1 raised by one."""
    counting = np.arange(_COUNTING.value, dtype=np.int32)
    if name not in native.codebook_types():
        return np.append(counting, np.int32(0x43004300))
    magnitudes = (getattr(gguf.quants, name).grid + name.startswith("IQ1")).astype(np.uint8)
    return np.concatenate([counting, magnitudes.ravel().view(np.int32)])


@triton.jit
def rows_within(panels: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The first ROWS rows. Past so many panels, they repeat."""
    rows = tl.arange(0, ROWS)
    return tl.minimum(rows // PANEL_ROWS, panels - 1) * PANEL_ROWS + rows % PANEL_ROWS


@triton.jit
def panel_offset(panel: tl.tensor, tiles: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return panel * tiles * FORMAT.tile_bytes + panel * FORMAT.header_bytes


@triton.jit
def scale_rows(
    values: tl.tensor, matrix: tl.tensor, rows: tl.tensor, tiles: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """`values` [rows, any] times the rows' own scales, which `read_step` leaves out. Without them NVFP4 fits bf16."""
    if FORMAT.header_bytes > 0:
        headers = (matrix + panel_offset(rows // PANEL_ROWS, tiles, FORMAT)).to(tl.pointer_type(tl.float32))
        values *= tl.load(headers + rows % PANEL_ROWS)[:, None]
    return values


@triton.jit
def read_axes(table: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """Indices along the axes of octet, quad, pair, group and half.

    They are loaded, because Triton decodes straight into the tensor cores' layout only if no `arange` is an operand.
    """
    return (
        tl.load(table + tl.arange(0, 4)[None, :, None, None, None, None]),
        tl.load(table + tl.arange(0, 2)[None, None, :, None, None, None]),
        tl.load(table + tl.arange(0, 2)[None, None, None, :, None, None]),
        tl.load(table + tl.arange(0, FORMAT.step_columns // GROUP_COLUMNS)[None, None, None, None, :, None]),
        tl.load(table + tl.arange(0, 2)[None, None, None, None, None, :]),
    )


@triton.jit
def read_step(
    matrix: tl.tensor,
    table: tl.tensor,
    axes: tl.tuple,
    rows: tl.tensor,
    step: tl.tensor,
    tiles: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Weights [rows, step columns] in `step_order`. Past the end of a row, they repeat."""
    if FORMAT.family == "FLOAT" or FORMAT.family == "FP8":
        weights = _floats(matrix, table, rows, step, tiles, FORMAT)
    elif FORMAT.family == "MARLIN":
        codes, zero, scale = read_nibbles(matrix, table, rows, step, tiles, FORMAT)
        weights = (codes.to(tl.float32) - zero) * scale
    else:
        octet, quad, pair, group, half = axes
        index = step
        if FORMAT.tile_columns < FORMAT.step_columns:
            TILE_GROUPS: tl.constexpr = FORMAT.tile_columns // GROUP_COLUMNS
            index = tl.minimum(step * (FORMAT.step_columns // FORMAT.tile_columns) + group // TILE_GROUPS, tiles - 1)
            group &= TILE_GROUPS - 1
        place = group, octet, quad, 16 * pair, 8 * half
        weights = _blocks(_tile(matrix, table, rows, index, tiles, FORMAT), place, table + _COUNTING, FORMAT)
    return tl.reshape(weights, (rows.shape[0], FORMAT.step_columns))


@triton.jit
def read_nibbles(
    matrix: tl.tensor, table: tl.tensor, rows: tl.tensor, step: tl.tensor, tiles: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's codes in bf16, and its zero points and scales [rows, 1]. Codes and zero points are raised by 128.

    As in Marlin, one instruction makes two floats: under the exponent of 128, a nibble reads as 128 + itself.
    """
    tile = _tile(matrix, table, rows, step, tiles, FORMAT)
    ROWS: tl.constexpr = rows.shape[0]
    WORDS: tl.constexpr = FORMAT.tile_columns // 8
    words = tl.reshape(_field(tile, _LINE + PANEL_ROWS + _LINE * tl.arange(0, WORDS), tl.int32), (ROWS, WORDS))
    exponents = tl.load(table + _COUNTING + tl.arange(0, 1)[:, None])  # an instruction takes only one constant
    even = tl.join(_two_floats(words, exponents), _two_floats(words >> 8, exponents))
    odd = tl.join(_two_floats(words >> 4, exponents), _two_floats(words >> 12, exponents))
    codes = tl.reshape(tl.permute(tl.join(even, odd), (0, 3, 4, 1, 2)), (ROWS, 8 * WORDS))
    zero, scale = (128 + _byte(tile, _LINE)).to(tl.float32), _field(tile, 0, tl.float32)
    return codes, tl.reshape(zero, (ROWS, 1)), tl.reshape(scale, (ROWS, 1))


@triton.jit
def _two_floats(words: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    pair = (words & 0x000F000F) | exponents
    return tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _floats(
    matrix: tl.tensor, table: tl.tensor, rows: tl.tensor, step: tl.tensor, tiles: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, FORMAT.step_columns)
    if FORMAT.family == "FP8":
        tile = _tile(matrix, table, rows, step, tiles, FORMAT)
        return _fp8_over_256(tile, _LINE + PANEL_ROWS * column) * (256 * _field(tile, 0, tl.float32))
    else:
        column = tl.minimum(step * FORMAT.step_columns + column, tiles * GROUP_COLUMNS - 1)
        panel = _tile(matrix, table, rows, 0, tiles, FORMAT)
        return _field(panel, column * (FORMAT.tile_bytes // GROUP_COLUMNS), FORMAT.scale_type)


@triton.jit
def _blocks(tile: tl.tuple, place: tl.tuple, codebook: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """`place` is a weight's group in the tile, octet in the group, quad in the octet, and two parts of its shift."""
    FAMILY: tl.constexpr = FORMAT.family
    BITS: tl.constexpr = FORMAT.bits
    SCALES: tl.constexpr = 2 * FORMAT.scale_type.primitive_bitwidth  # the bytes of a field of them
    if FAMILY == "Q_0":
        return _codes(tile, SCALES, place, BITS, 2 ** (BITS - 1)) * _float(tile, 0, FORMAT.scale_type)
    elif FAMILY == "Q_1":
        return _codes(tile, 2 * SCALES, place, BITS, 0) * _half(tile, 0) + _half(tile, SCALES)
    elif FAMILY == "INT":
        zero = _byte(tile, SCALES)
        return _codes(tile, SCALES + PANEL_ROWS, place, BITS, zero) * _float(tile, 0, FORMAT.scale_type)
    elif FAMILY == "Q_K":
        return _k_quants(tile, place, BITS)
    elif FAMILY == "MXFP4":
        scale = tl.maximum(_byte(tile, 0) << 23, 1 << 22).to(tl.float32, bitcast=True) / 2
        return _doubled_fp4(_quads(tile, PANEL_ROWS, place, 4), place, scale)
    elif FAMILY == "NVFP4":
        scale = 128 * _fp8_over_256(tile, PANEL_ROWS * _span(place))
        return _doubled_fp4(_quads(tile, FORMAT.tile_columns, place, 4), place, scale)
    elif FAMILY == "IQ4_NL":
        return _levels(_quads(tile, SCALES, place, 4), place) * _half(tile, 0)
    elif FAMILY == "IQ4_XS":
        scale = _half(tile, 0) * (_number(tile, SCALES, place[0], 6, 8) - 32)
        return _levels(_quads(tile, SCALES + 96, place, 4), place) * scale
    elif FAMILY == "IQ1_S" or FAMILY == "IQ1_M":
        return _shifted_entries(tile, place, codebook, _half(tile, FORMAT.tile_bytes - SCALES), FAMILY)
    else:
        return _signed_entries(tile, place, codebook, _half(tile, FORMAT.tile_bytes - SCALES), FAMILY)


@triton.jit
def _k_quants(tile: tl.tuple, place: tl.tuple, BITS: tl.constexpr) -> tl.tensor:
    if BITS == 3:
        END: tl.constexpr = 8 * BITS * _LINE
        scale = _half(tile, END + 192) * (_number(tile, END, _span(place), 6, 16) - 32)
        return _codes(tile, 0, place, BITS, 4) * scale
    elif BITS == 6:
        scale = _half(tile, 256) * (_byte(tile, PANEL_ROWS * _span(place)) << 24 >> 24)
        return _codes(tile, 288, place, BITS, 32) * scale
    else:
        WIDTH: tl.constexpr = 4 if BITS == 2 else 6
        SPANS: tl.constexpr = 16 if BITS == 2 else 8
        factors = _number(tile, _LINE, _span(place) if BITS == 2 else place[0], 2 * WIDTH, SPANS)
        scale, offset = _half(tile, 0) * (factors & (2**WIDTH - 1)), _half(tile, 32) * (factors >> WIDTH)
        return _codes(tile, _LINE + 4 * WIDTH * SPANS, place, BITS, 0) * scale - offset


@triton.jit
def _shifted_entries(
    tile: tl.tuple, place: tl.tuple, codebook: tl.tensor, scale: tl.tensor, NAME: tl.constexpr
) -> tl.tensor:
    group, octet, quad, _, _ = place
    if NAME == "IQ1_S":
        index, factor = _number(tile, 0, 4 * group + octet, 11, 32), _number(tile, 11 * _LINE, group, 4, 8)
        is_downward = factor >> 3
    else:
        index, factor = _number(tile, 0, 4 * group + octet, 12, 32), _number(tile, 12 * _LINE, _span(place), 3, 16)
        is_downward = index >> 11
    entries = _bytes(tl.load(codebook + 2 * (index & 2047) + quad), place, 1)
    return (entries + (0.125 - 0.25 * is_downward)) * (scale * (2 * (factor & 7) + 1))


@triton.jit
def _signed_entries(
    tile: tl.tuple, place: tl.tuple, codebook: tl.tensor, scale: tl.tensor, NAME: tl.constexpr
) -> tl.tensor:
    group, octet, quad, pair_shift, half_shift = place
    BITS: tl.constexpr = 10 if NAME == "IQ2_S" else 9 if NAME == "IQ3_S" else 8
    COUNT: tl.constexpr = 64 if NAME == "IQ3_XXS" or NAME == "IQ3_S" else 32
    SIGNS: tl.constexpr = 2 * BITS * COUNT
    signs = _field(tile, SIGNS + _LINE * group, tl.int32)
    if NAME != "IQ2_S" and NAME != "IQ3_S":
        spare = signs ^ (signs >> 16)
        spare ^= spare >> 8
        spare = (spare ^ (spare >> 4)) & 15  # each octet's parity
        signs ^= spare << 28
    if NAME == "IQ2_XXS" or NAME == "IQ3_XXS":
        factor = spare
    elif NAME == "IQ3_S":
        factor = _number(tile, SIGNS + 8 * _LINE, group, 4, 8)
    else:
        factor = _number(tile, SIGNS + 8 * _LINE, _span(place), 4, 16)

    if COUNT == 64:
        word = _number(tile, 0, 8 * group + 2 * octet + quad, BITS, COUNT)
    else:
        word = 2 * _number(tile, 0, 4 * group + octet, BITS, COUNT) + quad
        if NAME == "IQ2_XS":
            word += ((spare >> octet) & 1) << 9
    UNIT: tl.constexpr = 1.0 if NAME == "IQ3_S" else 0.25 if NAME == "IQ3_XXS" else 0.125
    magnitudes = _bytes(tl.load(codebook + word), place, 0) * (scale * UNIT * (2 * factor + 1))
    return _signed(magnitudes, signs << (31 - octet - 4 * quad - pair_shift - half_shift))


@triton.jit
def _signed(values: tl.tensor, signs: tl.tensor) -> tl.tensor:
    """Negated where the highest bit of `signs` is set."""
    return (values.to(tl.int32, bitcast=True) ^ (signs & -(1 << 31))).to(tl.float32, bitcast=True)


@triton.jit
def _doubled_fp4(quads: tl.tensor, place: tl.tuple, scale: tl.tensor) -> tl.tensor:
    """Twice each E2M1 float, times `scale`. The magnitudes are the nibbles of a constant."""
    codes = quads >> place[3] >> place[4]
    doubled = (tl.full((), 0xC8643210, tl.uint32) >> (4 * (codes & 7)).to(tl.uint32)).to(tl.int32) & 15
    return _signed(doubled.to(tl.float32) * scale, codes << 28)


@triton.jit
def _levels(quads: tl.tensor, place: tl.tuple) -> tl.tensor:
    """IQ4_NL's sixteen values, each raised by 128, are the bytes of two constants."""
    codes = quads >> place[3] >> place[4]
    low, high = tl.full((), 0x766A5D4F3F2D1801, tl.uint64), tl.full((), 0xF1D9C5B5A6998D81, tl.uint64)
    levels = (tl.where((codes & 8) == 0, low, high) >> (8 * (codes & 7)).to(tl.uint64)).to(tl.int32)
    return ((levels & 255) | (150 << 23)).to(tl.float32, bitcast=True) - (2**23 + 128)


@triton.jit
def _codes(tile: tl.tuple, offset: tl.constexpr, place: tl.tuple, BITS: tl.constexpr, zero: tl.tensor) -> tl.tensor:
    return _bytes(_quads(tile, offset, place, BITS), place, zero)


@triton.jit
def _bytes(quads: tl.tensor, place: tl.tuple, zero: tl.tensor) -> tl.tensor:
    """Each byte less `zero`, as a float. It goes under the exponent at which its lowest bit counts one."""
    _, _, _, pair_shift, half_shift = place
    exponent = (150 - half_shift) << 23
    raised = (((quads >> pair_shift) & (255 << half_shift)) | exponent).to(tl.float32, bitcast=True)
    return raised - (exponent.to(tl.float32, bitcast=True) + zero)


@triton.jit
def _quads(tile: tl.tuple, offset: tl.constexpr, place: tl.tuple, BITS: tl.constexpr) -> tl.tensor:
    group, octet, quad, _, _ = place
    start = offset + BITS * _LINE * group
    LOW: tl.constexpr = 2 if BITS == 3 else 4 if BITS == 5 or BITS == 6 else BITS
    quads = _plane(tile, start, octet, quad, LOW)
    if BITS > LOW:
        quads |= _plane(tile, start + LOW * _LINE, octet, quad, BITS - LOW) << LOW
    return quads


@triton.jit
def _plane(tile: tl.tuple, start: tl.tensor, octet: tl.tensor, quad: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Each quad as a word, with a code in each byte."""
    if WIDTH == 8:
        return _field(tile, start + _LINE * (2 * octet + quad), tl.int32)
    else:
        if WIDTH > 1:
            start += _LINE * ((octet * WIDTH) >> 2)
        shift = (WIDTH * (2 * octet + quad)) & 7
        return (_field(tile, start, tl.int32) >> shift) & ((2**WIDTH - 1) * 0x01010101)


@triton.jit
def _number(
    tile: tl.tuple, offset: tl.constexpr, index: tl.tensor, BITS: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    WORD: tl.constexpr = 32 if BITS * COUNT % 32 == 0 else 16
    TYPE: tl.constexpr = tl.uint32 if WORD == 32 else tl.uint16
    shift = ((index * BITS) & (WORD - 1)).to(tl.uint32)
    bits = _field(tile, offset + 2 * WORD * (index * BITS // WORD), TYPE).to(tl.uint32) >> shift
    if WORD % BITS != 0:  # if it ends in the same word, what this adds is masked off
        last = _field(tile, offset + 2 * WORD * ((index * BITS + BITS - 1) // WORD), TYPE).to(tl.uint32)
        bits |= (last << 1) << (WORD - 1 - shift)
    return (bits & (2**BITS - 1)).to(tl.int32)


@triton.jit
def _span(place: tl.tuple) -> tl.tensor:
    """Which sixteen columns of the tile."""
    return 2 * place[0] + (place[1] >> 1)


@triton.jit
def _tile(
    matrix: tl.tensor, table: tl.tensor, rows: tl.tensor, index: tl.tensor, tiles: tl.tensor, FORMAT: tl.constexpr
) -> tl.tuple:
    """An address, the tile's offset from it, the row within the tile, and that modulo 4, loaded as the axes are."""
    row = rows[:, None, None, None, None, None]
    offset, rest = panel_offset(row // PANEL_ROWS, tiles, FORMAT) + FORMAT.header_bytes, tl.load(table + row % 4)
    if FORMAT.tile_columns < FORMAT.step_columns:
        return matrix, offset + index * FORMAT.tile_bytes, row % PANEL_ROWS, rest
    else:
        return matrix + index * FORMAT.tile_bytes, offset, row % PANEL_ROWS, rest


@triton.jit
def _field(tile: tl.tuple, offset: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    address, start, row, rest = tile
    first = address + start + offset
    BITS: tl.constexpr = TYPE.primitive_bitwidth
    if BITS < 32 and first.numel == row.numel:  # Triton fetches ahead only a word or more for each thread
        word = tl.load(first.to(tl.pointer_type(tl.int32)) + row // (32 // BITS)) >> ((rest * BITS) & 31)
        return word.to(tl.int8 if BITS == 8 else tl.int16).to(TYPE, bitcast=True)
    else:
        pointers = first.to(tl.pointer_type(TYPE)) + row
        # Knowing this of the rows, it copies 16 bytes at a time.
        return tl.load(tl.max_contiguous(tl.multiple_of(pointers, (16, 1, 1, 1, 1, 1)), (16, 1, 1, 1, 1, 1)))


@triton.jit
def _float(tile: tl.tuple, offset: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    return _field(tile, offset, TYPE).to(tl.float32)


@triton.jit
def _half(tile: tl.tuple, offset: tl.constexpr) -> tl.tensor:
    return _float(tile, offset, tl.float16)


@triton.jit
def _fp8_over_256(tile: tl.tuple, offset: tl.tensor) -> tl.tensor:
    """By way of fp16, since GPUs before Ada have no such type."""
    bits = (_field(tile, offset, tl.int8).to(tl.int16) << 7) & ~0x4000
    return bits.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _byte(tile: tl.tuple, offset: tl.tensor) -> tl.tensor:
    return _field(tile, offset, tl.uint8).to(tl.int32)
