"""Standard output and error: escaping untrusted text for a terminal, and writes that never block the server."""

import atexit
import io
import os
import re
import select
import stat
import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn, TextIO

MAX_BYTES = 2**20  # of output that waits for a reader
_EXIT_SECONDS = 1
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escapes control characters other than tabs and newlines, so that text cannot send commands to a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))


def write(text: str) -> None:
    """Writes to standard output and flushes. A pipe gets the text unchanged."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def note(text: str) -> None:
    """Writes a line to standard error, which keeps it out of piped output."""
    print(printable(text), file=sys.stderr, flush=True)


def exit_at_once(status: int) -> NoReturn:
    """Writes what is waiting, and ends the process without any cleaning up."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
        if isinstance(writer := getattr(stream, "buffer", None), NonBlockingWriter):
            writer.wait(_EXIT_SECONDS)
    os._exit(status)


def unblock_output() -> None:
    """Makes `sys.stdout` and `sys.stderr` non-blocking until the process exits, unless they have been replaced."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # fill closed standard descriptors, or a socket would get one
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
    """Sets O_NONBLOCK for native libraries, which write to the descriptor directly, as when they crash.

    A pipe or terminal is reopened first, or the flag would apply to every program that shares it.
    """
    with suppress(OSError):  # this needs Linux's /proc
        if os.isatty(descriptor) or stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
            os.dup2(own, descriptor)
            os.close(own)


class NonBlockingWriter(io.RawIOBase):
    """Queues output for a thread. When the queue is full, lines are dropped, and a warning gives their count."""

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
        """Waits until the queue is empty, for at most `seconds`."""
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
                    self._waiting += b"warning: %d lines were dropped, as nothing read them.\n" % self._dropped_lines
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
