"""NVFP4's outer scales. Files keep them apart from the blocks, and here each row gets a copy of its matrix's."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from ktransformers.errors import KTransformersError
from ktransformers.weights.files import ModelFile
from ktransformers.weights.tensor import FileTensor, LazyTensor
from ktransformers.weights.types import FLOAT_TYPES, NVFP4_TYPES, Rows, RowScaledType

SPAN_COLUMNS = 16  # that share an E4M3 scale

# How llama.cpp may quantize activations and the KV cache. We keep both at a higher precision.
_GGUF_ACTIVATION_SUFFIXES = (".input_scale", ".k_scale", ".v_scale")


class Nvfp4Tensor(LazyTensor):
    """`outer` has one scale for all of `blocks`, or one for each of its matrices. Without it, the scale is 1."""

    type: RowScaledType

    def __init__(self, blocks: LazyTensor, outer: FileTensor | None, is_reciprocal: bool = False) -> None:
        super().__init__(blocks.name, NVFP4_TYPES[blocks.type.name], blocks.shape)
        self.outer = outer
        self.blocks = blocks
        self._is_reciprocal = is_reciprocal
        if outer is None:
            return
        if outer.type.name not in FLOAT_TYPES:
            raise _error(outer, f"has the type {outer.type.name}, and should have {' or '.join(FLOAT_TYPES)}")
        if _without_ones(outer.shape) not in ((), _without_ones(self.shape[:-2])):
            raise _error(
                outer,
                f"has the shape {list(outer.shape)}, and should hold one scale for each matrix of {self.name}, "
                f"which is {list(self.shape)}",
            )

    def read(self, start: int, stop: int) -> Rows:
        blocks = self.blocks.read(start, stop)
        scales = blocks.reshape(-1, self.type.block_bytes)[:, : self.type.block_columns // SPAN_COLUMNS]
        if (scales & 0x7F == 0x7F).any():
            raise KTransformersError(f"{self.name} is corrupt: the scale of one of its blocks is NaN.")
        return self.type.join(self._factors[np.arange(start, stop) * len(self._factors) // self.rows], blocks)

    @cached_property
    def _factors(self) -> NDArray[np.float32]:
        return self.decode_outer(self.outer.read(0, self.outer.rows)) if self.outer else np.ones(1, np.float32)

    def decode_outer(self, stored: Rows) -> NDArray[np.float32]:
        """What each matrix is multiplied by."""
        assert self.outer is not None
        values = self.outer.type.decode(stored).float().flatten()
        factors = 1 / values if self._is_reciprocal else values
        if not (is_finite := torch.isfinite(factors)).all():
            raise _error(self.outer, f"is corrupt: it holds the scale {values[~is_finite][0].item():g}")
        return factors.numpy()


def check_outer_scales(tensors: Iterable[LazyTensor]) -> None:
    """Reads them as a header is read, so that a NaN shows before loading. A file on the hub is not asked for them."""
    by_file: dict[ModelFile, list[tuple[Nvfp4Tensor, FileTensor]]] = defaultdict(list)
    for tensor in tensors:
        if isinstance(tensor, Nvfp4Tensor) and tensor.outer:
            by_file[tensor.outer.file].append((tensor, tensor.outer))
    for file in (file for file in by_file if file.is_on_disk):
        with file.open() as (stream, _):  # once, since it may hold thousands
            for tensor, outer in by_file[file]:
                stream.seek(outer.offset)
                tensor.decode_outer(np.frombuffer(bytearray(stream.read(outer.nbytes)), np.uint8)[None])


def join_gguf_scales(stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Each NVFP4 `X.weight` takes in its `X.scale`. Beside other types, that name has other meanings and stays."""
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(_GGUF_ACTIVATION_SUFFIXES)}
    for name in [name for name, tensor in tensors.items() if tensor.type.name == "NVFP4"]:
        outer = tensors.pop(f"{name.removesuffix('.weight')}.scale", None)
        assert outer is None or isinstance(outer, FileTensor)
        tensors[name] = Nvfp4Tensor(stored[name], outer)
    check_outer_scales(tensors.values())
    return tensors


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _error(outer: FileTensor, problem: str) -> KTransformersError:
    return KTransformersError(f"{outer.file}: {outer.name} {problem}.")
