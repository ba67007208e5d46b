"""The causal depthwise convolution of recurrent layers, in place."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.states import State, slot_start, span_of
from ktransformers.kernels.gpu.views import load_floats, places, view_of

# Tokens, channels and warps. A prompt's programs are narrow, so that there are enough of them for one sequence.
_DECODE_TILE, _PREFILL_TILE = (1, 128, 4), (64, 32, 8)


def causal_conv(
    gpu: Gpu,
    parts: Sequence[torch.Tensor],
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    has_silu: bool,
    state: State,
    dilation: int | None = None,
) -> None:
    """The parts are [tokens, heads, width], and their columns are the channels.

    `weight` is a contiguous [channels, 1, kernel size]. A slot is [channels, kernel size], in the parts' type. With a
    `dilation` it is [channels, (kernel size - 1) * dilation].
    """
    sequences, taps = len(state.spans), weight.shape[-1]
    size = (taps - 1) * dilation if dilation else taps
    tokens, channels, warps = _DECODE_TILE if len(parts[0]) == sequences else _PREFILL_TILE
    gpu.launch(
        _conv_kernel,
        (sum(triton.cdiv(part.shape[1] * part.shape[2], channels) for part in parts), sequences),
        *(tuple(map(view_of, parts)), weight, bias, state),
        HAS_SILU=has_silu,
        TAPS=taps,
        DILATION=dilation or 1,
        SIZE=size,
        PADDED_SIZE=triton.next_power_of_2(size),
        TOKENS=tokens,
        CHANNELS=channels,
        num_warps=warps,
        maxnreg=128,  # or the assembler would spill a few to fit more programs
    )


@triton.jit
def _conv_kernel(
    parts: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tuple,
    HAS_SILU: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    SIZE: tl.constexpr,  # of a channel's state
    PADDED_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The grid is (every part's blocks of channels, sequences)."""
    block, first = tl.program_id(0), 0
    for index in tl.static_range(len(parts)):
        blocks = (parts[index].COLUMNS + CHANNELS - 1) // CHANNELS
        if (block >= 0) & (block < blocks):
            column = block * CHANNELS + tl.arange(0, CHANNELS)[None, :]
            _convolve(
                parts[index],
                column,
                first + column,
                weight,
                bias,
                state,
                HAS_SILU,
                TAPS,
                DILATION,
                SIZE,
                PADDED_SIZE,
                TOKENS,
            )
        block, first = block - blocks, first + parts[index].COLUMNS


@triton.jit
def _convolve(
    part: tl.tuple,
    column: tl.tensor,
    channel: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tuple,
    HAS_SILU: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """It takes the last tile of tokens first, so that no input is overwritten before all that need it have read it."""
    start, first_past, stop, spare_stop, slot = span_of(state, tl.program_id(1))
    if start < stop:
        TYPE: tl.constexpr = part.start.dtype.element_ty
        own, exists = slot_start(state, slot, TYPE, SIZE) + channel * SIZE, column < part.COLUMNS
        tap = tl.arange(0, PADDED_SIZE)[:, None]
        is_tap = exists & (tap < SIZE)
        for token in range(first_past, stop):
            past = tl.load(state.past_slots + token)
            if past >= 0:
                before = _inputs(part, column, own, start, token - SIZE + tap, is_tap, SIZE)
                tl.store(slot_start(state, past, TYPE, SIZE) + channel * SIZE + tap, before, is_tap)
        last_inputs = _inputs(part, column, own, start, stop - SIZE + tap, is_tap, SIZE)

        for tile in range(tl.cdiv(spare_stop - start, TOKENS)):
            rows = spare_stop - (tile + 1) * TOKENS + tl.arange(0, TOKENS)[:, None]
            is_inside, oldest = exists & (rows >= start), tl.minimum(rows, stop - 1) - (TAPS - 1) * DILATION
            total = tl.zeros(is_inside.shape, tl.float32)
            for index in tl.static_range(TAPS):
                inputs = _inputs(part, column, own, start, oldest + index * DILATION, is_inside, SIZE)
                total += inputs * load_floats(weight + channel * TAPS + index, exists)
            if bias is not None:
                total += load_floats(bias + channel, exists)
            if HAS_SILU:
                total *= tl.sigmoid(total)
            tl.debug_barrier()  # one thread writes where another reads
            tl.store(places(part, rows, column), total, is_inside)
        tl.store(own + tap, last_inputs, is_tap)


@triton.jit
def _inputs(
    part: tl.tuple,
    column: tl.tensor,
    slot: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Those before the sequence's first row come from its slot."""
    new = load_floats(places(part, rows, column), mask & (rows >= start))
    return new + load_floats(slot + (SIZE + rows - start), mask & (rows < start))
