"""Attention: decode against FlashInfer, if it is installed, and prefill against torch."""

import importlib.util
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu import targets
from benchmarks.gpu.context import Cases, Context, Skip
from benchmarks.gpu.events import Figures
from ktransformers.kernels.gpu.attention import BLOCK_SIZE, DecodeMetadata, Decoder, GroupedShape, LatentShape, Shape
from ktransformers.kernels.gpu.attention.flashinfer_backend import FlashInferBackend
from ktransformers.kernels.gpu.attention.triton_backend import TritonBackend
from ktransformers.kernels.self_check import require_close

DECODE_SHAPES = {
    "MLA, 128 heads": LatentShape(128, 512, 64, 192**-0.5),
    "MLA, 16 heads": LatentShape(16, 512, 64, 192**-0.5),
    "GQA": GroupedShape(32, 4, 128, 128**-0.5),
}
BATCHES = [(1, 64), (1, 1024), (1, 8192), (1, 32768), (8, 4096)]  # rows, and the tokens in each
PREFILL_SHAPES = {"MLA": (128, 128, 128, 64), "GQA": (32, 4, 128, 0)}  # heads, kv heads, width, rope
ROTATED_BYTES = 256 << 20  # of caches, several times any L2
MAX_CACHES = 256  # reached only by contexts so short that L2 makes little difference
TOLERANCE = 0.02


def cases(context: Context) -> Cases:
    """FlashInfer comes last, because it compiles for a minute or two."""
    shapes, batches = list(DECODE_SHAPES.items())[context.size(0, 1) :], context.size(BATCHES, BATCHES[:1])
    problems = {
        f"{name}, {rows}x{length} tokens": (context, shape, rows, length)
        for name, shape in shapes
        for rows, length in batches
    }
    return {
        **{f"decode, {name}": partial(decode, *problem) for name, problem in problems.items()},
        **{f"prefill, {name}": partial(prefill, context, *sizes) for name, sizes in PREFILL_SHAPES.items()},
        **{f"FlashInfer, {name}": partial(against_flashinfer, *problem) for name, problem in problems.items()},
    }


class DecodeProblem:
    """One step through many layers, each with its own cache, so that none is in L2 when its turn comes."""

    def __init__(self, context: Context, shape: Shape, rows: int, length: int) -> None:
        blocks = rows * length // BLOCK_SIZE
        self.context, self.metadata = context, DecodeMetadata(context.gpu, rows, context.size(2048, blocks))
        self.metadata.fill(torch.randperm(blocks).view(rows, -1).tolist(), [length] * rows)
        self.cache_bytes = rows * length * shape.kv_heads * shape.row_width * 2
        layers = context.repeats(min(max(ROTATED_BYTES // self.cache_bytes, 16), MAX_CACHES))
        self.caches = context.random(layers, blocks, BLOCK_SIZE, shape.kv_heads, shape.row_width).unbind()
        self.queries = context.random(rows, shape.heads, shape.key_width)
        self.out = context.random(rows, shape.heads, shape.value_width)

    def microseconds(self, decoder: Decoder) -> float:
        """A layer's. It leaves the last layer's result in `out`."""

        def step() -> None:
            for kv_cache in self.caches:
                decoder(self.queries, kv_cache, self.out)

        decoder.plan()
        decoder(self.queries, self.caches[0], self.out)
        return self.context.replay_seconds(step) / len(self.caches) * 1e6


def decode(context: Context, shape: Shape, rows: int, length: int) -> Figures:
    problem = DecodeProblem(context, shape, rows, length)
    time = problem.microseconds(TritonBackend().decoder(shape, problem.metadata))
    return {"microseconds": time, "GB/s": problem.cache_bytes / time / 1e3}


def against_flashinfer(context: Context, shape: Shape, rows: int, length: int) -> Figures:
    if not (context.is_simulated or importlib.util.find_spec("flashinfer")):
        raise Skip("FlashInfer is not installed")
    rival = context.size(FlashInferBackend, TritonBackend)()  # FlashInfer's kernels cannot be simulated
    problem = DecodeProblem(context, shape, rows, length)
    ours = problem.microseconds(TritonBackend().decoder(shape, problem.metadata))
    our_out, decoder = problem.out.clone(), rival.decoder(shape, problem.metadata)
    theirs = problem.microseconds(decoder)
    require_close("our result", our_out, problem.out, TOLERANCE)
    return {
        "microseconds": theirs,
        "microseconds to plan": context.seconds(decoder.plan) * 1e6,
        targets.MLA.name if isinstance(shape, LatentShape) else "our speed over FlashInfer's": theirs / ours,
    }


def prefill(context: Context, heads: int, kv_heads: int, width: int, rope: int) -> Figures:
    tokens, scale = context.size(4096, 20), (width + rope) ** -0.5
    heads, kv_heads = context.size((heads, kv_heads), (heads // kv_heads, 1))
    queries, out = context.random(tokens, heads, width + rope), context.random(tokens, heads, width)
    keys, values = context.random(2, tokens, kv_heads, width)
    shared = context.random(tokens, rope)
    whole_keys = torch.cat([keys, shared[:, None].expand(-1, kv_heads, -1)], -1)
    by_head = [tensor.transpose(0, 1)[None] for tensor in (queries, whole_keys, values)]

    def ours() -> None:
        TritonBackend().prefill(context.gpu, queries, keys, values, out, scale, shared_keys=shared if rope else None)

    def theirs() -> torch.Tensor:
        return scaled_dot_product_attention(*by_head, is_causal=True, scale=scale, enable_gqa=heads != kv_heads)

    ours()
    require_close("our result", out, theirs()[0].transpose(0, 1), TOLERANCE)
    teraflop = heads * tokens**2 * (2 * width + rope) / 1e12  # of the causal half
    return {"TFLOP/s": teraflop / context.seconds(ours), "torch's TFLOP/s": teraflop / context.seconds(theirs)}
