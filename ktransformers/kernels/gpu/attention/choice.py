"""Picks the attention backend. Triton and FlashInfer are imported only when they are tried."""

import importlib.util
from collections.abc import Iterable

import torch

from ktransformers.errors import KTransformersError, first_line, unknown_name, warn
from ktransformers.kernels.gpu.attention.base import (
    BLOCK_SIZE,
    Backend,
    DecodeMetadata,
    LatentShape,
    Shape,
    flashinfer_serves,
)
from ktransformers.kernels.gpu.attention.torch_backend import TorchBackend
from ktransformers.kernels.gpu.device import Gpu

TOLERANCE = 0.02  # of the output's norm, where rounding to bf16 costs about 0.003
EXPANDED_WIDTH = 128  # of most MLA heads, so that the kernel compiled here is the one used later


def compare_with_torch(gpu: Gpu, backend: Backend, shape: Shape) -> None:
    _compare_decode(gpu, backend, shape)
    _compare_prefill(gpu, backend, shape)


def _compare_decode(gpu: Gpu, backend: Backend, shape: Shape) -> None:
    pages = _random(gpu, 3, BLOCK_SIZE, shape.kv_heads, shape.row_width)
    pages[0, 5:].fill_(torch.nan)
    queries, sinks = _random(gpu, 2, shape.heads, shape.key_width), _sinks(gpu, shape)
    out, expected = (queries.new_zeros(2, shape.heads, shape.value_width) for _ in range(2))
    batch = DecodeMetadata(gpu, rows=2, max_pages=3)
    decoder, reference = backend.decoder(shape, batch), TorchBackend().decoder(shape, batch)

    batch.fill([[0], [1]], [5, 1])
    decoder.plan()
    decoder(queries, pages, out, sinks)
    reference(queries, pages, expected, sinks)
    _require_agreement("decode", out, expected)

    # The replay has what the capture did not: a padding row, and a context long enough to be split.
    replay = gpu.capture(lambda: decoder(queries, pages, out, sinks))
    batch.fill([[], [2, 1, 0]], [0, 2 * BLOCK_SIZE + 5])
    decoder.plan()
    replay()
    reference(queries, pages, expected, sinks)
    _require_agreement("replayed decode", out, expected)


def _compare_prefill(gpu: Gpu, backend: Backend, shape: Shape) -> None:
    count, length = 9, 140
    kv_heads, width, shared_keys = shape.kv_heads, shape.value_width, None
    if isinstance(shape, LatentShape):
        kv_heads, width, shared_keys = shape.heads, min(width, EXPANDED_WIDTH), _random(gpu, length, shape.rope)
    queries = _random(gpu, count, shape.heads, width + shape.key_width - shape.value_width)
    keys, values = _random(gpu, length, kv_heads, 2 * width).split(width, -1)
    out, expected = (queries.new_zeros(count, shape.heads, width) for _ in range(2))
    for each, target in ((backend, out), (TorchBackend(), expected)):
        each.prefill(gpu, queries, keys, values, target, shape.scale, shape.window, _sinks(gpu, shape), shared_keys)
    _require_agreement("prefill", out, expected)


def _random(gpu: Gpu, *sizes: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(sum(sizes))  # its own, to leave the user's seed alone
    return torch.randn(sizes, generator=generator, device="cpu").bfloat16().to(gpu.device)


def _sinks(gpu: Gpu, shape: Shape) -> torch.Tensor | None:
    return _random(gpu, shape.heads).float() + 3 if shape.has_sinks else None


def _require_agreement(step: str, out: torch.Tensor, expected: torch.Tensor) -> None:
    out, expected = out.cpu().float(), expected.cpu().float()
    error = float((out - expected).norm() / expected.norm())
    if not error <= TOLERANCE:
        raise KTransformersError(f"its {step} differs from torch's by {error:.1%}")


BACKENDS = ("auto", "flashinfer", "triton", "torch")


def choose_backend(gpu: Gpu, name: str, shapes: Iterable[Shape]) -> Backend:
    """The backend called `name`, or for "auto" the first that works, once it has agreed with torch on `shapes`."""
    if name not in BACKENDS:
        raise KTransformersError(unknown_name("attention backend", name, BACKENDS))
    distinct = list(dict.fromkeys(shapes))
    backend: Backend = TorchBackend()
    failures = []
    for candidate in _candidates(name, distinct):
        try:
            backend = _checked(gpu, candidate, distinct)
            break
        except Exception as error:  # compilers and drivers raise all kinds
            failures.append(f"the attention backend {candidate!r} cannot be used on {gpu.name}: {first_line(error)}")
            if name != "auto":
                raise KTransformersError(failures[0]) from error
    if failures:
        warn(f"{'; '.join(failures)}. Using {backend.name!r} instead.")
    return backend


def _candidates(name: str, shapes: list[Shape]) -> list[str]:
    """What to try ahead of torch."""
    if name != "auto":
        return [] if name == "torch" else [name]
    served = [shape for shape in shapes if flashinfer_serves(shape)]
    if served and (_has_flashinfer() or any(map(_is_worth_installing_flashinfer_for, served))):
        return ["flashinfer", "triton"]
    return ["triton"]


def _is_worth_installing_flashinfer_for(shape: Shape) -> bool:
    """Whether its absence deserves a warning."""
    return isinstance(shape, LatentShape)


def _has_flashinfer() -> bool:
    return importlib.util.find_spec("flashinfer") is not None


def _checked(gpu: Gpu, name: str, shapes: list[Shape]) -> Backend:
    if name == "flashinfer" and not _has_flashinfer():
        raise KTransformersError("FlashInfer is not installed (pip install 'ktransformers[flashinfer]')")
    if gpu.obstacle:
        raise KTransformersError(gpu.obstacle)
    from ktransformers.kernels.gpu.attention.flashinfer_backend import FlashInferBackend
    from ktransformers.kernels.gpu.attention.triton_backend import TritonBackend

    backend = FlashInferBackend() if name == "flashinfer" else TritonBackend()
    for shape in shapes:
        compare_with_torch(gpu, backend, shape)
    return backend
