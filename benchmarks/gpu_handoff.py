"""The round trip from a GPU to the CPU experts and back, in microseconds a layer, for each kind of signalling.

python benchmarks/gpu_handoff.py

The sizes are DeepSeek-V3's. No expert is chosen, so what is timed is posting the inputs, both signals, and a kernel
that reads the result. Blocking cannot be captured, so its figure includes Python.
"""

import json
import time
from statistics import median

import torch

from ktransformers.errors import KTransformersError
from ktransformers.kernels.cpu import select_cpu
from ktransformers.kernels.devices import all_gpus
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.handoff import SIGNALLINGS, Handoff, Signalling, fetch_kernel, random_experts

LAYERS, HIDDEN, TOP_K = 58, 7168, 8
BLOCK = 1024
SECONDS = 0.5  # for each kind


def microseconds_a_layer(gpu: Gpu, signalling: Signalling) -> float:
    cpu = select_cpu()
    experts = random_experts(cpu, 1, HIDDEN, 32)
    handoff = Handoff(gpu, cpu, HIDDEN, TOP_K, 1, signalling)
    hidden = torch.zeros(1, HIDDEN, dtype=torch.bfloat16, device=gpu.device)
    ids = torch.full((1, TOP_K), experts.count, dtype=torch.int32, device=gpu.device)
    weights, result = torch.ones(1, TOP_K, device=gpu.device), torch.zeros(HIDDEN, device=gpu.device)

    def step() -> None:
        for _ in range(LAYERS):
            handoff.submit(experts, hidden, ids, weights)
            gpu.launch(fetch_kernel, (HIDDEN // BLOCK,), handoff.wait(), result, HIDDEN, BLOCK=BLOCK)

    with handoff.session():
        step()  # compiles the kernels
    run = handoff.capture(step) if handoff.is_capturable else step
    times: list[float] = []
    while sum(times) < SECONDS:
        start = time.perf_counter()
        with handoff.session():
            run()
        gpu.synchronize()
        times.append(time.perf_counter() - start)
    return round(median(times) / LAYERS * 1e6, 1)


def measure(gpu: Gpu) -> dict[str, float | str]:
    """A kind that does not work here has the reason in place of its figure."""
    figures: dict[str, float | str] = {}
    for signalling in SIGNALLINGS:
        try:
            figures[signalling] = microseconds_a_layer(gpu, signalling)
        except (KTransformersError, RuntimeError) as error:
            figures[signalling] = str(error)
    return figures


if __name__ == "__main__":
    if not all_gpus():
        raise SystemExit("torch finds no GPU")
    print(json.dumps({"gpu": all_gpus()[0].name, "microseconds a layer": measure(all_gpus()[0])}, indent=2))
