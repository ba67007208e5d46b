"""Products with packed weights, against torch's bf16 ones.

Each product is replayed from a graph that goes through many copies of the weights, so that L2 is cold for each.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks.gpu import targets
from benchmarks.gpu.context import Cases, Context
from benchmarks.gpu.events import Figures
from ktransformers.kernels.cpu import select_cpu
from ktransformers.kernels.gpu.matrix import GpuMatrix, Multiplier
from ktransformers.kernels.self_check import require_close
from tests.support import blocks

Shape = tuple[int, int]  # rows, columns

DENSE_MLP = [(18432, 7168), (7168, 18432)]  # DeepSeek-V3's
SMALL = [(512, 2048), (4096, 2048)]  # Qwen3-30B's k_proj and q_proj
OTHER_TYPES = ["Q4_K", "Q6_K", "Q8_0", "FP8_G128", "INT4_G32_SYM", "MXFP4", "IQ4_XS", "IQ2_XS"]
ROTATED_BYTES = 512 << 20
DISTINCT_ROWS = 64  # a matrix repeats them
BF16_ROUNDING = 2**-8


def cases(context: Context) -> Cases:
    tiny = [(DISTINCT_ROWS, 256)]
    large, small, found = context.size(DENSE_MLP, tiny), context.size(SMALL, tiny), {}

    def add(function: Callable[..., Figures], kind: str, shape: Shape, tokens: int) -> None:
        found[f"{kind} {shape[0]}x{shape[1]}, batch {tokens}"] = partial(function, context, kind, shape, tokens)

    for shape in large:
        for tokens in targets.GEMM:
            add(against_bf16, "INT4_G128", shape, tokens)
    for kind in OTHER_TYPES:
        add(ours, kind, large[0], 1)
    for shape in small:
        add(ours, "Q4_K", shape, 1)
    return found


def microseconds(context: Context, product: Callable[[torch.Tensor], object], weights: torch.Tensor) -> float:
    copies = [weights.clone() for _ in range(context.repeats(min(256, max(4, ROTATED_BYTES // weights.nbytes))))]
    product(weights)
    return context.replay_seconds(lambda: [product(copy) for copy in copies]) / len(copies) * 1e6


def ours(context: Context, kind: str, shape: Shape, tokens: int) -> Figures:
    (rows, columns), gpu = shape, context.gpu
    stored, x = blocks.random_rows(kind, DISTINCT_ROWS, columns), context.random(tokens, columns)
    panels = torch.from_numpy(np.array(blocks.packed(select_cpu(1), kind, stored)))
    multiplier, data = Multiplier(gpu, kind, 1, rows, columns), panels.to(gpu.device).repeat(rows // DISTINCT_ROWS)

    expected = x.cpu().double() @ torch.from_numpy(blocks.dequantize(stored, kind)).double().T
    actual = GpuMatrix(multiplier, data).linear(x)
    require_close("the product", actual, expected.repeat(1, rows // DISTINCT_ROWS), BF16_ROUNDING)
    time = microseconds(context, lambda copy: GpuMatrix(multiplier, copy).linear(x), data)
    return {"microseconds": time, "GB/s": data.nbytes / time / 1e3}


def against_bf16(context: Context, kind: str, shape: Shape, tokens: int) -> Figures:
    figures = ours(context, kind, shape, tokens)
    linear = partial(torch.nn.functional.linear, context.random(tokens, shape[1]))
    dense = microseconds(context, linear, context.random(*shape))
    return figures | {"bf16's microseconds": dense, targets.GEMM[tokens].name: dense / figures["microseconds"]}
