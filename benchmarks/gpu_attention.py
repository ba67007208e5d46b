"""Times attention on a GPU: decode against FlashInfer, if it is installed, and prefill against torch.

python benchmarks/gpu_attention.py
"""

import importlib.util
import json
import statistics
import time
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

from ktransformers.errors import first_line
from ktransformers.kernels.devices import all_gpus
from ktransformers.kernels.gpu.attention import BLOCK_SIZE, DecodeMetadata, Decoder, GroupedShape, LatentShape, Shape
from ktransformers.kernels.gpu.attention.flashinfer_backend import FlashInferBackend
from ktransformers.kernels.gpu.attention.triton_backend import TritonBackend
from ktransformers.kernels.gpu.device import Gpu

DECODE_SHAPES = {
    "mla_128_heads": LatentShape(128, 512, 64, 192**-0.5),
    "mla_16_heads": LatentShape(16, 512, 64, 192**-0.5),
    "gqa_32_4_128": GroupedShape(32, 4, 128, 128**-0.5),
}
BATCHES = [(1, 64), (1, 1024), (1, 8192), (1, 32768), (8, 4096)]  # rows, tokens in each
PREFILL_SHAPES = {"mla": (128, 128, 128, 64), "gqa": (32, 4, 128, 0)}  # heads, kv heads, width, rope
PREFILL_TOKENS = 4096
ROTATED_BYTES = 256 << 20  # of caches, several times any L2
MAX_CACHES = 256  # reached only by contexts so short that L2 makes little difference


def random(gpu: Gpu, *sizes: int) -> torch.Tensor:
    return torch.randn(sizes, dtype=torch.bfloat16, device=gpu.device)


def replay_seconds(gpu: Gpu, work: Callable[[], None]) -> float:
    replay = gpu.capture(work)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for mark in marks:
        replay()
        mark.record()
    gpu.synchronize()
    return statistics.median(marks[index].elapsed_time(marks[index + 1]) for index in range(5)) / 1e3


class DecodeProblem:
    """One step through many layers, each with its own cache, so that none is in L2 when its turn comes."""

    def __init__(self, gpu: Gpu, shape: Shape, rows: int, length: int) -> None:
        self.gpu, self.metadata = gpu, DecodeMetadata(gpu, rows, max_blocks=2048)
        blocks = rows * length // BLOCK_SIZE
        self.metadata.fill(torch.randperm(blocks).view(rows, -1).tolist(), [length] * rows)
        self.cache_bytes = rows * length * shape.kv_heads * shape.row_width * 2
        layers = min(max(ROTATED_BYTES // self.cache_bytes, 16), MAX_CACHES)
        self.caches = random(gpu, layers, blocks, BLOCK_SIZE, shape.kv_heads, shape.row_width).unbind()
        self.queries = random(gpu, rows, shape.heads, shape.key_width)
        self.out = random(gpu, rows, shape.heads, shape.value_width)

    def microseconds(self, decoder: Decoder) -> float:
        """A layer's. It leaves the last layer's result in `out`."""

        def step() -> None:
            for kv_cache in self.caches:
                decoder(self.queries, kv_cache, self.out)

        decoder.plan()
        decoder(self.queries, self.caches[0], self.out)
        return replay_seconds(self.gpu, step) / len(self.caches) * 1e6


def difference(out: torch.Tensor, expected: torch.Tensor) -> float:
    return round(float((out.float() - expected.float()).norm() / expected.float().norm()), 4)


def plan_microseconds(decoder: Decoder) -> float:
    """The host's, once a token."""
    times = []
    for _ in range(5):
        decoder.gpu.synchronize()
        start = time.perf_counter()
        decoder.plan()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def measure_decode(gpu: Gpu, shape: Shape, rows: int, length: int, flashinfer: FlashInferBackend | None) -> dict:
    problem = DecodeProblem(gpu, shape, rows, length)
    ours = problem.microseconds(TritonBackend().decoder(shape, problem.metadata))
    result = {"triton_us": round(ours, 1), "triton_gb_s": round(problem.cache_bytes / ours / 1e3)}
    if flashinfer:
        our_out, decoder = problem.out.clone(), flashinfer.decoder(shape, problem.metadata)
        theirs = problem.microseconds(decoder)
        result |= {
            "flashinfer_us": round(theirs, 1),
            "speed_of_flashinfer": round(theirs / ours, 2),
            "difference": difference(our_out, problem.out),
            "flashinfer_plan_us": round(plan_microseconds(decoder)),
        }
    return result


def measure_prefill(gpu: Gpu, heads: int, kv_heads: int, width: int, rope: int) -> dict:
    tokens, scale = PREFILL_TOKENS, (width + rope) ** -0.5
    queries, out = random(gpu, tokens, heads, width + rope), random(gpu, tokens, heads, width)
    keys, values = random(gpu, 2, tokens, kv_heads, width)
    shared = random(gpu, tokens, rope)
    whole_keys = torch.cat([keys, shared[:, None].expand(-1, kv_heads, -1)], -1)
    by_head = [tensor.transpose(0, 1)[None] for tensor in (queries, whole_keys, values)]

    def ours() -> None:
        TritonBackend().prefill(gpu, queries, keys, values, out, scale, shared_keys=shared if rope else None)

    def theirs() -> torch.Tensor:
        return scaled_dot_product_attention(*by_head, is_causal=True, scale=scale, enable_gqa=heads != kv_heads)

    ours()
    teraflop = heads * tokens**2 * (2 * width + rope) / 1e12  # of the causal half
    return {
        "difference": difference(out, theirs()[0].transpose(0, 1)),
        "triton_tflop_s": round(teraflop / replay_seconds(gpu, ours)),
        "sdpa_tflop_s": round(teraflop / replay_seconds(gpu, theirs)),
    }


def measure(gpu: Gpu) -> dict:
    results = {}
    with gpu.current():
        for name, sizes in PREFILL_SHAPES.items():
            results[f"prefill {name} {PREFILL_TOKENS}"] = measure_prefill(gpu, *sizes)
        for name, shape in DECODE_SHAPES.items():
            flashinfer = None
            try:
                if importlib.util.find_spec("flashinfer"):
                    backend = FlashInferBackend()
                    backend.decoder(shape, DecodeMetadata(gpu, 1, 1))  # builds its kernels
                    flashinfer = backend
            except Exception as error:
                results[f"flashinfer {name}"] = {"error": first_line(error)}
            for rows, length in BATCHES:
                results[f"decode {name} {rows}x{length}"] = measure_decode(gpu, shape, rows, length, flashinfer)
    return results


if __name__ == "__main__":
    for case, figures in measure(all_gpus()[0]).items():
        print(f"{case:32}", json.dumps(figures))
