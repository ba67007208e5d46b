"""A model's files, in a folder or on the Hugging Face hub. Reading a header downloads no weights."""

import glob
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import huggingface_hub as hub

from ktransformers.errors import KTransformersError, first_line
from ktransformers.weights.private_layouts import refuse_private_folder

Source = str | os.PathLike[str]


class ModelFile(ABC):
    name: str  # inside its repository
    repository: "Repository"

    @abstractmethod
    def fetch(self) -> Path:
        """The whole file on disk."""

    def aliases(self) -> Iterator["ModelFile"]:
        """The file itself, and then each step of the way if it is a symbolic link."""
        yield self

    def _open(self) -> IO[bytes]:
        return self.fetch().open("rb")

    @contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], int]]:
        """The stream and its size, for reading the header."""
        try:
            with self._open() as stream:
                size = stream.seek(0, os.SEEK_END)
                stream.seek(0)
                self._refuse_placeholder(stream.read(64))
                stream.seek(0)
                yield stream, size
        except OSError as error:
            raise KTransformersError(f"cannot read {self}: {error.strerror or first_line(error)}") from error

    def read_bytes(self) -> bytes:
        self.fetch()  # into the cache, for working offline
        with self.open() as (stream, _):
            return stream.read()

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
    location: str  # what transformers' from_pretrained takes
    is_offline = False  # if so, `names` are only those in the hub's cache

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

    def __str__(self) -> str:
        return self.location


class Folder(Repository):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.location = str(path)

    @cached_property
    def names(self) -> list[str]:
        try:
            return sorted(entry.name for entry in self.path.iterdir() if not os.path.isdir(entry))
        except OSError as error:
            raise KTransformersError(f"cannot list {self}: {error.strerror}") from error

    @cached_property
    def nested_names(self) -> list[str]:
        # One level, since the folder may be a whole home. glob passes over what is hidden or cannot be listed.
        nested = [Path(name) for name in glob.glob("*/*", root_dir=self.path)]
        return self.names + sorted(name.as_posix() for name in nested if not os.path.isdir(self.path / name))

    def file(self, name: str) -> ModelFile:
        return LocalFile(self.path / name)


class LocalFile(ModelFile):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.repository = Folder(path.parent)

    def fetch(self) -> Path:
        return self.path

    def aliases(self) -> Iterator[ModelFile]:
        yield self
        if self.path.is_symlink():
            yield from LocalFile(self.path.parent / self.path.readlink()).aliases()

    def __str__(self) -> str:
        return str(self.path)


class HubRepository(Repository):
    def __init__(self, repo_id: str) -> None:
        self.location = repo_id

    @cached_property
    def names(self) -> list[str]:
        try:
            return sorted(hub.list_repo_files(self.location))
        except Exception as error:  # the hub client has no root for its own and its transport's errors
            if cached := self._cached_names():
                self.is_offline = True
                return cached
            raise KTransformersError(
                f"{self.location!r} is neither a path on this machine nor a hub model that can be reached "
                f"({first_line(error)})"
            ) from error

    def file(self, name: str) -> ModelFile:
        return HubFile(self, name)

    def _cached_names(self) -> list[str]:
        try:
            snapshot = Path(hub.snapshot_download(self.location, local_files_only=True, allow_patterns=[]))
        except (OSError, ValueError):
            return []
        return sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())


class HubFile(ModelFile):
    def __init__(self, repository: HubRepository, name: str) -> None:
        self.repository = repository
        self.name = name
        cached = hub.try_to_load_from_cache(repository.location, name)
        self._path = Path(cached) if isinstance(cached, str) else None

    def fetch(self) -> Path:
        if self._path is None:
            try:
                self._path = Path(hub.hf_hub_download(self.repository.location, self.name))
            except Exception as error:
                raise KTransformersError(f"cannot download {self}: {first_line(error)}") from error
        return self._path

    def _open(self) -> IO[bytes]:
        if self._path is not None:
            return super()._open()
        return hub.HfFileSystem().open(str(self), "rb", block_size=1 << 20)

    def __str__(self) -> str:
        return f"{self.repository}/{self.name}"


def locate(source: Source) -> ModelFile | Repository:
    """A local path wins over a hub id of the same spelling."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise KTransformersError(f"expected a path or a hub id, not {source!r}.")
    path = Path(os.path.expanduser(source))  # os.path, because Path's methods raise on odd names
    if os.path.isdir(path):
        refuse_private_folder(path)
        return Folder(path)
    if os.path.isfile(path):
        return LocalFile(path)
    if os.path.islink(path):
        raise KTransformersError(f"{path} is a link to {os.readlink(path)}, which leads to no file or folder.")
    if isinstance(source, str) and looks_like_hub_id(source):
        return HubRepository(source)
    raise KTransformersError(f"{os.fspath(source)}: no such file or folder.")


def looks_like_hub_id(text: str) -> bool:
    """`owner/name` may have a `:tag`."""
    name, _, tag = text.partition(":")
    try:
        hub.utils.validate_repo_id(name if tag and "/" in name else text)
    except ValueError:
        return False
    return not name.lower().endswith((".gguf", ".safetensors"))
