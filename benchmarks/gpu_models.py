"""Times a slice of DeepSeek-V3 with random weights through `model.generate`, on the CPU and with a GPU.

python benchmarks/gpu_models.py

It has the real widths, one dense layer and three of 64 experts, and takes 6 GB of temporary disk.
"""

import gc
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np
import random_models
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from ktransformers import load_config, optimize_and_load_gguf
from ktransformers.diagnostics.bench import Benchmark
from ktransformers.kernels.devices import all_gpus
from ktransformers.kernels.gpu.device import Gpu
from tests.support import blocks

MOE_LAYERS, EXPERTS = 3, 64
SETTINGS = {
    "cpu": {"device": "cpu"},
    "hybrid": {"gpu_experts": 0},
    "hybrid, no graph": {"gpu_experts": 0, "use_cuda_graph": False},
    "hybrid, 3 deferred": {"gpu_experts": 0, "deferred_experts": 3},
    "half on the GPU": {"gpu_experts": EXPERTS // 2},
    "all on the GPU": {"gpu_experts": EXPERTS},
}


def random_blocks(kind: gguf.GGMLQuantizationType, columns: int, mean: float, deviation: float) -> np.ndarray:
    if kind.name == "F32":
        return (
            np.random.default_rng(0)
            .normal(mean, deviation, (random_models.POOL_PIECES, columns))
            .astype("f4")
            .view("u1")
        )
    # Those of `random_rows` have a deviation of 1 / sqrt(width).
    width = columns * max(1, 2 ** round(np.log2(deviation**-2 / columns)))
    return blocks.random_rows(kind.name, random_models.POOL_PIECES * columns // width, width).reshape(
        random_models.POOL_PIECES, -1
    )


def load(path: Path, **options: object) -> PreTrainedModel:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(load_config(path))
    return optimize_and_load_gguf(model, None, path, **options)


def median_seconds(gpu: Gpu, work: Callable[[], object], rounds: int = 3) -> float:
    times = []
    for _ in range(rounds + 1):
        gpu.synchronize()
        start = time.perf_counter()
        work()
        gpu.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def streaming(gpu: Gpu, model: PreTrainedModel) -> dict:
    """The experts' bytes over the time of the whole prefill, attention and all."""
    backends = [layer.mlp.experts.backend for layer in model.model.layers[1:]]
    in_ram = [part for backend in backends for parts in backend.streamed_bytes for part in parts]
    source = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device=gpu.device)
    link = source.nbytes / median_seconds(gpu, lambda: target.copy_(source, non_blocking=True))
    figures = {"pcie_gb_s": round(link / 1e9, 1)}
    for tokens in (1024, 4096):
        ids = torch.randint(random_models.VOCABULARY, (1, tokens), device=gpu.device)
        seconds = median_seconds(gpu, lambda ids=ids: model(ids, logits_to_keep=1))
        figures[f"share_at_{tokens}_tokens"] = round(sum(rows.nbytes for rows in in_ram) / seconds / link, 2)
    return figures


@torch.no_grad()
def measure(gpu: Gpu) -> Iterator[tuple[str, dict]]:
    reference = None
    ids = torch.randint(random_models.VOCABULARY, (1, 1100), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        random_models.write(random_models.deepseek_v3(MOE_LAYERS, EXPERTS), path, random_blocks)
        for name, options in SETTINGS.items():
            model = load(path, **options)
            logits = model(ids.to(model.device), logits_to_keep=64).logits.cpu().float()
            reference = logits if reference is None else reference
            benchmark = Benchmark(model, 0)
            yield (
                name,
                {
                    "difference": round(
                        ((logits - reference).norm(dim=-1) / reference.norm(dim=-1)).median().item(), 4
                    ),
                    "decode_tokens_s": round(statistics.median(benchmark.decode(64) for _ in range(5)), 1),
                    "prefill_512_tokens_s": round(statistics.median(benchmark.prefill(512) for _ in range(3))),
                    "prefill_2048_tokens_s": round(statistics.median(benchmark.prefill(2048) for _ in range(3))),
                },
            )
            if name == "hybrid":
                yield "streaming", streaming(gpu, model)
            del model, benchmark
            gc.collect()


if __name__ == "__main__":
    for case, figures in measure(all_gpus()[0]):
        print(f"{case:32}", json.dumps(figures))
