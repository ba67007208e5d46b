"""Matrix multiplication with packed weights on a GPU, and its Triton kernels: bf16 inputs, fp32 scales and sums."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from triton import cdiv, next_power_of_2

from ktransformers.errors import KTransformersError
from ktransformers.kernels.gpu.activation import activate
from ktransformers.kernels.gpu.device import A100, HOPPER, Gpu
from ktransformers.kernels.gpu.formats import (
    Format,
    panel_offset,
    read_axes,
    read_nibbles,
    read_step,
    rows_within,
    scale_rows,
    table_of,
)
from ktransformers.kernels.gpu.inputs import Activations, InputLayout, Inputs, store_inputs

_FEW_TOKENS = 16
_FUSED_TOKENS = 128  # for more, it pays to dequantize the weights once and leave the product to cuBLAS
_DEQUANTIZED_WEIGHTS = 1 << 25  # at a time
_MAX_PARTIALS = 16  # that one program joins
_MAX_WIDE_PARTIALS = 4  # for tiles of more tokens, which leave few registers
_MIN_SPLIT_COLUMNS = 128
_MIN_WARPS = 2


@dataclass(frozen=True)
class Tiling:
    rows: int
    tokens: int
    warps: int
    stages: int
    programs: int  # for each multiprocessor; the columns are split until there are that many
    registers: int | None = None  # where the assembler would spill a few to fit more programs
    splits: int = 1


def choose_tiling(capability: tuple[int, int], format: Format, tokens: int) -> Tiling:
    """Registers set the limits: the more a type needs for decoding, the fewer are left for tokens."""
    if format.family.startswith(("IQ1", "IQ2", "IQ3")):
        stages = 3 if capability == A100 else 2 if capability >= HOPPER else 1
        warps = 4 if capability > HOPPER else 8  # two stages of more rows overflow Blackwell's shared memory
        return Tiling(16 * warps, 16, warps=warps, stages=stages, programs=1, registers=255)
    if tokens <= _FEW_TOKENS:
        rows, stages = (128, 4) if format.family == "MARLIN" else (64, 3)
        return Tiling(rows, 16, warps=4, stages=stages, programs=2)
    is_split_fp8 = format.family == "FP8" and tokens <= 64  # split-K takes a few registers more
    if (format.step_columns == 256 or is_split_fp8) and (capability != HOPPER or format.bits == 3):
        return Tiling(64, 32, warps=8, stages=1 if format.family.startswith("IQ4") else 2, programs=1, registers=255)
    return Tiling(64, 64, warps=4, stages=2, programs=2, registers=None if capability == HOPPER else 255)


class Segments(NamedTuple):
    """Which matrix makes which outputs.

    With `expert_map`, output i is made by matrix expert_map[experts[i]], or by none if that is negative.
    With `bounds`, matrix i makes the outputs order[bounds[e] : bounds[e + 1]], where e = listed[i].
    """

    experts: torch.Tensor  # each output's
    expert_map: torch.Tensor | None = None
    listed: torch.Tensor | None = None
    bounds: torch.Tensor | None = None
    order: torch.Tensor | None = None

    @staticmethod
    def in_turn(count: int, tokens: int, device: torch.device) -> "Segments":
        """Each token has an output from each of so many matrices."""
        matrices, outputs = (torch.arange(size, dtype=torch.int32, device=device) for size in (count, count * tokens))
        if tokens == 1:
            return Segments(matrices, matrices)
        bounds = torch.arange(0, count * tokens + 1, tokens, dtype=torch.int32, device=device)
        return Segments(outputs % count, None, matrices, bounds, outputs.view(tokens, count).T.flatten())


class Multiplier:
    """Describes `count` matrices of one type and shape, wherever on the GPU their bytes lie."""

    def __init__(
        self, gpu: Gpu, type: str, count: int, rows: int, columns: int, orders: NDArray[np.int32] | None = None
    ) -> None:
        self.gpu, self.type, self.count, self.rows, self.columns = gpu, type, count, rows, columns
        self.format = Format.of(type)
        self.layout = InputLayout.of(gpu, self.format, columns, orders)
        self.tiles = cdiv(columns, self.format.tile_columns)
        self.steps = cdiv(columns, self.format.step_columns)
        self.table = _table(gpu, type)
        # For each tile of the result that several programs share, how many of them are done. Zero between launches.
        # A launch is split only if it has under two tiles a multiprocessor. Gate and up share tiles of 32 rows or more.
        tiles = max(2 * gpu.multiprocessors, count * cdiv(rows, 16 * _MIN_WARPS))
        self.arrivals = torch.zeros(tiles, dtype=torch.int32, device=gpu.device)

    def dequantize(self, matrix: torch.Tensor, start: int, stop: int, dtype: torch.dtype) -> torch.Tensor:
        """Dequantizes rows, in the column order of `layout`. `start` is the first row of a panel."""
        out = matrix.new_empty((stop - start, self.steps * self.format.step_columns), dtype=dtype)
        arguments = matrix, self.table, out, start // 16, len(out), self.tiles
        self.gpu.launch(dequantize_kernel, (cdiv(len(out), 32), self.steps), *arguments, FORMAT=self.format, ROWS=32)
        return out


class GpuMatrix:
    """A linear layer's weights, or one projection of some experts."""

    def __init__(self, multiplier: Multiplier, data: torch.Tensor) -> None:
        self.multiplier, self.data, self.layout = multiplier, data, multiplier.layout
        self.rows, self.columns = multiplier.rows, multiplier.columns

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if x.device != self.data.device or x.shape[-1] != self.columns:
            raise KTransformersError(
                f"the input must be {self.columns} wide and on {self.data.device}, not {x.shape[-1]} on {x.device}."
            )
        out = x.new_empty((*x.shape[:-1], self.rows))
        if out.numel():
            self.apply(self.layout.shuffle(x.reshape(-1, self.columns).contiguous()), bias, out.view(-1, self.rows))
        return out

    def apply(
        self, inputs: Inputs, bias: torch.Tensor | None, out: torch.Tensor, segments: Segments | None = None
    ) -> None:
        """`out` is contiguous, and has one or several rows for each of the inputs."""
        _apply([Projection(self, bias)], inputs, [out], segments)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        positions = self.layout.orders[0].argsort()[: self.columns]
        return self.multiplier.dequantize(self.data, 0, self.rows, dtype).index_select(1, positions)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GpuMatrix":
        return self  # never changed after loading


class Projection(NamedTuple):
    matrix: GpuMatrix
    bias: torch.Tensor | None

    @property
    def kind(self) -> tuple[object, ...]:
        """Projections of one kind can share a launch."""
        return self.matrix.multiplier.type, self.matrix.layout, None if self.bias is None else self.bias.dtype


def multiply(
    x: Activations, projections: Sequence[Projection], outs: Sequence[torch.Tensor], segments: Segments | None = None
) -> None:
    """Several products of one input, in one launch for each kind."""
    groups: dict[object, list[tuple[Projection, torch.Tensor]]] = {}
    for projection, out in zip(projections, outs, strict=True):
        groups.setdefault((projection.kind, out.dtype), []).append((projection, out))
    for group in groups.values():
        members, targets = zip(*group, strict=True)
        _apply(members, x.shuffled(members[0].matrix.layout, segments.experts if segments else None), targets, segments)


def multiply_gated(
    x: Activations,
    gate: Projection | None,
    up: Projection,
    gating: tuple[float, ...],
    layout: InputLayout,
    segments: Segments | None = None,
) -> Inputs:
    """gating(gate(x), up(x)) as the inputs of the down projection, which has `layout`. In decode it is one launch.

    Without a gate, up(x) is both arguments.
    """
    projections = [gate, up] if gate else [up]
    multiplier, experts = up.matrix.multiplier, segments.experts if segments else None
    count = len(x.rows if experts is None else experts)
    # The two meet in fp32 partials, with a counter for each tile, and both are sized for few outputs.
    most = _FEW_TOKENS if segments is None else multiplier.count if segments.listed is None else 0
    if count <= most and projections[0].kind == up.kind:
        blocks, tiling = _divide(projections, count, segments, layout)
        if layout.takes_blocks_of(tiling.rows):
            inputs, out = x.shuffled(multiplier.layout, experts), layout.empty(count)
            _launch(projections, inputs, count, segments, blocks, tiling, gated=(gating, out))
            return out
    products = [x.rows.new_empty((count, multiplier.rows)) for _ in projections]
    multiply(x, projections, products, segments)
    return layout.shuffle(products[0], products[-1], gating)


def _apply(
    projections: Sequence[Projection], inputs: Inputs, outs: Sequence[torch.Tensor], segments: Segments | None
) -> None:
    count = len(outs[0])
    if segments or count <= _FUSED_TOKENS or outs[0].dtype != torch.bfloat16:
        return _launch(projections, inputs, count, segments, *_divide(projections, count, segments), outs=tuple(outs))
    for (matrix, bias), out in zip(projections, outs, strict=True):
        step = cdiv(_DEQUANTIZED_WEIGHTS, 256 * matrix.columns) * 256
        for start in range(0, matrix.rows, step):
            weights = matrix.multiplier.dequantize(matrix.data, start, min(start + step, matrix.rows), out.dtype)
            torch.mm(inputs.rows, weights.T, out=out[:, start : start + step])
        if bias is not None:
            out += bias


def _divide(
    projections: Sequence[Projection], count: int, segments: Segments | None, gated_into: InputLayout | None = None
) -> tuple[int, Tiling]:
    """The blocks of outputs, and a tiling that fills the GPU: by splitting the columns, and then with fewer rows."""
    multiplier = projections[0].matrix.multiplier
    gpu, format = multiplier.gpu, multiplier.format
    if segments and segments.listed is not None:  # each expert may end in a block that is not full
        tiling = choose_tiling(gpu.capability, format, count // multiplier.count)
        return len(segments.listed) + cdiv(count, tiling.tokens), tiling
    tiling = choose_tiling(gpu.capability, format, 1 if segments else count)
    blocks = count if segments else cdiv(count, tiling.tokens)
    if blocks > multiplier.count:  # or each length of prompt would compile kernels of its own
        return blocks, tiling

    def programs() -> int:
        return blocks * _row_blocks(projections, tiling) * tiling.splits

    partials = _MAX_PARTIALS if tiling.tokens == _FEW_TOKENS else _MAX_WIDE_PARTIALS
    joined = len(projections) if gated_into else 1
    most = min(partials // joined, multiplier.steps, multiplier.columns // _MIN_SPLIT_COLUMNS)
    while programs() < tiling.programs * gpu.multiprocessors and 2 * tiling.splits <= most:
        tiling = replace(tiling, splits=2 * tiling.splits)
    least_warps = 4 if tiling.registers and tiling.stages > 1 else _MIN_WARPS  # or the pipeline would spill
    registers = 255 if format.family == "Q_K" else tiling.registers  # with two warps, these stop at 128 and spill
    while programs() < gpu.multiprocessors and tiling.warps > least_warps and tiling.tokens == _FEW_TOKENS:
        if gated_into and not gated_into.takes_blocks_of(tiling.rows // 2):
            break
        tiling = replace(tiling, rows=tiling.rows // 2, warps=tiling.warps // 2, registers=registers)
    return blocks, tiling


def _row_blocks(projections: Sequence[Projection], tiling: Tiling) -> int:
    return sum(cdiv(matrix.rows, tiling.rows) for matrix, _ in projections)


def _launch(
    projections: Sequence[Projection],
    inputs: Inputs,
    count: int,
    segments: Segments | None,
    blocks: int,
    tiling: Tiling,
    outs: tuple[torch.Tensor, ...] | None = None,
    gated: tuple[tuple[float, ...], Inputs] | None = None,
) -> None:
    (matrices, biases), row_blocks = zip(*projections, strict=True), _row_blocks(projections, tiling)
    multiplier, partials = matrices[0].multiplier, None
    if gated or tiling.splits > 1:
        partials = inputs.rows.new_empty((tiling.splits, count, row_blocks * tiling.rows), dtype=torch.float32)
    listed = segments.listed if segments else None
    multiplier.gpu.launch(
        product_kernel,
        (blocks, row_blocks, tiling.splits),
        *(inputs.rows, inputs.sums, multiplier.table),
        *(tuple(matrix.data for matrix in matrices), tuple(matrix.rows for matrix in matrices)),
        *(None if biases[0] is None else biases, outs, *(gated or (None, None)), partials, multiplier.arrivals),
        *(segments or [None] * len(Segments._fields)),
        *(count, count // len(inputs.rows), 0 if listed is None else len(listed)),
        *(multiplier.tiles, multiplier.steps),
        FORMAT=multiplier.format,
        ROWS=tiling.rows,
        TOKENS=tiling.tokens,
        SPLITS=tiling.splits,
        STAGES=tiling.stages,
        SEGMENTS=next_power_of_2(multiplier.count) if listed is not None else 0,
        num_warps=tiling.warps,
        num_stages=1,
        maxnreg=tiling.registers,
    )


@cache
def _table(gpu: Gpu, type: str) -> torch.Tensor:
    return torch.from_numpy(table_of(type)).to(gpu.device)


@triton.jit(do_not_specialize=["count", "copies", "segments", "tiles", "steps"])
def product_kernel(
    inputs: tl.tensor,
    sums: tl.tensor,
    table: tl.tensor,
    matrices: tl.tuple,  # this and the next three have an entry for each projection
    heights: tl.tuple,
    biases: tl.tuple,
    outs: tl.tuple,
    gating: tl.tuple,
    activated: tl.tuple,
    partials: tl.tensor,
    arrivals: tl.tensor,
    experts: tl.tensor,
    expert_map: tl.tensor,
    listed: tl.tensor,
    bounds: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    copies: tl.tensor,
    segments: tl.tensor,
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

    With `gating`, the projections are gate and up, or up alone, and only their activation is written, to `activated`.
    The grid is (blocks of outputs, every projection's blocks of rows, SPLITS). Empty blocks of outputs leave at once.
    """
    block, split = tl.program_id(0), tl.program_id(2)
    if bounds is not None:
        expert, index, start, stop = _find_block(block, listed, bounds, segments, TOKENS, SEGMENTS)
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

    projection, row_block = _find_projection(heights, ROWS)
    height = _pick(heights, projection)
    panels, first_panel = tl.cdiv(height, 16), row_block * (ROWS // 16)
    matrix = _pick(matrices, projection) + panel_offset(tl.cast(index, tl.int64) * panels + first_panel, tiles, FORMAT)
    stored_rows, axes = rows_within(panels - first_panel, ROWS), read_axes(table, FORMAT)

    # The weights are the left operand, which tensor cores take from registers.
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for step in tl.range(steps * split // SPLITS, steps * (split + 1) // SPLITS, num_stages=STAGES):
        x = tl.load(columns + step * FORMAT.step_columns, is_used[None, :], 0)
        if FORMAT.family == "MARLIN":
            codes, zero, scale = read_nibbles(matrix, table, stored_rows, step, tiles, FORMAT)
            x_sum = tl.load(sums + sources[None, :] * steps + step, is_used[None, :], 0)
            total += (tl.dot(codes, x) - zero * x_sum) * scale
        else:
            weights = read_step(matrix, table, axes, stored_rows, step, tiles, FORMAT)
            total = tl.dot(weights.to(tl.bfloat16), x, total)
    total = scale_rows(total, matrix, stored_rows, tiles, FORMAT)

    rows, targets = row_block * ROWS + tl.arange(0, ROWS)[:, None], targets.to(tl.int64)[None, :]
    if biases is not None:
        bias = _pick(biases, projection) + expert * height
        total += tl.load(bias + rows, (rows < height) & (split == 0), 0).to(tl.float32)

    if partials is not None:  # [SPLITS, count, the rows of all blocks]
        width = tl.num_programs(1) * ROWS
        own = partials + targets * width + tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
        tl.store(own + split * count * width, total, is_used[None, :])
        if gating is not None:
            counter = arrivals + block * (tl.num_programs(1) // len(heights)) + row_block
            if is_last_to_arrive(counter, len(heights) * SPLITS):
                gates = partials + targets * width + rows
                gate = _join_splits(gates, count * width, is_used[None, :], SPLITS)
                up = gate
                if len(heights) == 2:
                    up = _join_splits(gates + width // 2, count * width, is_used[None, :], SPLITS)
                values = activate(gate, up, gating)
                store_inputs(activated, targets.T, is_used[:, None], row_block * ROWS, height, values.T)
        elif is_last_to_arrive(arrivals + block * tl.num_programs(1) + tl.program_id(1), SPLITS):
            joined = _join_splits(own, count * width, is_used[None, :], SPLITS)
            tl.store(_pick(outs, projection) + targets * height + rows, joined, is_used[None, :] & (rows < height))
    else:
        tl.store(_pick(outs, projection) + targets * height + rows, total, is_used[None, :] & (rows < height))


@triton.jit
def _find_projection(heights: tl.tuple, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's, and its block of rows within that."""
    projection, row_block = 0, tl.program_id(1)
    for earlier in tl.static_range(len(heights) - 1):
        blocks = (heights[earlier] + ROWS - 1) // ROWS
        is_past = ((row_block >= blocks) & (projection == earlier)).to(tl.int32)
        projection, row_block = projection + is_past, row_block - is_past * blocks
    return projection, row_block


@triton.jit
def _pick(options: tl.tuple, index: tl.tensor) -> tl.tensor:
    picked = options[0]
    for other in tl.static_range(1, len(options)):
        picked = tl.where(index == other, options[other], picked)
    return picked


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
def is_last_to_arrive(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Of so many programs, the last sees what all have stored before this. It resets the counter."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1) == programs - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def _join_splits(partials: tl.tensor, stride: tl.tensor, mask: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """In order, so that the sum is the same whichever program makes it."""
    joined = tl.load(partials, mask, 0, cache_modifier=".cg")
    for other in tl.static_range(1, SPLITS):
        joined += tl.load(partials + other * stride, mask, 0, cache_modifier=".cg")
    return joined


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
    matrix += panel_offset((first_panel + skipped).to(tl.int64), tiles, FORMAT)
    stored_rows = rows_within(tl.cdiv(height, 16) - skipped, ROWS)
    weights = read_step(matrix, table, read_axes(table, FORMAT), stored_rows, step, tiles, FORMAT)
    weights = scale_rows(weights, matrix, stored_rows, tiles, FORMAT)
    starts = (rows.to(tl.int64) * tl.num_programs(1) + step) * FORMAT.step_columns
    tl.store(out + starts[:, None] + tl.arange(0, FORMAT.step_columns)[None, :], weights, (rows < height)[:, None])
