"""The safetensors shards, and the output folder. Files wait in a subfolder until all of them are complete."""

import fcntl
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch

from ktransformers.convert.tensors import Weight
from ktransformers.errors import KTransformersError, first_line, format_bytes
from ktransformers.weights.types import type_of

Progress = Callable[[int], None]  # called with each number of bytes that has been written

_MAX_SHARD_BYTES = 4 * 10**9  # what an interruption can cost
_STAGING = "unfinished"
_LOCK = "job"  # holds the fingerprint of the source and the options, and is locked while a conversion runs
_ALL_DONE = "all-done"  # from here on, files may have been moved out


class Shard:
    def __init__(self, weights: list[Weight]) -> None:
        self.weights = weights
        layout = {name: form for weight in weights for name, form in weight.layout().items()}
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

    def __len__(self) -> int:
        return len(self._header) + self.data_bytes

    def write(self, stream: IO[bytes], progress: Progress) -> None:
        progress(stream.write(self._header))
        cursors = {name: len(self._header) + offset for name, offset in self.offsets.items()}
        for weight in self.weights:
            for name, rows in weight.pieces():
                stream.seek(cursors[name])
                written = stream.write(rows.contiguous().flatten().view(torch.uint8).numpy().data)
                cursors[name] += written
                progress(written)


def make_shards(weights_by_file: Iterable[Iterable[Weight]]) -> dict[str, Shard]:
    """By file name: one for each file of the source, or more if that would be too large."""
    groups: list[list[Weight]] = []
    for weights in weights_by_file:
        room = 0
        for weight in weights:
            size = sum(_bytes(*form) for form in weight.layout().values())
            if size >= room:
                groups.append([])
                room = _MAX_SHARD_BYTES
            groups[-1].append(weight)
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


class OutputFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._staging = folder / _STAGING

    def check_usable(self) -> None:
        with self._explaining_errors():
            if os.path.lexists(self.folder) and not self.folder.is_dir():
                raise KTransformersError(f"{self.folder} exists and is not a folder.")
            if self.folder.is_dir() and not (self._staging / _ALL_DONE).exists():
                ours = [_STAGING] if (self._staging / _LOCK).exists() or _is_empty_folder(self._staging) else []
                if others := sorted(set(os.listdir(self.folder)) - {"lost+found", *ours}):
                    raise KTransformersError(f"{self.folder} is not empty: it holds {others[0]}. Name a new folder.")

    def fill(self, files: Mapping[str, Shard | bytes], fingerprint: str, progress: Progress) -> None:
        """Writes the files that an earlier run has not. They appear in the given order."""
        with self._explaining_errors(), self._claimed(fingerprint):
            if not (self._staging / _ALL_DONE).exists():
                missing = {name: file for name, file in files.items() if not self._has(name, len(file))}
                progress(sum(len(file) for name, file in files.items() if name not in missing))
                self._check_space(sum(len(file) for file in missing.values()))
                for name, file in missing.items():
                    self._write(name, file, progress)
                self.check_usable()
                (self._staging / _ALL_DONE).touch()
            for name in files:
                self._publish(name)
            shutil.rmtree(self._staging, ignore_errors=True)  # NFS keeps a trace of the file that we hold open

    @contextmanager
    def _claimed(self, fingerprint: str) -> Iterator[None]:
        self._staging.mkdir(parents=True, exist_ok=True)
        with (self._staging / _LOCK).open("a+") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise KTransformersError(f"another conversion is writing to {self.folder}.") from None
            lock.seek(0)
            if lock.read() != fingerprint:
                if any(self._staging.glob("*done")):
                    raise KTransformersError(
                        f"{self.folder} holds an unfinished conversion, from other files or with other options. "
                        "Repeat that command to finish it, or delete the folder."
                    )
                lock.truncate(0)
                lock.write(fingerprint)
                _flush(lock)
            self._part.unlink(missing_ok=True)  # of a run that was killed
            try:
                yield
            finally:
                self._part.unlink(missing_ok=True)

    @property
    def _part(self) -> Path:
        return self._staging / "part"

    def _done(self, name: str) -> Path:
        return self._staging / f"{name.replace('/', '--')}.done"

    def _has(self, name: str, size: int) -> bool:
        return self._done(name).exists() and self._done(name).stat().st_size == size

    def _check_space(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise KTransformersError(
                f"the conversion needs {format_bytes(needed)} more in {self.folder}, and {format_bytes(free)} is free."
            )

    def _write(self, name: str, file: Shard | bytes, progress: Progress) -> None:
        with self._part.open("xb") as stream:
            if isinstance(file, Shard):
                file.write(stream, progress)
            else:
                progress(stream.write(file))
            _flush(stream)
        self._part.rename(self._done(name))

    def _publish(self, name: str) -> None:
        done, path = self._done(name), self.folder / name
        if not os.path.lexists(path):
            path.parent.mkdir(exist_ok=True)
            done.rename(path)
        elif done.exists():
            raise KTransformersError(f"{path} is in the way. Move it, and repeat the command.")

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = " When that is fixed, the same command resumes." if os.path.exists(self._staging) else ""
            raise KTransformersError(
                f"cannot write to {self.folder}: {error.strerror or first_line(error)}.{advice}"
            ) from error


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _flush(stream: IO[str] | IO[bytes]) -> None:
    stream.flush()
    os.fsync(stream.fileno())
