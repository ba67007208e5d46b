"""Several residual streams: a block's input from them, and their update. runtime/program.py has the formulas.

Views are [tokens, heads, width], and the streams are the heads of one.
"""

import torch
import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.views import head_starts, load_floats, places, view_of

_COLUMNS = 256  # of every stream, for each program
_CONNECTED_COLUMNS = 2048  # that a program takes at a time, if it has a whole token


def hyper_connection(
    gpu: Gpu,
    streams: torch.Tensor,
    fn: torch.Tensor,
    base: torch.Tensor,
    scale: torch.Tensor,
    norm_epsilon: float,
    epsilon: float,
    sinkhorn_iterations: int,
    mixes: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """The norm has no weights, so it is applied to the few products, which cuBLAS computes in fp32."""
    tokens, count, width = streams.shape
    products = streams.new_empty((tokens, len(fn)), dtype=torch.float32)
    torch.mm(streams.flatten(1).float(), fn.float().T, out=products)  # with `out`, a caller's autocast leaves it alone
    columns = min(next_power_of_2(width), _CONNECTED_COLUMNS)
    gpu.launch(
        _hyper_connection_kernel,
        (tokens,),
        *(view_of(streams), products, base, scale, float(norm_epsilon), float(epsilon)),
        *(None if mixes is None else view_of(mixes), view_of(out)),
        PRODUCTS=len(fn),
        ITERATIONS=sinkhorn_iterations,
        STREAMS=next_power_of_2(count),
        COLUMNS=columns,
        num_warps=cdiv(columns, 256),
        maxnreg=128,  # or the assembler would spill a few to fit more programs
    )


def mean_of_streams(gpu: Gpu, streams: torch.Tensor, out: torch.Tensor) -> None:
    tokens, count, width = streams.shape
    grid, views = (tokens, cdiv(width, _COLUMNS)), (view_of(streams), view_of(out))
    gpu.launch(_mean_kernel, grid, *views, STREAMS=next_power_of_2(count), COLUMNS=_COLUMNS)


def update_streams(
    gpu: Gpu, streams: torch.Tensor, update: torch.Tensor, weights: torch.Tensor, mix: torch.Tensor | None
) -> None:
    tokens, count, width = streams.shape
    views = view_of(streams), view_of(update), view_of(weights), None if mix is None else view_of(mix)
    gpu.launch(
        _update_kernel, (tokens, cdiv(width, _COLUMNS)), *views, STREAMS=next_power_of_2(count), COLUMNS=_COLUMNS
    )


@triton.jit
def _hyper_connection_kernel(
    streams: tl.tuple,
    products: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    norm_epsilon: tl.tensor,
    epsilon: tl.tensor,
    mixes: tl.tuple,
    out: tl.tuple,
    PRODUCTS: tl.constexpr,
    ITERATIONS: tl.constexpr,
    STREAMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = streams.COLUMNS // streams.WIDTH
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS)[:, None]
    squares = tl.zeros([STREAMS, COLUMNS], tl.float32)
    for first in range(0, streams.WIDTH, COLUMNS):
        values = _load_streams(streams, token, first + tl.arange(0, COLUMNS), STREAMS)
        squares += values * values
    logits = products + token * PRODUCTS, base, scale, tl.rsqrt(tl.sum(squares) / streams.COLUMNS + norm_epsilon)

    weights = tl.sigmoid(_load_logits(logits, 0, stream, stream < COUNT)) + epsilon
    for first in range(0, streams.WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        total = tl.sum(weights * _load_streams(streams, token, column, STREAMS), 0)
        tl.store(places(out, token, column), total, column < streams.WIDTH)

    if mixes is not None and PRODUCTS > COUNT:
        output_weights = 2 * tl.sigmoid(_load_logits(logits, 1, COUNT + stream, stream < COUNT))
        tl.store(places(mixes, token, stream), output_weights, stream < COUNT)
        other = tl.arange(0, STREAMS)[None, :]
        place, exists = COUNT + stream * COUNT + other, (stream < COUNT) & (other < COUNT)
        mix = tl.where(other < COUNT, _load_logits(logits, 2, COUNT + place, exists), float("-inf"))
        mix = tl.exp(mix - tl.max(mix, 1, keep_dims=True))
        mix = tl.where(exists, mix / tl.sum(mix, 1, keep_dims=True) + epsilon, 0)
        mix = _normalized(mix, 0, exists, epsilon)
        for _ in range(ITERATIONS - 1):
            mix = _normalized(_normalized(mix, 1, exists, epsilon), 0, exists, epsilon)
        tl.store(places(mixes, token, place), mix, exists)


@triton.jit
def _load_logits(logits: tl.tuple, PART: tl.constexpr, rows: tl.tensor, mask: tl.tensor) -> tl.tensor:
    products, base, scale, norm = logits
    factor = norm * tl.load(scale + PART).to(tl.float32)
    return load_floats(products + rows, mask) * factor + load_floats(base + rows, mask)


@triton.jit
def _normalized(mix: tl.tensor, AXIS: tl.constexpr, exists: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    return tl.where(exists, mix / (tl.sum(mix, AXIS, keep_dims=True) + epsilon), 0)


@triton.jit
def _mean_kernel(streams: tl.tuple, out: tl.tuple, STREAMS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.sum(_load_streams(streams, token, column, STREAMS), 0)
    tl.store(places(out, token, column), total / (streams.COLUMNS // streams.WIDTH), column < streams.WIDTH)


@triton.jit
def _update_kernel(
    streams: tl.tuple, update: tl.tuple, weights: tl.tuple, mix: tl.tuple, STREAMS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    COUNT: tl.constexpr = streams.COLUMNS // streams.WIDTH
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    stream, is_column = tl.arange(0, STREAMS)[:, None], (column < streams.WIDTH)[None, :]
    total = load_floats(places(weights, token, stream), stream < COUNT)
    total *= load_floats(places(update, token, column[None, :]), is_column)
    if mix is None:
        total += _load_streams(streams, token, column, STREAMS)
    else:
        for source in tl.static_range(COUNT):
            shares = load_floats(places(mix, token, source * COUNT + stream), stream < COUNT)
            total += shares * load_floats(head_starts(streams, token, source) + column[None, :], is_column)
    tl.debug_barrier()  # one thread writes where another reads
    tl.store(head_starts(streams, token, stream) + column[None, :], total, (stream < COUNT) & is_column)


@triton.jit
def _load_streams(streams: tl.tuple, token: tl.tensor, column: tl.tensor, STREAMS: tl.constexpr) -> tl.tensor:
    stream = tl.arange(0, STREAMS)[:, None]
    exists = (stream < streams.COLUMNS // streams.WIDTH) & (column < streams.WIDTH)[None, :]
    return load_floats(head_starts(streams, token, stream) + column[None, :], exists)
