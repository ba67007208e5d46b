"""Picks the attention backend. Triton and FlashInfer are imported only when they are tried."""

import importlib.util
from collections.abc import Iterable

from ktransformers.errors import KTransformersError, first_line, unknown_name, warn
from ktransformers.kernels.gpu.attention.base import Backend, LatentShape, Shape, flashinfer_serves
from ktransformers.kernels.gpu.attention.comparison import compare_with_torch
from ktransformers.kernels.gpu.attention.torch_backend import TorchBackend
from ktransformers.kernels.gpu.device import Gpu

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
