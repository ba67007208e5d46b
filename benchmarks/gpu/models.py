"""The model files of the benchmarks. They have real widths and random weights, and take seconds to write."""

import fcntl
import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import PreTrainedModel

from benchmarks import random_models
from benchmarks.gpu.context import Cases, Context
from benchmarks.random_models import POOL_PIECES, Sizes
from ktransformers.optimize.optimize import apply_plan, plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan.planner import Plan
from tests.support import blocks
from tests.support.gguf_writer import Contents

TINY = Sizes(hidden=256, heads=4, dense_width=256, experts=4, active_experts=2, expert_width=256, vocabulary=256)
SHARING_THREADS = 2  # of a step that runs beside others


@dataclass(frozen=True)
class Model:
    name: str
    build: Callable[..., Contents]  # of random_models
    sizes: Sizes
    layers: int
    distinct_layers: int  # so many have every kind of tensor, and so need every kernel

    def shortened(self) -> "Model":
        return replace(self, layers=self.distinct_layers)

    def scaled(self, context: Context) -> "Model":
        """As this run uses it."""
        if context.is_simulated:  # one MoE layer, after DeepSeek's dense one
            return replace(self, sizes=TINY, layers=1 + (self.build is random_models.deepseek2))
        return self.shortened() if context.is_warm_up else self

    def contents(self) -> Contents:
        return self.build(self.layers, sizes=self.sizes)

    def expert_bytes(self) -> int:
        return sum(
            math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, gguf.GGMLQuantizationType[tensor.type]))
            for key, tensor in self.contents().tensors.items()
            if "_exps" in key
        )

    def file(self, folder: Path) -> Path:
        """The first step that needs it writes it."""
        path = folder / f"{self.name}-{self.layers}.gguf"
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                random_models.write(self.contents(), path.with_suffix(".part"), _random_blocks)
                path.with_suffix(".part").rename(path)
        return path


# The first two are the files of `make bench`.
QWEN3 = Model("qwen3moe", random_models.qwen3moe, random_models.QWEN3_30B, 12, 2)  # 4.7 GB
DEEPSEEK = Model("deepseek2", random_models.deepseek2, random_models.DEEPSEEK_V2_LITE, 8, 3)  # 2.9 GB
_V3_SLICE = random_models.DEEPSEEK_V3._replace(experts=64)
DEEPSEEK_V3 = Model("deepseek-v3", random_models.deepseek2, _V3_SLICE, 4, 2)  # 6.7 GB


def writing(context: Context, model: Model) -> Cases:
    """A warm-up ends with this, to spare the timed step the wait for the disk."""

    def write() -> None:
        model.file(context.folder)

    return {"writing the whole file": write} if context.is_warm_up and not context.is_simulated else {}


def planned(context: Context, model: Model, **options: object) -> tuple[PreTrainedModel, Plan]:
    """The GPU is named, so that loading fails where it would otherwise fall back to the CPU."""
    if context.is_simulated:
        from tests.gpu.support import rates

        rates.install()  # or each load would time the interpreter
    gc.collect()  # the last model
    defaults = {"device": "cuda", "threads": SHARING_THREADS if context.is_warm_up else None}
    defaults["speculation"] = "off"  # random models repeat themselves, which would flatter it
    return plan_pretrained(model.file(context.folder), None, None, Options.from_keywords(defaults | options))


def load(context: Context, model: Model, **options: object) -> PreTrainedModel:
    empty, plan = planned(context, model, **options)
    return apply_plan(empty, plan, empty.config)


def random_ids(model: PreTrainedModel, batch: int, tokens: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (batch, tokens), generator=generator).to(model.device)


@cache
def _random_blocks(kind: gguf.GGMLQuantizationType, columns: int, mean: float, deviation: float) -> np.ndarray:
    """A pool for `random_models.write` that needs no llama.cpp."""
    if kind.name == "F32":
        return np.random.default_rng(0).normal(mean, deviation, (POOL_PIECES, columns)).astype("f4").view("u1")
    # Those of `random_rows` have a deviation of 1 / sqrt(width).
    width = columns * max(1, 2 ** round(np.log2(deviation**-2 / columns)))
    return blocks.random_rows(kind.name, POOL_PIECES * columns // width, width).reshape(POOL_PIECES, -1)
