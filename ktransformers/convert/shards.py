"""What becomes of each source tensor, and the safetensors shards that the results are written to."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO

import torch

from ktransformers.errors import KTransformersError
from ktransformers.weights.tensor import LazyTensor, row_chunks
from ktransformers.weights.types import type_of

_MAX_SHARD_BYTES = 4 * 10**9  # what an interruption can cost

_Layout = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # by name
_Pieces = Iterator[dict[str, torch.Tensor]]  # by name, the next rows of some tensors


@dataclass(frozen=True)
class QuantizationScheme:
    """Symmetric integers, with a scale for each group of columns."""

    bits: int
    group_size: int


@dataclass(frozen=True)
class CopiedEntry:
    name: str
    source: LazyTensor

    def layout(self) -> _Layout:
        return {self.name: (_dtype(self.source), self.source.shape)}

    def pieces(self) -> _Pieces:
        return ({self.name: rows} for rows in _finite_rows(self.source))


@dataclass(frozen=True)
class QuantizedEntry:
    """compressed-tensors' round-to-nearest, to the bit. That is why it computes in the weights' own type."""

    name: str  # ends in "weight"
    source: LazyTensor
    scheme: QuantizationScheme

    def layout(self) -> _Layout:
        *leading, columns = self.source.shape
        return {
            f"{self.name}_packed": (torch.int32, (*leading, columns * self.scheme.bits // 32)),
            f"{self.name}_scale": (_dtype(self.source), (*leading, columns // self.scheme.group_size)),
            f"{self.name}_shape": (torch.int64, (len(self.source.shape),)),
        }

    def pieces(self) -> _Pieces:
        yield {f"{self.name}_shape": torch.tensor(self.source.shape)}
        offset = 1 << (self.scheme.bits - 1)
        for rows in _finite_rows(self.source):
            groups = rows.unflatten(1, (-1, self.scheme.group_size))
            scales = groups.abs().amax(-1, keepdim=True) / (offset - 0.5)
            scales[scales == 0] = torch.finfo(scales.dtype).eps
            codes = (groups / scales).clamp_(-offset, offset - 1).round_().add_(offset).to(torch.uint8).flatten(1)
            if self.scheme.bits == 4:
                codes = codes[:, 0::2] | codes[:, 1::2] << 4
            yield {f"{self.name}_packed": codes, f"{self.name}_scale": scales}


Entry = CopiedEntry | QuantizedEntry


def _dtype(tensor: LazyTensor) -> torch.dtype:
    """FP8 models compute in bf16."""
    return tensor.type.dtype or torch.bfloat16


def _finite_rows(tensor: LazyTensor) -> Iterator[torch.Tensor]:
    for start, stop in row_chunks(tensor.rows, tensor.columns):
        rows = tensor.decode(start, stop).to(_dtype(tensor))
        if rows.is_floating_point() and not torch.stack(rows.aminmax()).isfinite().all():
            raise KTransformersError(
                f"{tensor.name} holds a NaN or an infinity. Compare the file's checksum with its source."
            )
        yield rows


class Shard:
    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        layout = {name: form for entry in entries for name, form in entry.layout().items()}
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self.offsets: dict[str, int] = {}
        self.data_bytes = 0
        for name in sorted(layout, key=lambda name: -layout[name][0].itemsize):  # so that each is aligned
            dtype, shape = layout[name]
            start, self.data_bytes = self.data_bytes, self.data_bytes + _bytes(dtype, shape)
            self.offsets[name] = start
            header[name] = {"dtype": type_of(dtype).name, "shape": shape, "data_offsets": [start, self.data_bytes]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self.size = len(self._header) + self.data_bytes

    def write(self, stream: IO[bytes], progress: Callable[[int], None]) -> None:
        progress(stream.write(self._header))
        cursors = {name: len(self._header) + offset for name, offset in self.offsets.items()}
        for entry in self.entries:
            for piece in entry.pieces():
                for name, rows in piece.items():
                    stream.seek(cursors[name])
                    written = stream.write(rows.contiguous().flatten().view(torch.uint8).numpy().data)
                    cursors[name] += written
                    progress(written)


def make_shards(entries_by_file: Iterable[list[Entry]]) -> dict[str, Shard]:
    """By file name: one for each file of the source, or more if that would be too large."""
    groups: list[list[Entry]] = []
    for entries in entries_by_file:
        room = 0
        for entry in entries:
            size = sum(_bytes(*form) for form in entry.layout().values())
            if size >= room:
                groups.append([])
                room = _MAX_SHARD_BYTES
            groups[-1].append(entry)
            room -= size
    if len(groups) == 1:
        return {"model.safetensors": Shard(groups[0])}
    return {
        f"model-{number:05}-of-{len(groups):05}.safetensors": Shard(group) for number, group in enumerate(groups, 1)
    }


def index_of(shards: dict[str, Shard]) -> dict[str, object]:
    return {
        "metadata": {"total_size": sum(shard.data_bytes for shard in shards.values())},
        "weight_map": dict(sorted((name, file) for file, shard in shards.items() for name in shard.offsets)),
    }


def _bytes(dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    return dtype.itemsize * math.prod(shape)
