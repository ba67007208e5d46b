"""An n-gram embedding's table. It has tens of gigabytes, of which a token needs a few rows, so it stays on disk."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ktransformers.errors import KTransformersError
from ktransformers.kernels.cpu import as_array, native
from ktransformers.weights.files import ModelFile
from ktransformers.weights.nvfp4 import Nvfp4Tensor
from ktransformers.weights.packed import TILE_COLUMNS, PackedMatrix
from ktransformers.weights.tensor import FileTensor, LazyTensor
from ktransformers.weights.types import FLOAT_TYPES, FP8, TYPES, Rows
from ktransformers.weights.views import Joined

TABLE_MODULE = ".ngram_embedding"  # the end of its module's key

_FP8 = TYPES["F8_E4M3"]
_SHARD = re.compile(r"shard_(\d+)\.weight")


class TableTensor(LazyTensor):
    """The shards' rows, one after another, times a scale. `read` gives them as they are stored, without the scale."""

    def __init__(self, shards: Sequence[FileTensor], scale: FileTensor | None) -> None:
        first = shards[0]
        for shard in shards:
            if shard.type.name not in TILE_COLUMNS and shard.type != _FP8:
                raise _error(shard, f"has the type {shard.type.name}, in which an n-gram table cannot be read")
            if shard.type != first.type:
                raise _error(shard, f"has the type {shard.type.name}, and {first.name} has {first.type.name}")
            if len(shard.shape) != 2:
                raise _error(shard, f"has the shape {list(shard.shape)}, and should be a matrix")
        self._joined = Joined(shards, dim=0)
        super().__init__(first.name, first.type, self._joined.shape)
        self.shards = shards
        self.scale = 1.0 if scale is None else _read_scale(scale)

    def read(self, start: int, stop: int) -> Rows:
        return self._joined.read(start, stop)

    def decode(self, start: int, stop: int) -> torch.Tensor:
        values = FP8.values(self.read(start, stop)) if self.type == _FP8 else super().decode(start, stop)
        return values if self.scale == 1 else values.float() * self.scale


class DiskTable:
    def __init__(self, cpu: native.Cpu, table: native.DiskTable) -> None:
        self.cpu = cpu
        self.native = table

    @classmethod
    def open(cls, cpu: native.Cpu, tensor: TableTensor) -> "DiskTable":
        files = {file: _open(file) for file in {shard.file for shard in tensor.shards}}
        shards = [native.TableShard(files[shard.file], shard.offset, shard.rows) for shard in tensor.shards]
        return cls(cpu, native.DiskTable(tensor.type.name, tensor.columns, shards, tensor.scale))

    @classmethod
    def in_memory(cls, matrix: PackedMatrix) -> "DiskTable":
        """For a model that came without files."""
        return cls(matrix.cpu, native.DiskTable(matrix.native))

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        """Those rows, as fp32 [*rows.shape, columns] in RAM."""
        return torch.from_numpy(self.cpu.read_rows(self.native, as_array(rows.cpu(), torch.int64)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "DiskTable":
        return self

    def __reduce__(self) -> Any:
        raise KTransformersError("an optimized model cannot be pickled. Load it from its weight files instead.")


def gguf_table(tensor: LazyTensor, scale: LazyTensor | None) -> TableTensor:
    if isinstance(tensor, Nvfp4Tensor):  # which has taken in its scale
        return gguf_table(tensor.blocks, tensor.outer)
    assert isinstance(tensor, FileTensor) and isinstance(scale, FileTensor | None)
    return TableTensor([tensor], scale)


def table_name(part: str) -> str:
    """Of the whole table that a tensor in safetensors belongs to, or else empty."""
    start, found, _ = part.partition(f"{TABLE_MODULE}.")
    return f"{start}{found}weight" if found else ""


def take_tables(stored: Mapping[str, FileTensor]) -> tuple[dict[str, TableTensor], dict[str, FileTensor]]:
    """The tables in safetensors, each as one `weight`, and all other tensors."""
    parts: dict[str, dict[str, FileTensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        parts[table_name(name)][name] = tensor
    others = parts.pop("", {})
    return {name: _join(name.removesuffix("weight"), found) for name, found in parts.items()}, others


def _join(prefix: str, stored: Mapping[str, FileTensor]) -> TableTensor:
    parts, beside = {name.removeprefix(prefix): each for name, each in stored.items()}, next(iter(stored.values()))
    count = max((int(shard[1]) + 1 for shard in map(_SHARD.fullmatch, parts) if shard), default=0)
    shards = []
    for name in (f"shard_{number}.weight" for number in range(count)) if count else ["weight"]:
        if name not in parts:
            raise _error(beside, f"cannot be read without {prefix}{name}, which is missing")
        shards.append(parts.pop(name))
    scale = parts.pop("weight_scale", None)
    for part in parts.values():
        raise _error(part, "cannot be read. An n-gram table must be floats, or FP8 with one weight_scale")
    if shards[0].type == _FP8 and scale is None:
        raise _error(shards[0], f"cannot be read without {prefix}weight_scale, which is missing")
    return TableTensor(shards, scale)


def _read_scale(tensor: FileTensor) -> float:
    if tensor.type.name not in FLOAT_TYPES or tensor.rows * tensor.columns != 1:
        raise _error(tensor, f"is {tensor.type.name} of the shape {list(tensor.shape)}, and should be a single float")
    if not 0 < (scale := tensor.peek().item()) < math.inf:
        raise _error(tensor, f"is corrupt: it holds the scale {scale:g}")
    return scale


def _open(file: ModelFile) -> native.TableFile:
    try:
        with file.on_disk() as stream:
            return native.TableFile(os.fsencode(file.fetch()), stream.fileno())
    except OSError as error:
        raise KTransformersError(f"cannot read {file}: {error.strerror}") from error


def _error(tensor: FileTensor, problem: str) -> KTransformersError:
    return KTransformersError(f"{tensor.file}: {tensor.name} {problem}.")
