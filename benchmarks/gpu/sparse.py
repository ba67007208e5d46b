"""The kernels of sparse attention and of residual streams, at the widths of DeepSeek-V3.2 and DeepSeek-V4-Flash."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.gpu.context import Cases, Context
from benchmarks.gpu.events import Figures
from ktransformers.kernels.gpu import residual_streams
from ktransformers.kernels.gpu.attention import BLOCK_SIZE
from ktransformers.kernels.gpu.sparse.attention import Selected, attend
from ktransformers.kernels.gpu.sparse.contexts import ContextTable, PagedRows, SequenceContext
from ktransformers.kernels.gpu.sparse.indexer import select

Launch = Callable[[], None]


def cases(context: Context) -> Cases:
    sizes = context.size([(1, 131_072), (512, 131_072), (1, 8192)], [(2, BLOCK_SIZE)])
    return {
        f"{make.__name__}, the last {tokens} of {length} tokens": partial(timed, context, make, tokens, length)
        for tokens, length in sizes
        for make in (indexer, attention, hyper_connection)
    }


def timed(context: Context, make: Callable[[Context, int, int], Launch], tokens: int, length: int) -> Figures:
    launch = make(context, tokens, length)
    launch()
    seconds = context.replay_seconds(launch)
    return {"microseconds": seconds * 1e6, "tokens/s in a layer": tokens / seconds}


def indexer(context: Context, tokens: int, length: int) -> Launch:
    heads, width, budget = context.size((64, 128, 2048), (2, 16, 8))
    inputs = context.random(tokens, heads, width), context.random(tokens, 1, heads)
    keys, out = _cache(context, tokens, length, width), context.random(tokens, 1, budget).float()
    return partial(select, context.gpu, *inputs, keys, length, out)


def attention(context: Context, tokens: int, length: int) -> Launch:
    heads, rank, rope, budget = context.size((128, 512, 64, 2048), (2, 16, 16, 8))
    entries = torch.rand(tokens, 1, length - tokens, device=context.gpu.device).topk(budget).indices.sort().values
    selected = Selected(_cache(context, tokens, length, rank + rope), entries.float())
    (queries, out), turned = context.random(2, tokens, heads, rank), context.random(tokens, heads, rope)
    return partial(attend, context.gpu, queries, None, selected, rank**-0.5, out, rope_queries=turned)


def hyper_connection(context: Context, tokens: int, length: int) -> Launch:
    width = context.size(4096, 16)
    streams, mixes = context.random(tokens, 4, width).float(), context.random(tokens, 1, 20).float()
    weights = context.random(24, 4 * width).float() / width, context.random(24).float(), context.random(3).float()
    out = context.random(tokens, 1, width)
    return partial(residual_streams.hyper_connection, context.gpu, streams, *weights, 1e-6, 1e-6, 20, mixes, out)


def _cache(context: Context, tokens: int, length: int, width: int) -> PagedRows:
    blocks = length // BLOCK_SIZE
    table = ContextTable(context.gpu, tokens, blocks)
    table.fill([SequenceContext(tokens, range(blocks), length)])
    return table.of(context.random(blocks, BLOCK_SIZE, 1, width))
