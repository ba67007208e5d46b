"""What a step of a few tokens costs, in single steps, beside what the bytes that it reads predict.

python benchmarks/steps.py models/*.gguf

The tokens are random and belong to one sequence, as a draft's do. The sizes take turns, and each time is a median.
"""

import argparse
import time
from pathlib import Path
from statistics import mean, median

import torch

from ktransformers.diagnostics.expert_usage import count_choices, routed_experts
from ktransformers.families import family_of
from ktransformers.kernels.devices import CPU
from ktransformers.optimize.optimize import apply_plan, plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan.step_time import dense_bytes
from ktransformers.runtime.forward_batch import BatchEntry, ForwardBatch
from ktransformers.runtime.kv_cache.manager import KVCacheManager, StockLayers
from ktransformers.runtime.kv_cache.spec import Capacity
from ktransformers.runtime.model_runner import ModelRunner

SIZES = (1, 2, 3, 4, 8)


class Steps:
    def __init__(self, path: Path, threads: int, rounds: int) -> None:
        empty, plan = plan_pretrained(path, None, None, Options(threads=threads, device="cpu", speculation="off"))
        dense, experts = dense_bytes(empty, plan.placements)[CPU], routed_experts(empty)
        model = apply_plan(empty, plan, empty.config)

        def bytes_read(ids: torch.Tensor) -> int:
            chosen = count_choices(model, experts, [ids.tolist()])
            used = {key: sum(map(bool, counts)) for key, counts in chosen.items()}
            return dense + sum(plan.placements[key].bytes * used[key] // count for key, count in experts.items())

        torch.manual_seed(0)
        self.rounds = [{size: torch.randint(model.config.vocab_size, [size]) for size in SIZES} for _ in range(rounds)]
        self.bytes = {size: mean(bytes_read(each[size]) for each in self.rounds) for size in SIZES}
        self._runner = ModelRunner.for_engine(model, family_of(model.base_model))
        self._cache = KVCacheManager(self._runner.cache_specs(), Capacity(1024, 1), StockLayers(), {})

    def seconds(self, ids: torch.Tensor) -> float:
        self._cache.reset()
        sequence = self._cache.new_sequence()
        for table in sequence.block_tables.values():
            table.allocate(0, len(ids))
        start = time.perf_counter()
        self._runner.execute(ForwardBatch([BatchEntry(sequence, 0, len(ids))], ids))
        return time.perf_counter() - start


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()

    print("| File | One token, ms | GB/s |", " | ".join(f"{size} tokens" for size in SIZES[1:]), "|")
    print("|---" * (len(SIZES) + 2) + "|")
    for path in arguments.files:
        steps = Steps(path, arguments.threads, arguments.rounds)
        rounds = [{size: steps.seconds(ids) for size, ids in each.items()} for each in steps.rounds]
        single = median(each[1] for each in rounds)
        costs = {size: median(each[size] / each[1] for each in rounds) for size in SIZES[1:]}
        cells = [f"{cost:.2f} ({steps.bytes[size] / steps.bytes[1]:.2f})" for size, cost in costs.items()]
        print(f"| {path.stem} | {single * 1e3:.1f} | {steps.bytes[1] / single / 1e9:.1f} | {' | '.join(cells)} |")
        del steps


if __name__ == "__main__":
    main()
