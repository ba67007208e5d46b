"""Matrix multiplication with packed weights on a GPU, and its Triton kernels: bf16 inputs, fp32 scales and sums."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from triton import cdiv, next_power_of_2

from ktransformers.errors import KTransformersError
from ktransformers.kernels.gpu.device import HOPPER, Gpu
from ktransformers.kernels.gpu.formats import Format, read_axes, read_nibbles, read_step, rows_within, table_of

_FEW_TOKENS = 16
_FUSED_TOKENS = 128  # for more, it pays to dequantize the weights once and leave the product to cuBLAS
_DEQUANTIZED_WEIGHTS = 1 << 25  # at a time
_SHUFFLED_COLUMNS = 512  # by each program
_MAX_SPLITS = 8
_MIN_SPLIT_COLUMNS = 512


@dataclass(frozen=True)
class Tiling:
    rows: int
    tokens: int
    warps: int
    stages: int
    programs: int  # for each multiprocessor; the columns are split until there are that many
    registers: int | None = None  # where the assembler would spill a few to fit more programs


def choose_tiling(capability: tuple[int, int], format: Format, tokens: int) -> Tiling:
    """Registers set the limits: the more a type needs for decoding, the fewer are left for tokens."""
    if format.family.startswith(("IQ1", "IQ2", "IQ3")):
        return Tiling(128, 16, warps=8, stages=2 if capability == HOPPER else 1, programs=1, registers=255)
    if tokens <= _FEW_TOKENS:
        rows, stages = (128, 4) if format.family == "MARLIN" else (64, 3)
        return Tiling(rows, 16, warps=4, stages=stages, programs=2)
    if format.step_columns == 256 and (capability != HOPPER or format.bits == 3):
        return Tiling(64, 32, warps=8, stages=2, programs=1, registers=255)
    return Tiling(64, 64, warps=4, stages=2, programs=2, registers=None if capability == HOPPER else 255)


@dataclass(frozen=True)
class Inputs:
    """Activations in the column order that a matrix's kernel reads."""

    values: torch.Tensor  # [count, padded columns]
    sums: torch.Tensor | None  # [steps, count]
    orders: torch.Tensor  # the column orders that they were made with


@dataclass(frozen=True)
class Segments:
    """Which matrix makes which outputs.

    With `expert_map`, segment i is output i alone, by matrix expert_map[experts[i]], or by none if that is negative.
    With `bounds`, it is matrix i and the outputs order[bounds[e] : bounds[e + 1]], where e = experts[i].
    """

    experts: torch.Tensor
    expert_map: torch.Tensor | None = None
    bounds: torch.Tensor | None = None
    order: torch.Tensor | None = None


class Multiplier:
    """Multiplies by `count` matrices of one type and shape, wherever on the GPU their bytes lie."""

    def __init__(
        self, gpu: Gpu, type: str, count: int, rows: int, columns: int, orders: NDArray[np.int32] | None = None
    ) -> None:
        self.gpu, self.count, self.rows, self.columns = gpu, count, rows, columns
        self.format = Format.of(type)
        self._tiles = cdiv(columns, self.format.tile_columns)
        self._steps = cdiv(columns, self.format.step_columns)
        self._table = _table(gpu, type)
        self._arrivals = torch.zeros(count * cdiv(rows, 16), dtype=torch.int32, device=gpu.device)
        # [1 or count + 1, padded columns]: where each input comes from. The last row serves the id "no expert".
        self.orders = _plain_order(gpu, tuple(self.format.step_order), columns)
        if orders is not None:
            orders = np.pad(orders, ((0, count > 1), (0, self.orders.shape[1] - columns)), constant_values=columns)
            self.orders = torch.from_numpy(orders[:, self.orders[0].tolist()].copy()).to(gpu.device)

    def shuffle(
        self,
        x: torch.Tensor,
        factors: torch.Tensor | None = None,
        gating: tuple[float, ...] | None = None,
        experts: torch.Tensor | None = None,
    ) -> Inputs:
        """From x [tokens, columns], or gating(x, factors). Experts with orders of their own get a row each."""
        experts = experts if len(self.orders) > 1 else None
        count, width = len(x if experts is None else experts), self.orders.shape[1]
        values = x.new_empty((count, width), dtype=torch.bfloat16)
        sums = x.new_empty((self._steps, count), dtype=torch.float32) if self.format.family == "MARLIN" else None
        self.gpu.launch(
            shuffle_kernel,
            (count, cdiv(width, _SHUFFLED_COLUMNS)),
            *(x, factors, gating, self.orders, experts, values, sums),
            *(count, count // len(x), x.stride(0), self.columns, width),
            STEP=self.format.step_columns,
            BLOCK=_SHUFFLED_COLUMNS,
        )
        return Inputs(values, sums, self.orders)

    def multiply(
        self,
        matrices: torch.Tensor,
        inputs: Inputs,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        segments: Segments | None = None,
    ) -> None:
        """`out` is contiguous, and has one or several rows for each of the inputs."""
        count, listed = len(out), 0 if segments is None else len(segments.experts)
        is_sorted = segments is not None and segments.bounds is not None
        tokens_per_matrix = count // self.count if is_sorted else 1 if segments else count
        tiling = choose_tiling(self.gpu.capability, self.format, tokens_per_matrix)
        # Each sorted expert may end in a block that is not full.
        blocks = listed + (0 if segments and not is_sorted else cdiv(count, tiling.tokens))
        programs = blocks, cdiv(self.rows, tiling.rows)
        splits = self._splits(blocks * programs[1], tiling) if blocks <= self.count and not is_sorted else 1
        partials = out.new_empty((splits, *out.shape), dtype=torch.float32) if splits > 1 else None
        self.gpu.launch(
            product_kernel,
            (*programs, splits),
            *(inputs.values, inputs.sums, matrices, self._table, bias, out, partials, self._arrivals),
            *((segments.experts, segments.expert_map, segments.bounds, segments.order) if segments else [None] * 4),
            *(count, count // len(inputs.values), listed, len(inputs.values), self.rows, self._tiles, self._steps),
            FORMAT=self.format,
            ROWS=tiling.rows,
            TOKENS=tiling.tokens,
            SPLITS=splits,
            STAGES=tiling.stages,
            SEGMENTS=next_power_of_2(self.count) if is_sorted else 0,
            num_warps=tiling.warps,
            num_stages=1,
            maxnreg=tiling.registers,
        )

    def dequantize(self, matrix: torch.Tensor, start: int, stop: int, dtype: torch.dtype) -> torch.Tensor:
        """Dequantizes rows, in the column order of `orders`. `start` is the first row of a panel."""
        out = matrix.new_empty((stop - start, self.orders.shape[1]), dtype=dtype)
        arguments = matrix, self._table, out, start // 16, len(out), self._tiles
        self.gpu.launch(dequantize_kernel, (cdiv(len(out), 32), self._steps), *arguments, FORMAT=self.format, ROWS=32)
        return out

    def _splits(self, programs: int, tiling: Tiling) -> int:
        splits, most = 1, min(_MAX_SPLITS, self.columns // _MIN_SPLIT_COLUMNS)
        while programs * splits < tiling.programs * self.gpu.multiprocessors and 2 * splits <= most:
            splits *= 2
        return splits


class GpuMatrix:
    """A linear layer's weights."""

    def __init__(self, multiplier: Multiplier, data: torch.Tensor) -> None:
        self.multiplier, self.data = multiplier, data
        self.rows, self.columns = multiplier.rows, multiplier.columns

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if x.device != self.data.device or x.shape[-1] != self.columns:
            raise KTransformersError(
                f"the input must be {self.columns} wide and on {self.data.device}, not {x.shape[-1]} on {x.device}."
            )
        out = x.new_empty((*x.shape[:-1], self.rows))
        if out.numel():
            inputs = self.multiplier.shuffle(x.reshape(-1, self.columns).contiguous())
            self.apply(inputs, bias, out.view(-1, self.rows))
        return out

    def apply(self, inputs: Inputs, bias: torch.Tensor | None, out: torch.Tensor) -> None:
        if len(out) <= _FUSED_TOKENS or out.dtype != torch.bfloat16:
            return self.multiplier.multiply(self.data, inputs, bias, out)
        step = cdiv(_DEQUANTIZED_WEIGHTS, 256 * self.columns) * 256
        for start in range(0, self.rows, step):
            weights = self.multiplier.dequantize(self.data, start, min(start + step, self.rows), out.dtype)
            torch.mm(inputs.values, weights.T, out=out[:, start : start + step])
        if bias is not None:
            out += bias

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        positions = self.multiplier.orders[0].argsort()[: self.columns]
        return self.multiplier.dequantize(self.data, 0, self.rows, dtype).index_select(1, positions)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GpuMatrix":
        return self  # never changed after loading


@cache
def _table(gpu: Gpu, type: str) -> torch.Tensor:
    return torch.from_numpy(table_of(type)).to(gpu.device)


@cache
def _plain_order(gpu: Gpu, step_order: tuple[int, ...], columns: int) -> torch.Tensor:
    """Matrices that get the same tensor can share their inputs."""
    order = np.arange(0, columns, len(step_order))[:, None] + np.array(step_order)
    return torch.from_numpy(order.astype(np.int32).reshape(1, -1)).to(gpu.device)


@triton.jit(do_not_specialize=["count", "copies", "source_stride", "columns"])
def shuffle_kernel(
    source: tl.tensor,
    factors: tl.tensor,
    gating: tl.tuple,
    orders: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    copies: tl.tensor,
    source_stride: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes inputs in a matrix's column order, and maybe each step's sum. With `factors`, activates them first."""
    row, positions = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if experts is not None:
        orders += tl.load(experts + row).to(tl.int64) * width
    column = tl.load(orders + positions, positions < width, columns)
    offsets = row // copies * source_stride + column
    values = tl.load(source + offsets, column < columns, 0).to(tl.float32)
    if factors is not None:
        values = activate(values, tl.load(factors + offsets, column < columns, 0).to(tl.float32), gating)
    values = values.to(tl.bfloat16)
    tl.store(out + row * width + positions, values, positions < width)
    if sums is not None:
        steps = tl.program_id(1) * (BLOCK // STEP) + tl.arange(0, BLOCK // STEP)
        totals = tl.sum(tl.reshape(values.to(tl.float32), (BLOCK // STEP, STEP)), 1)
        tl.store(sums + steps * count + row, totals, steps * STEP < width)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, gating: tl.tuple) -> tl.tensor:
    """`Gating` of csrc/kernels/target.h. The comparisons let a NaN through."""
    alpha, cubic, gate_limit, activated_limit, up_limit, up_offset = gating
    gate = tl.where(gate > gate_limit, gate_limit, gate)
    activated = gate / (1 + tl.exp(tl.minimum(-gate * (alpha + cubic * gate * gate), 80.0)))
    up = tl.where(up > up_limit, up_limit, tl.where(up < -up_limit, -up_limit, up))
    return tl.where(activated > activated_limit, activated_limit, activated) * (up + up_offset)


@triton.jit(do_not_specialize=["count", "copies", "segments", "input_count", "tiles", "steps"])
def product_kernel(
    inputs: tl.tensor,
    sums: tl.tensor,
    matrices: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    experts: tl.tensor,
    expert_map: tl.tensor,
    bounds: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    copies: tl.tensor,
    segments: tl.tensor,
    input_count: tl.tensor,
    height: tl.tensor,
    tiles: tl.tensor,
    steps: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    """out[i] = inputs[i // copies] @ matrix.T + bias, with the matrices that `Segments` assigns.

    The grid is (blocks of outputs, blocks of rows, SPLITS). Blocks of outputs that turn out to be empty leave at once.
    """
    block, split = tl.program_id(0), tl.program_id(2)
    if bounds is not None:
        expert, index, start, stop = _find_block(block, experts, bounds, segments, TOKENS, SEGMENTS)
    elif experts is not None:
        expert = tl.load(experts + block)
        index = tl.load(expert_map + expert)
        start, stop = block, tl.where(index < 0, block, block + 1)
    else:
        expert, index, start, stop = 0, 0, block * TOKENS, count
    if start >= stop:
        return

    targets = start + tl.arange(0, TOKENS)
    is_used = targets < stop
    if order is not None:
        targets = tl.load(order + targets, is_used, 0)
    sources = targets // copies
    columns = inputs + sources.to(tl.int64)[None, :] * steps * FORMAT.step_columns
    columns += tl.arange(0, FORMAT.step_columns)[:, None]

    panels, first_panel = tl.cdiv(height, 16), tl.program_id(1) * (ROWS // 16)
    matrix = matrices + (tl.cast(index, tl.int64) * panels + first_panel) * tiles * FORMAT.tile_bytes
    stored_rows, axes = rows_within(panels - first_panel, ROWS), read_axes(table, FORMAT)

    # The weights are the left operand, which tensor cores take from registers.
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for step in tl.range(steps * split // SPLITS, steps * (split + 1) // SPLITS, num_stages=STAGES):
        x = tl.load(columns + step * FORMAT.step_columns, is_used[None, :], 0)
        if FORMAT.family == "MARLIN":
            codes, zero, scale = read_nibbles(matrix, table, stored_rows, step, tiles, FORMAT)
            x_sum = tl.load(sums + step * input_count + sources[None, :], is_used[None, :], 0)
            total += (tl.dot(codes, x) - zero * x_sum) * scale
        else:
            weights = read_step(matrix, table, axes, stored_rows, step, tiles, FORMAT)
            total = tl.dot(weights.to(tl.bfloat16), x, total)

    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    offsets = targets.to(tl.int64)[None, :] * height + rows[:, None]
    is_inside = is_used[None, :] & (rows < height)[:, None]
    if bias is not None:
        total += tl.load(bias + expert * height + rows, (rows < height) & (split == 0), 0).to(tl.float32)[:, None]
    if SPLITS == 1:
        tl.store(out + offsets, total, is_inside)
    else:
        counter = arrivals + block * tl.num_programs(1) + tl.program_id(1)
        _join_splits(total, split, partials + offsets, count * height, counter, out + offsets, is_inside, SPLITS)


@triton.jit
def _find_block(
    block: tl.tensor, experts: tl.tensor, bounds: tl.tensor, count: tl.tensor, TOKENS: tl.constexpr, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Among the blocks that the experts' outputs are cut into: its expert, that one's matrix, and its range."""
    index = tl.arange(0, SIZE)
    expert = tl.load(experts + index, index < count, 0)
    start, stop = tl.load(bounds + expert, index < count, 0), tl.load(bounds + expert + 1, index < count, 0)
    blocks = (stop - start + TOKENS - 1) // TOKENS
    within = block - (tl.cumsum(blocks, 0) - blocks)
    is_it = ((within >= 0) & (within < blocks)).to(tl.int32)
    return (
        tl.sum(is_it * expert),
        tl.sum(is_it * index),
        tl.sum(is_it * (start + within * TOKENS)),
        tl.sum(is_it * stop),
    )


@triton.jit
def _join_splits(
    total: tl.tensor,
    split: tl.tensor,
    partials: tl.tensor,
    stride: tl.tensor,
    counter: tl.tensor,
    out: tl.tensor,
    is_inside: tl.tensor,
    SPLITS: tl.constexpr,
) -> None:
    """The last program to arrive adds all parts in order, so the sum is always the same, and resets the counter."""
    tl.store(partials + split * stride, total, is_inside)
    tl.debug_barrier()
    if tl.atomic_add(counter, 1) == SPLITS - 1:
        joined = tl.load(partials, is_inside, cache_modifier=".cg")
        for other in tl.static_range(1, SPLITS):
            joined += tl.load(partials + other * stride, is_inside, cache_modifier=".cg")
        tl.store(out, joined, is_inside)
        tl.store(counter, 0)


@triton.jit(do_not_specialize=["first_panel", "height", "tiles"])
def dequantize_kernel(
    matrix: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    first_panel: tl.tensor,
    height: tl.tensor,
    tiles: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Dequantizes `height` rows, in the steps' column order."""
    rows, step = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    skipped = tl.program_id(0) * (ROWS // 16)
    matrix += (first_panel + skipped).to(tl.int64) * tiles * FORMAT.tile_bytes
    stored_rows = rows_within(tl.cdiv(height, 16) - skipped, ROWS)
    weights = read_step(matrix, table, read_axes(table, FORMAT), stored_rows, step, tiles, FORMAT)
    starts = (rows.to(tl.int64) * tl.num_programs(1) + step) * FORMAT.step_columns
    tl.store(out + starts[:, None] + tl.arange(0, FORMAT.step_columns)[None, :], weights, (rows < height)[:, None])
