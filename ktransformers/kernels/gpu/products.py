"""The Triton kernels that multiply packed weights. `matrix.py` launches them."""

import triton
import triton.language as tl

from ktransformers.kernels.gpu.formats import read_axes, read_nibbles, read_step, rows_within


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
    row, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if experts is not None:
        orders += tl.load(experts + row).to(tl.int64) * width
    column = tl.load(orders + places, places < width, columns)
    offsets = row // copies * source_stride + column
    values = tl.load(source + offsets, column < columns, 0).to(tl.float32)
    if factors is not None:
        values = activate(values, tl.load(factors + offsets, column < columns, 0).to(tl.float32), gating)
    values = values.to(tl.bfloat16)
    tl.store(out + row * width + places, values, places < width)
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
    places: tl.tensor,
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
    """out[i] = inputs[i // copies] @ matrix.T + bias, with the matrices that `matrix.Segments` assigns.

    The grid is (blocks of outputs, blocks of rows, SPLITS). Blocks of outputs that turn out to be empty leave at once.
    """
    block, split = tl.program_id(0), tl.program_id(2)
    if bounds is not None:
        expert, index, start, stop = _find_block(block, experts, bounds, segments, TOKENS, SEGMENTS)
    elif experts is not None:
        expert = tl.load(experts + block)
        index = tl.load(places + expert)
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
def widen_kernel(
    matrix: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    first_panel: tl.tensor,
    height: tl.tensor,
    tiles: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`height` rows as floats, in the steps' column order."""
    rows, step = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    skipped = tl.program_id(0) * (ROWS // 16)
    matrix += (first_panel + skipped).to(tl.int64) * tiles * FORMAT.tile_bytes
    stored_rows = rows_within(tl.cdiv(height, 16) - skipped, ROWS)
    weights = read_step(matrix, table, read_axes(table, FORMAT), stored_rows, step, tiles, FORMAT)
    starts = (rows.to(tl.int64) * tl.num_programs(1) + step) * FORMAT.step_columns
    tl.store(out + starts[:, None] + tl.arange(0, FORMAT.step_columns)[None, :], weights, (rows < height)[:, None])
