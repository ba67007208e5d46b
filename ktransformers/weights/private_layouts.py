"""Weights that KTransformers converted for its own kernels, so that a refusal can name them."""

import re
from collections.abc import Iterable
from pathlib import Path

from ktransformers.errors import KTransformersError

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


def refuse_private_tensors(names: Iterable[str], origin: object) -> None:
    for name in names:
        for pattern, problem in _TENSORS.items():
            if pattern.fullmatch(name):
                raise KTransformersError(f"{origin} {problem}")


def refuse_private_folder(folder: Path) -> None:
    """What their converter leaves if it is told not to merge its files."""
    has_model = any(folder.glob("*.safetensors")) or any(folder.glob("*.gguf"))
    if not has_model and any(folder.glob("_layer_*/_numa_*/*.kt")):
        raise KTransformersError(f"{folder} {_AMX}")
