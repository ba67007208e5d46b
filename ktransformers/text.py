"""Turning a user's bytes into text."""

from pathlib import Path

from ktransformers.errors import KTransformersError


def decode_text(content: bytes, origin: object) -> str:
    """UTF-8, with or without a BOM, and with any kind of line ending. An error calls the content `origin`."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise KTransformersError(f"{origin} is not UTF-8 (line {line}: {error.reason}). Save it as UTF-8.") from None
    if "\0" in text:
        raise KTransformersError(f"{origin} is not text in UTF-8: it holds a null character. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    """The text of a file that the user has named. It must not be empty."""
    try:
        return non_empty(decode_text(path.expanduser().read_bytes(), path), path)
    except OSError as error:
        raise KTransformersError(f"cannot read {path}: {error.strerror}.") from error


def non_empty(text: str, origin: object) -> str:
    if not text.strip():
        raise KTransformersError(f"{origin} is empty.")
    return text
