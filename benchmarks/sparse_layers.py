"""The time of one decoder layer's decode step, with DeepSeek-V3's dense attention and with V3.2's sparse one.

python benchmarks/sparse_layers.py

Each model is one MoE layer at its real widths, with 24 experts, of which a token reads 8, and a tiny vocabulary. The
cache holds random rows, since prefill would take long. Models and depths take turns, and each time is a median.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch

sys.path.append(str(Path(__file__).parent.parent))

import random_models

from ktransformers.families import family_of
from ktransformers.optimize.optimize import apply_plan, plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.runtime.forward_batch import BatchEntry, ForwardBatch
from ktransformers.runtime.kv_cache.manager import KVCacheManager, StockLayers
from ktransformers.runtime.kv_cache.spec import BLOCK_SIZE, Capacity
from ktransformers.runtime.model_runner import ModelRunner
from tests.support.gguf_writer import Contents

SIZES = random_models.DEEPSEEK_V3._replace(experts=24, vocabulary=256)


class Layer:
    def __init__(self, contents: Contents, threads: int, depth: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            random_models.write(contents, path := Path(folder, "layer.gguf"))
            empty, plan = plan_pretrained(path, None, None, Options(threads=threads, device="cpu", speculation="off"))
            model = apply_plan(empty, plan, empty.config)
        self._runner = ModelRunner.for_engine(model, family_of(model.base_model))
        if self._runner.native_layers != [0]:
            raise SystemExit(f"the layer of {contents.architecture} does not run natively")
        self._cache = KVCacheManager(self._runner.cache_specs(), Capacity(depth + BLOCK_SIZE, 1), StockLayers(), {})
        self._sequence = self._cache.new_sequence()
        for table in self._sequence.block_tables.values():
            table.allocate(0, depth + 1)
            for rows in table.pool.arrays.values():
                rows[:] = np.random.default_rng(0).standard_normal(rows.shape, np.float32)

    def seconds(self, depth: int) -> float:
        batch = ForwardBatch([BatchEntry(self._sequence, depth, 1)], torch.randint(SIZES.vocabulary, [1]))
        start = time.perf_counter()
        self._runner.execute(batch)
        return time.perf_counter() - start


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--depths", type=int, nargs="+", default=[1024, 32768])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=41)
    arguments = parser.parse_args()
    if min(arguments.depths) < 0 or min(arguments.threads, arguments.rounds) < 1:
        parser.error("depths start at 0, and threads and rounds at 1")

    models = random_models.deepseek2(1, SIZES, dense_layers=0), random_models.deepseek32(1, SIZES)
    layers = [Layer(each, arguments.threads, max(arguments.depths)) for each in models]
    rounds = [
        {depth: [layer.seconds(depth) for layer in layers] for depth in arguments.depths}
        for _ in range(1 + arguments.rounds)
    ][1:]  # the first warms up
    print("| Depth | V3, ms | V3.2, ms | V3.2 over V3 |\n|---|---|---|---|")
    for depth in arguments.depths:
        dense, sparse = (median(times) for times in zip(*(each[depth] for each in rounds), strict=True))
        print(f"| {depth:,} | {dense * 1e3:.2f} | {sparse * 1e3:.2f} | {sparse / dense:.2f} |")


if __name__ == "__main__":
    main()
