"""Safetensors files, written a few megabytes at a time: their header is known beforehand."""

import json
import math
from collections.abc import Callable, Iterable
from typing import IO

import torch

from ktransformers.convert.entries import Entry
from ktransformers.weights.types import type_of

_MAX_SHARD_BYTES = 4 * 10**9  # what an interruption can cost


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
