"""A model's files. Each is read as it was when first seen, or not at all."""

import glob
import json
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import huggingface_hub as hub

from ktransformers.errors import KTransformersError, first_line
from ktransformers.text import decode_text

Source = str | os.PathLike[str]  # a path, or a hub id


@dataclass(frozen=True)
class Stamp:
    """What shows that a file has changed, without reading it."""

    size: int
    modified: int
    changed: int  # ctime, which `cp -p` and `rsync -t` cannot set back
    inode: int = field(compare=False)

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    def matches(self, descriptor: int) -> bool:
        now = Stamp.of(os.fstat(descriptor))
        # FUSE, which has no fsid, may give a file a new inode number whenever the kernel has forgotten it.
        return now == self and (now.inode == self.inode or not os.fstatvfs(descriptor).f_fsid)


class ModelFile(ABC):
    name: str  # inside its repository
    repository: "Repository"

    @abstractmethod
    def fetch(self) -> Path:
        """The whole file on disk."""

    @property
    def is_on_disk(self) -> bool:
        return (self.repository.path / self.name).is_file()

    def aliases(self) -> Iterator["ModelFile"]:
        """The file itself, and then each step of the way if it is a symbolic link."""
        yield self

    @contextmanager
    def on_disk(self) -> Iterator[BufferedReader]:
        """The whole file. It raises, at the latest after reading, if the file has changed since it was first seen."""
        path = self.fetch()
        with path.open("rb") as stream:
            stamp = self.repository.stamps.setdefault(path, Stamp.of(os.fstat(stream.fileno())))
            try:
                yield stream
            finally:  # also in place of the error that another file's bytes have caused
                if not stamp.matches(stream.fileno()):
                    raise KTransformersError(
                        f"{self} has been changed or replaced since the model was opened. Start again when nothing "
                        "is writing to it."
                    )

    def stamp(self) -> Stamp:
        """Raises if the file is no longer the one that was first seen."""
        with self._explaining_os_errors(), self.on_disk():
            return self.repository.stamps[self.fetch()]

    def version(self) -> str:
        """Tells its content from that of a later run, without reading it."""
        stamp = self.stamp()
        return f"{stamp.size} {stamp.modified} {stamp.changed}"

    def _open(self) -> AbstractContextManager[IO[bytes]]:
        return self.on_disk()

    @contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], int]]:
        """The stream and its size, for reading the header."""
        with self._explaining_os_errors(), self._open() as stream:
            size = stream.seek(0, os.SEEK_END)
            stream.seek(0)
            self._refuse_placeholder(stream.read(64))
            stream.seek(0)
            yield stream, size

    @contextmanager
    def _explaining_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise KTransformersError(f"cannot read {self}: {error.strerror or first_line(error)}") from error

    def read_bytes(self) -> bytes:
        self.fetch()  # into the cache, for working offline
        with self.open() as (stream, _):
            return stream.read()

    def read_text(self) -> str:
        return decode_text(self.read_bytes(), self)

    def read_json(self) -> dict[str, Any]:
        try:
            content = json.loads(self.read_bytes())  # from bytes, json skips a BOM
        except (ValueError, RecursionError) as error:
            raise KTransformersError(f"{self} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise KTransformersError(f"{self} does not hold a JSON object.")
        return content

    def _refuse_placeholder(self, start: bytes) -> None:
        if not start:
            raise KTransformersError(f"{self} is empty. Download it again.")
        if start.startswith(b"version https://git-lfs"):
            raise KTransformersError(f"{self} is a git-lfs pointer, not the file itself. Run `git lfs pull`.")
        if start.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
            raise KTransformersError(f"{self} is an HTML page, not a model file. Download it from the file's raw link.")


class Repository(ABC):
    commit: str | None = None  # on the hub
    is_offline = False  # if so, `names` are only those in the hub's cache

    def __init__(self, location: str, path: Path, stamps: dict[Path, Stamp] | None = None) -> None:
        self.location = location  # a path or a hub id
        self.path = path  # the folder that its files are fetched to
        self.stamps = {} if stamps is None else stamps  # of its files, as they were first seen

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The files' paths inside the repository."""

    @property
    def nested_names(self) -> list[str]:
        """With those in subfolders, where listing them is a step of its own."""
        return self.names

    @abstractmethod
    def file(self, name: str) -> ModelFile: ...

    def find(self, name: str) -> ModelFile | None:
        """The file with this name, in any letter case."""
        matches = [candidate for candidate in self.names if candidate.lower() == name.lower()]
        return self.file(name if name in matches else matches[0]) if matches else None

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return file.read_json() if (file := self.find(name)) else {}

    @contextmanager
    def as_folder(self, files: Sequence[ModelFile]) -> Iterator[str]:
        """For a library that opens these files itself. Afterwards it raises if one of them has changed."""
        for file in files:
            file.stamp()
        yield str(self.path)
        for file in files:
            file.stamp()

    def __str__(self) -> str:
        return self.location


class Folder(Repository):
    """Listing stamps every file at once, so that the config and the tokenizer go with the weights."""

    def __init__(self, path: Path, stamps: dict[Path, Stamp] | None = None) -> None:
        super().__init__(str(path), path, stamps)

    @cached_property
    def names(self) -> list[str]:
        try:
            return self._files_among(os.listdir(self.path))
        except OSError as error:
            raise KTransformersError(f"cannot list {self}: {error.strerror}") from error

    @cached_property
    def nested_names(self) -> list[str]:
        # One level, since the folder may be a whole home. glob skips what is hidden or cannot be listed.
        return self.names + self._files_among(glob.glob("*/*", root_dir=self.path))

    def file(self, name: str) -> ModelFile:
        path = self.path / name
        return LocalFile(path, self if path.parent == self.path else Folder(path.parent, self.stamps))

    def _files_among(self, names: Iterable[str]) -> list[str]:
        files = []
        for name in sorted(names):
            with suppress(OSError):  # such as a broken link, which is explained if it is ever read
                if stat.S_ISDIR((status := (self.path / name).stat()).st_mode):
                    continue
                self.stamps.setdefault(self.path / name, Stamp.of(status))
            files.append(name)
        return files


class LocalFile(ModelFile):
    def __init__(self, path: Path, folder: Folder | None = None) -> None:
        self.path = path
        self.name = path.name
        self.repository = folder or Folder(path.parent)

    def fetch(self) -> Path:
        return self.path

    def aliases(self) -> Iterator[ModelFile]:
        yield self
        if self.path.is_symlink():
            target = self.path.parent / self.path.readlink()
            yield from LocalFile(target, Folder(target.parent, self.repository.stamps)).aliases()

    def __str__(self) -> str:
        return str(self.path)


def looks_like_hub_id(text: str) -> bool:
    """`owner/name` may have a `:tag`."""
    name, _, tag = text.partition(":")
    try:
        hub.utils.validate_repo_id(name if tag and "/" in name else text)
    except ValueError:
        return False
    return not name.lower().endswith((".gguf", ".safetensors"))
