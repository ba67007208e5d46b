"""Writing text that came from a file or a model, so that a terminal shows it and does not obey it."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out control characters, other than tabs and newlines."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))


def write(text: str) -> None:
    """To standard output, at once. A pipe gets the text unchanged."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def note(text: str) -> None:
    """To standard error, which keeps it out of a piped answer."""
    print(printable(text), file=sys.stderr, flush=True)
