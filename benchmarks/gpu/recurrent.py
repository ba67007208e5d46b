"""The kernels of recurrent layers, at the widths of Qwen3.5-35B and Nemotron-3-Nano. Decode finds its states in L2."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.gpu.context import Cases, Context
from benchmarks.gpu.events import Figures
from ktransformers.kernels.gpu.causal_conv import causal_conv
from ktransformers.kernels.gpu.recurrent import delta_rule, selective_scan
from ktransformers.kernels.gpu.states import SequenceSlots, State, StateTable

Kernel = tuple[Callable[[State], None], torch.Tensor]  # its launch, and one slot of its state


def cases(context: Context) -> Cases:
    return {
        f"{make.__name__}, {sequences} x {tokens} tokens": partial(timed, context, make, sequences, tokens)
        for sequences, tokens in context.size([(1, 8192), (1, 1), (16, 1)], [(2, 1)])
        for make in (delta_net, mamba2, convolution)
    }


def timed(context: Context, make: Callable[[Context, int], Kernel], sequences: int, tokens: int) -> Figures:
    launch, slot = make(context, sequences * tokens)
    states, table = torch.stack([slot] * sequences), StateTable(context.gpu, 1, sequences, sequences * tokens)
    table.fill([states], [SequenceSlots(tokens, index) for index in range(sequences)])
    launch(table[0])
    seconds = context.replay_seconds(partial(launch, table[0]))
    return {"microseconds": seconds * 1e6, "tokens/s in a layer": sequences * tokens / seconds}


def delta_net(context: Context, rows: int) -> Kernel:
    heads, width = context.size((32, 128), (2, 16))
    qkv = context.random(rows, 2 * heads, width).split([heads // 2, heads // 2, heads], 1)
    inputs = qkv, *context.random(2, rows, 1, heads), *context.random(2, heads)
    out = context.random(rows, heads, width)
    return partial(delta_rule, context.gpu, *inputs, out=out), context.random(heads, width, width).float()


def mamba2(context: Context, rows: int) -> Kernel:
    heads, width, groups, size = context.size((64, 64, 8, 128), (2, 16, 1, 16))
    x, out = context.random(2, rows, heads, width)
    inputs = (x, *context.random(2, rows, groups, size)), context.random(rows, 1, heads), *context.random(3, heads)
    launch = partial(selective_scan, context.gpu, *inputs, (0.0, torch.inf), out=out)
    return launch, context.random(heads, width, size).float()


def convolution(context: Context, rows: int) -> Kernel:
    channels = context.size(8192, 64)
    parts, weight = [context.random(rows, 1, channels)], context.random(channels, 1, 4) / 4
    return partial(causal_conv, context.gpu, parts, weight, None, True), context.random(channels, 4)
