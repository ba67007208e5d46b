"""The code that runs in the sandbox's own processes: the fork server and its workers. It must not import torch."""

import ctypes
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil

from ktransformers.chat.sandbox import MAX_MEMORY
from ktransformers.errors import first_line

_PR_SET_PDEATHSIG = 1
_STACK_BYTES = 8 * 2**20  # as a main thread usually has

_connection: Connection | None = None  # to the model's process, once this is a worker


def main() -> NoReturn:
    """The fork server. Its stdin is a socket, which brings the setup and then a connection for each new worker."""
    for ignored in (signal.SIGINT, signal.SIGTERM):  # systemd signals every process, while requests still drain
        signal.signal(ignored, signal.SIG_IGN)
    sys.modules["torch"] = None  # type: ignore[assignment]  # or some versions of transformers would import it
    with Connection(os.dup(sys.stdin.fileno())) as connection:
        state = connection.recv()()
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the workers

    parent, server = socket.socket(fileno=sys.stdin.fileno()), os.getpid()
    while descriptors := socket.recv_fds(parent, 1, 1)[1]:
        with Connection(descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    parent.close()
                    _confine(server)
                    _serve(connection, state)
                finally:  # the parent reports this as running out of memory
                    os._exit(1)
    os._exit(0)


def ask_parent(question: Any) -> Any:
    """Calls back from a worker into the model's process. It returns None during the fork server's setup."""
    if _connection is None:
        return None
    _connection.send(("question", question, time.process_time()))
    return _connection.recv()


def _confine(server: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != server:  # it died before that call
        os._exit(1)
    # If the machine runs out of memory, the kernel should kill this process and not the model's.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limit = psutil.Process().memory_info().vms + MAX_MEMORY
    with suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _serve(connection: Connection, state: object) -> NoReturn:
    global _connection
    _connection = connection
    connection.send(os.getpid())
    threading.stack_size(_STACK_BYTES)
    while True:  # a thread cannot raise its priority again, but a new thread inherits this one's
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_serve_until_lowered, connection, state, os.nice(0)).result()


def _serve_until_lowered(connection: Connection, state: object, niceness: int) -> None:
    while os.nice(0) == niceness:
        connection.send((*_reply(state, *connection.recv()), time.process_time()))


def _reply(state: object, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[str, Any]:
    try:
        return "result", function(state, *arguments)
    except MemoryError:
        raise
    except BaseException as error:  # a panic in Rust is not an Exception
        return "error", first_line(error)[:1000]
