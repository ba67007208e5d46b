"""Weights that KTransformers converted for its own kernels. They fail to load like any others, and here we say why."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ktransformers.errors import KTransformersError
from ktransformers.weights.sources import ModelSource

_AMX = (
    "holds experts in KTransformers' private AMX layout, which cannot be read. Point at the original checkpoint, "
    "which runs as it is, or at what `ktransformers convert` makes of that."
)
_MERGED = (
    "holds KTransformers' private merge of safetensors and GGUF, which cannot be read. Point at the original "
    "checkpoint, and give the GGUF as expert_weights."
)
_TENSORS = {
    re.compile(r"blk\.\d+\.ffn_\w+_exps\.\d+\.(numa\.\d+\.)?(weight|scale)"): _AMX,
    re.compile(r"blk\.\d+\.ffn_\w+_exps\.ggml_type"): _MERGED,
}


@contextmanager
def explaining_private_layouts(*sources: object) -> Iterator[None]:
    """Replaces an error if one of the sources is in such a layout. It reads no file."""
    try:
        yield
    except KTransformersError:
        for source in sources:
            if isinstance(source, ModelSource) and (problem := _problem(source)):
                raise KTransformersError(f"{source.repository} {problem}") from None
        raise


def _problem(source: ModelSource) -> str | None:
    if source.headers:
        names = (name for stored in source.headers.values() for name in stored.tensors)
        return next((_TENSORS[pattern] for name in names for pattern in _TENSORS if pattern.fullmatch(name)), None)
    # What their converter leaves if it is told not to merge its files.
    folder = source.repository.path
    has_model = any(folder.glob("*.safetensors")) or any(folder.glob("*.gguf"))
    return _AMX if not has_model and any(folder.glob("_layer_*/_numa_*/*.kt")) else None
