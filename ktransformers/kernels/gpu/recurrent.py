"""The delta rule (gated delta net and KDA) and Mamba-2's selective scan. runtime/program.py has their formulas.

One warp holds a tile of a head's state in its registers, and takes a sequence's tokens in order. The tile spans the
side that the products sum over, so programs share nothing. Each token's inputs are read during the token before.

Views are [tokens, heads, width], and weights are contiguous. States are fp32.
"""

import torch
import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from ktransformers.kernels.gpu.activation import softplus
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.states import State, slot_start, span_of
from ktransformers.kernels.gpu.views import load_floats, places, view_of

_TILE_VALUES = 1024  # 32 registers for each thread
_REGISTERS = 255  # or the assembler would spill a few to fit more programs
_UNIT_EPSILON = tl.constexpr(1e-6)  # as in the stock `l2norm`


def delta_rule(
    gpu: Gpu,
    qkv: tuple[torch.Tensor, ...],
    dt: torch.Tensor,
    beta: torch.Tensor,
    A_log: torch.Tensor,
    dt_bias: torch.Tensor,
    state: State,
    out: torch.Tensor,
    lower_bound: float | None = None,
) -> None:
    """A slot is [heads, key width, value width]. Only q, k and `out` must be split into their own heads."""
    (_, heads, width), (_, key_heads, key_width) = out.shape, qkv[1].shape
    whole, part = _tile(key_width, width)
    gpu.launch(
        _delta_rule_kernel,
        (cdiv(width, part), heads, len(state.spans)),
        *(tuple(map(view_of, (*qkv, dt, beta))), A_log, dt_bias, state, view_of(out), key_width**-0.5),
        None if lower_bound is None else float(lower_bound),
        GROUP=heads // key_heads,
        DECAYS_ROWS=dt.shape[1] * dt.shape[2] > heads,
        ROWS=whole,
        COLUMNS=part,
        num_warps=1,
        maxnreg=_REGISTERS,
    )


def selective_scan(
    gpu: Gpu,
    xbc: tuple[torch.Tensor, ...],
    dt: torch.Tensor,
    A_log: torch.Tensor,
    dt_bias: torch.Tensor,
    D: torch.Tensor,
    dt_limit: tuple[float, float],
    state: State,
    out: torch.Tensor,
) -> None:
    """A slot is [heads, head width, state size]. Only B, C and `out` must be split into their own heads."""
    (_, heads, width), (_, groups, size) = out.shape, xbc[1].shape
    whole, part = _tile(size, width)
    gpu.launch(
        _selective_scan_kernel,
        (cdiv(width, part), heads, len(state.spans)),
        *(tuple(map(view_of, (*xbc, dt))), A_log, dt_bias, D, *map(float, dt_limit), state, view_of(out)),
        GROUP=heads // groups,
        ROWS=part,
        COLUMNS=whole,
        num_warps=1,
        maxnreg=_REGISTERS,
    )


def _tile(summed: int, other: int) -> tuple[int, int]:
    whole = next_power_of_2(summed)
    return whole, min(next_power_of_2(other), cdiv(_TILE_VALUES, whole))


@triton.jit
def _delta_rule_kernel(
    inputs: tl.tuple,  # q, k, v, dt and beta
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    state: tl.tuple,
    out: tl.tuple,
    scale: tl.tensor,
    lower_bound: tl.tensor,
    GROUP: tl.constexpr,
    DECAYS_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is (blocks of the values' columns, heads, sequences)."""
    KEY: tl.constexpr = inputs[1].WIDTH
    start, first_past, stop, spare_stop, slot = span_of(state, tl.program_id(2))
    if start >= stop:
        return
    head, row, column = tl.program_id(1), tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = row < KEY, column < out.WIDTH
    offsets = (head * KEY + row[:, None]) * out.WIDTH + column[None, :]
    is_inside = is_row[:, None] & is_column[None, :]
    own = slot_start(state, slot, tl.float32, out.WIDTH) + offsets
    tile = tl.load(own, is_inside, 0)

    dt_column, is_dt = (head * KEY + row, is_row) if DECAYS_ROWS else (head, True)
    rate, bias = tl.exp(tl.load(A_log + head).to(tl.float32)), load_floats(dt_bias + dt_column, is_dt)
    key_column, value_column = head // GROUP * KEY + row, head * out.WIDTH + column
    columns, masks = (key_column, key_column, value_column, dt_column, head), (is_row, is_row, is_column, is_dt, True)
    ahead, result = _load_token(inputs, start, columns, masks), tl.zeros((COLUMNS,), tl.float32)
    for token in range(start, stop):
        query, key, value, dt, beta = ahead
        ahead = _load_token(inputs, tl.minimum(token + 1, stop - 1), columns, masks)
        if token >= first_past:
            past = tl.load(state.past_slots + token)
            tl.store(slot_start(state, past, tl.float32, out.WIDTH) + offsets, tile, is_inside & (past >= 0))
        step, key = dt.to(tl.float32) + bias, _unit(key)[:, None]
        decay = tl.exp(-rate * softplus(step) if lower_bound is None else lower_bound * tl.sigmoid(rate * step))
        tile *= decay[:, None] if DECAYS_ROWS else decay
        tile += key * (tl.sigmoid(beta.to(tl.float32)) * (value.to(tl.float32) - tl.sum(key * tile, 0)))[None, :]
        result = tl.sum(_unit(query)[:, None] * tile, 0) * scale
        tl.store(places(out, token, value_column), result, is_column)
    for token in range(stop, spare_stop):
        tl.store(places(out, token, value_column), result, is_column)
    tl.store(own, tile, is_inside)


@triton.jit
def _selective_scan_kernel(
    inputs: tl.tuple,  # x, B, C and dt
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    D: tl.tensor,
    least_dt: tl.tensor,
    most_dt: tl.tensor,
    state: tl.tuple,
    out: tl.tuple,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is (blocks of a head's columns of x, heads, sequences)."""
    WIDTH: tl.constexpr = out.WIDTH
    SIZE: tl.constexpr = inputs[1].WIDTH
    start, first_past, stop, spare_stop, slot = span_of(state, tl.program_id(2))
    if start >= stop:
        return
    head, row, column = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    is_row, is_column = row < WIDTH, column < SIZE
    x_column, shared_column = head * WIDTH + row, head // GROUP * SIZE + column
    offsets, is_inside = x_column[:, None] * SIZE + column[None, :], is_row[:, None] & is_column[None, :]
    own = slot_start(state, slot, tl.float32, SIZE) + offsets
    tile = tl.load(own, is_inside, 0)

    rate = -tl.exp(tl.load(A_log + head).to(tl.float32))
    bias, skip = tl.load(dt_bias + head).to(tl.float32), tl.load(D + head).to(tl.float32)
    columns, masks = (x_column, shared_column, shared_column, head), (is_row, is_column, is_column, True)
    ahead, result = _load_token(inputs, start, columns, masks), tl.zeros((ROWS,), tl.float32)
    for token in range(start, stop):
        x, B, C, dt = ahead
        ahead = _load_token(inputs, tl.minimum(token + 1, stop - 1), columns, masks)
        if token >= first_past:
            past = tl.load(state.past_slots + token)
            tl.store(slot_start(state, past, tl.float32, SIZE) + offsets, tile, is_inside & (past >= 0))
        step = softplus(dt.to(tl.float32) + bias)
        step = tl.where(step < least_dt, least_dt, tl.where(step > most_dt, most_dt, step))  # lets a NaN through
        tile = tile * tl.exp(rate * step) + (step * x.to(tl.float32))[:, None] * B.to(tl.float32)[None, :]
        result = tl.sum(tile * C.to(tl.float32)[None, :], 1) + skip * x.to(tl.float32)
        tl.store(places(out, token, x_column), result, is_row)
    for token in range(stop, spare_stop):
        tl.store(places(out, token, x_column), result, is_row)
    tl.store(own, tile, is_inside)


@triton.jit
def _load_token(views: tl.tuple, token: tl.tensor, columns: tl.tuple, masks: tl.tuple) -> tl.tuple:
    """In their own types, since a conversion would wait for them."""
    loaded: tl.tuple = ()
    for index in tl.static_range(len(views)):
        loaded += (tl.load(places(views[index], token, columns[index]), masks[index], 0),)
    return loaded


@triton.jit
def _unit(vector: tl.tensor) -> tl.tensor:
    floats = vector.to(tl.float32)
    return floats * tl.rsqrt(tl.sum(floats * floats) + _UNIT_EPSILON)
