"""Attention on a GPU: paged decode and bounded-memory prefill, by FlashInfer, Triton or torch.

This file chooses the backend. Triton and FlashInfer are imported only when they are tried.
"""

import importlib.util
from collections.abc import Iterable
from functools import partial

import torch

from ktransformers.errors import KTransformersError, unknown_name
from ktransformers.kernels.gpu.attention.base import (
    BLOCK_SIZE,
    Backend,
    DecodeMetadata,
    Decoder,
    GroupedShape,
    LatentShape,
    Shape,
    flashinfer_serves,
)
from ktransformers.kernels.gpu.attention.flashinfer_install import flashinfer_obstacle
from ktransformers.kernels.gpu.attention.torch_backend import TorchBackend
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.self_check import first_passing, require_close

__all__ = [
    "BACKENDS",
    "BLOCK_SIZE",
    "Backend",
    "DecodeMetadata",
    "Decoder",
    "GroupedShape",
    "LatentShape",
    "Shape",
    "check_backend",
    "choose_backend",
    "flashinfer_obstacle",
    "has_flashinfer",
]

BACKENDS = ("auto", "flashinfer", "triton", "torch")

_TOLERANCE = 0.02  # of the output's norm, where rounding to bf16 costs about 0.003
_EXPANDED_WIDTH = 128  # of most MLA heads, so that the kernel compiled here is the one used later


def choose_backend(gpu: Gpu, name: str, shapes: Iterable[Shape]) -> Backend:
    """The backend called `name`, or for "auto" the first that works, once it has agreed with torch on `shapes`."""
    if name not in BACKENDS:
        raise KTransformersError(unknown_name("attention backend", name, BACKENDS))
    distinct = list(dict.fromkeys(shapes))
    _, backend = first_passing(
        _candidates(name, distinct),
        partial(check_backend, gpu, distinct),
        fallback="torch",
        problem=f"the attention backend '{{}}' cannot be used on {gpu.name}",
        outcome="Using '{}' instead.",
        is_required=name != "auto",
    )
    return backend or TorchBackend()


def has_flashinfer() -> bool:
    return importlib.util.find_spec("flashinfer") is not None


def check_backend(gpu: Gpu, shapes: Iterable[Shape], name: str) -> Backend:
    """Raises unless "flashinfer" or "triton" agrees with torch."""
    if name == "flashinfer" and (obstacle := flashinfer_obstacle()):
        raise KTransformersError(obstacle)
    if gpu.obstacle:
        raise KTransformersError(gpu.obstacle)
    from ktransformers.kernels.gpu.attention.flashinfer_backend import FlashInferBackend
    from ktransformers.kernels.gpu.attention.triton_backend import TritonBackend

    backend = FlashInferBackend() if name == "flashinfer" else TritonBackend()
    for shape in shapes:
        _check_decode(gpu, backend, shape)
        _check_prefill(gpu, backend, shape)
    return backend


def _candidates(name: str, shapes: list[Shape]) -> list[str]:
    """What to try ahead of torch."""
    if name != "auto":
        return [] if name == "torch" else [name]
    # No GPU has shown FlashInfer to be the faster, so it is passed over in silence if it is not ready to run.
    is_usable = any(map(flashinfer_serves, shapes)) and not flashinfer_obstacle()
    return ["flashinfer", "triton"] if is_usable else ["triton"]


def _check_decode(gpu: Gpu, backend: Backend, shape: Shape) -> None:
    kv_cache = _random(gpu, 3, BLOCK_SIZE, shape.kv_heads, shape.row_width)
    kv_cache[0, 5:].fill_(torch.nan)
    queries, sinks = _random(gpu, 2, shape.heads, shape.key_width), _sinks(gpu, shape)
    out, expected = (queries.new_zeros(2, shape.heads, shape.value_width) for _ in range(2))
    metadata = DecodeMetadata(gpu, rows=2, max_blocks=3)
    decoder, reference = backend.decoder(shape, metadata), TorchBackend().decoder(shape, metadata)

    metadata.fill([[0], [1]], [5, 1])
    decoder.plan()
    decoder(queries, kv_cache, out, sinks)
    reference(queries, kv_cache, expected, sinks)
    require_close("its decode", out, expected, _TOLERANCE)

    # The replay has what the capture did not: a padding row, and a context long enough to be split.
    replay = gpu.capture(lambda: decoder(queries, kv_cache, out, sinks))
    metadata.fill([[], [2, 1, 0]], [0, 2 * BLOCK_SIZE + 5])
    decoder.plan()
    replay()
    reference(queries, kv_cache, expected, sinks)
    require_close("its replayed decode", out, expected, _TOLERANCE)


def _check_prefill(gpu: Gpu, backend: Backend, shape: Shape) -> None:
    count, length = 9, 140
    kv_heads, widths, rope = shape.kv_heads, [shape.key_width, shape.value_width], 0
    if isinstance(shape, LatentShape):
        kv_heads, widths, rope = shape.heads, [min(shape.rank, _EXPANDED_WIDTH)] * 2, shape.rope
    queries = _random(gpu, count, shape.heads, widths[0] + rope)
    keys, values = _random(gpu, length, kv_heads, sum(widths)).split(widths, -1)
    shared_keys = _random(gpu, length, rope) if rope else None
    out, expected = (queries.new_zeros(count, shape.heads, widths[1]) for _ in range(2))
    for each, target in ((backend, out), (TorchBackend(), expected)):
        each.prefill(gpu, queries, keys, values, target, shape.scale, shape.window, _sinks(gpu, shape), shared_keys)
    require_close("its prefill", out, expected, _TOLERANCE)


def _random(gpu: Gpu, *sizes: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(sum(sizes))  # its own, to leave the user's seed alone
    return torch.randn(sizes, generator=generator, device="cpu").bfloat16().to(gpu.device)


def _sinks(gpu: Gpu, shape: Shape) -> torch.Tensor | None:
    return _random(gpu, shape.heads).float() + 3 if shape.has_sinks else None
