"""Writing text that came from a file or a model, so that a terminal shows it and does not obey it."""

import atexit
import io
import os
import re
import select
import stat
import sys
import threading
from contextlib import suppress
from typing import Any, TextIO

MAX_BYTES = 2**20  # of output that waits for a reader
_EXIT_SECONDS = 1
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


def unblock_output() -> None:
    """For the rest of the process, so that its last traceback is covered too. A stream that is redirected is left."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # or a socket would take a closed stream's place
        pass
    os.close(spare)
    if sys.stdout is sys.__stdout__ and sys.stdout:
        sys.stdout = _unblocked(sys.stdout)
    if sys.stderr is sys.__stderr__ and sys.stderr:
        sys.stderr = _unblocked(sys.stderr)


def _unblocked(stream: TextIO) -> TextIO:
    writer = NonBlockingWriter(stream.fileno())
    _unblock_native_writes(stream.fileno())
    text = io.TextIOWrapper(writer, stream.encoding, stream.errors, line_buffering=True)
    atexit.register(writer.wait, _EXIT_SECONDS)
    atexit.register(text.flush)  # which runs first
    return text


def _unblock_native_writes(descriptor: int) -> None:
    """Libraries write to the descriptor itself, which is how a crash's last words get out.

    A pipe or terminal is opened anew, as the flag would otherwise hold for every program that shares it.
    """
    with suppress(OSError):  # only Linux can
        if os.isatty(descriptor) or stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
            os.dup2(own, descriptor)
            os.close(own)


class NonBlockingWriter(io.RawIOBase):
    """A thread does the writing. While MAX_BYTES wait for it, lines are dropped, and their count takes their place."""

    name = "<non-blocking>"

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._copy = descriptor, os.dup(descriptor)
        self._changed = threading.Condition()  # guards the next two
        self._waiting = bytearray()
        self._dropped_lines = 0
        threading.Thread(target=self._work, name="output", daemon=True).start()

    def write(self, content: Any) -> int:
        with self._changed:
            if self._dropped_lines or len(self._waiting) + len(content) > MAX_BYTES:
                self._dropped_lines += bytes(content).count(b"\n")
            else:
                self._waiting += content
            self._changed.notify_all()
        return len(content)

    def wait(self, seconds: float) -> None:
        """Until all is written, or for so long."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._waiting or self._dropped_lines), seconds)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._dropped_lines)
                if not self._waiting:
                    self._waiting += (
                        f"warning: {self._dropped_lines} lines were dropped, as nothing read them.\n".encode()
                    )
                    self._dropped_lines = 0
                content = self._waiting[: 2**16]
            written = self._write(content)
            with self._changed:
                del self._waiting[:written]
                self._changed.notify_all()

    def _write(self, content: bytearray) -> int:
        try:
            return os.write(self._copy, content)
        except BlockingIOError:  # the program that started this one has set the flag
            select.select([], [self._copy], [])
            return 0
        except OSError:  # the reader has gone, or the disk is full
            return len(content)
