"""Times products with packed weights on a GPU, against torch's bf16 and 4-bit ones.

python benchmarks/gpu_products.py

Each product is replayed from a graph that goes through many copies of the weights, so that L2 is cold for each.
"""

import json
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from gpu_attention import random, replay_seconds

from ktransformers.kernels.cpu import select_cpu
from ktransformers.kernels.devices import all_gpus
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.matrix import GpuMatrix, Multiplier
from tests.support import blocks

SHAPES = [(18432, 7168), (7168, 18432)]  # rows, columns
OTHER_TYPES = ["Q4_K", "Q6_K", "Q8_0", "FP8_G128", "INT4_G32_SYM", "MXFP4", "IQ4_XS", "IQ2_XS"]
ROTATED_BYTES = 512 << 20


def microseconds(gpu: Gpu, product: Callable[[torch.Tensor], object], weights: torch.Tensor) -> float:
    copies = [weights.clone() for _ in range(min(64, max(4, ROTATED_BYTES // weights.nbytes)))]
    product(weights)
    return replay_seconds(gpu, lambda: [product(copy) for copy in copies]) / len(copies) * 1e6


def random_matrix(gpu: Gpu, kind: str, rows: int, columns: int) -> GpuMatrix:
    panels = np.array(blocks.packed(select_cpu(), kind, blocks.random_rows(kind, 64, columns)))
    return GpuMatrix(
        Multiplier(gpu, kind, 1, rows, columns), torch.from_numpy(panels).to(gpu.device).repeat(rows // 64)
    )


def ours(matrix: GpuMatrix, x: torch.Tensor) -> float:
    multiplier = matrix.multiplier
    return microseconds(multiplier.gpu, lambda data: GpuMatrix(multiplier, data).linear(x), matrix.data)


def torch_int4(gpu: Gpu, rows: int, x: torch.Tensor) -> float:
    codes = torch.randint(256, (rows, x.shape[1] // 2), dtype=torch.uint8, device=gpu.device)
    scales_and_zeros = random(gpu, x.shape[1] // 128, rows, 2)
    packed = torch._convert_weight_to_int4pack(codes, 8)
    return microseconds(gpu, lambda weights: torch._weight_int4pack_mm(x, weights, 128, scales_and_zeros), packed)


def measure(gpu: Gpu) -> dict:
    results = {}
    for rows, columns in SHAPES:
        for tokens in (1, 16):
            x = random(gpu, tokens, columns)
            dense = microseconds(gpu, partial(torch.nn.functional.linear, x), random(gpu, rows, columns))
            marlin = ours(random_matrix(gpu, "INT4_G128", rows, columns), x)
            figures = {"ours_us": marlin, "bf16_us": dense, "int4pack_us": torch_int4(gpu, rows, x)}
            results[f"INT4_G128 {rows}x{columns} batch {tokens}"] = figures | {"speed_of_bf16": dense / marlin}
    for kind in OTHER_TYPES:
        matrix = random_matrix(gpu, kind, *SHAPES[0])
        time = ours(matrix, random(gpu, 1, matrix.columns))
        results[f"{kind} {matrix.rows}x{matrix.columns} batch 1"] = {
            "ours_us": time,
            "gb_s": matrix.data.nbytes / time / 1e3,
        }
    return {case: {name: round(value, 2) for name, value in figures.items()} for case, figures in results.items()}


if __name__ == "__main__":
    for case, figures in measure(all_gpus()[0]).items():
        print(f"{case:32}", json.dumps(figures))
