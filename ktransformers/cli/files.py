"""The text files that commands read and write."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ktransformers.errors import KTransformersError
from ktransformers.text import decode_text


def read_text(path: Path) -> str:
    try:
        return decode_text(path.expanduser().read_bytes(), path)
    except OSError as error:
        raise KTransformersError(f"cannot read {path}: {error.strerror}.") from error


def check_text(text: str, origin: object) -> str:
    if not text.strip():
        raise KTransformersError(f"{origin} is empty.")
    return text


class OutputFile:
    """A file that is written atomically. Create it before the work, so that a bad path fails at once."""

    def __init__(self, path: Path) -> None:
        self._name = path
        self._path = Path(os.path.realpath(path.expanduser()))  # write through a symlink, not over it
        with self._explaining_errors():
            if self._path.exists():
                if not self._path.is_file():
                    raise KTransformersError(f"cannot write {path}: it exists, and is not a plain file.")
                self._path.open("ab").close()
            tempfile.TemporaryFile(dir=self._path.parent).close()

    def is_at(self, path: str) -> bool:
        return str(self._path) == os.path.realpath(os.path.expanduser(path))

    def write(self, text: str) -> None:
        part = self._path.with_name(f".{secrets.token_hex(8)}.part")
        with self._explaining_errors():
            try:
                with part.open("x", encoding="utf-8") as file:
                    file.write(text)
                    file.flush()
                    os.fsync(file.fileno())
                part.replace(self._path)
            finally:
                part.unlink(missing_ok=True)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise KTransformersError(f"cannot write {self._name}: {error.strerror}.") from error
