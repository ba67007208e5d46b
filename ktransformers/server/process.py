"""Runs uvicorn from before the model loads until a signal or the engine's failure stops it.

uvicorn runs on a thread of its own. The main thread loads the model, and from then on returns free heap to the system.
This module must not import torch.
"""

import asyncio
import gc
import os
import signal
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from ktransformers.errors import format_bytes
from ktransformers.machine import trim_heap
from ktransformers.server.access_log import log
from ktransformers.server.auth import Access
from ktransformers.server.connections import KEEP_ALIVE_SECONDS, Connections, connection_limit, url
from ktransformers.server.middleware import make_loading_app

if TYPE_CHECKING:
    from ktransformers.server.service import Service

# Together they are under the 10 seconds that `docker stop` allows.
GRACE_SECONDS = 8  # for the requests in flight to finish
_EXIT_SECONDS = 1.5  # for their final events to be sent, and for the engine to end its step
_LOG_SECONDS = 0.1  # for the log's last line to be written

_FAILED_SECONDS = 2  # from the engine's failure to the exit, for clients and health checks to get their 503

TRIM_SECONDS = 10
_PROGRESS_SECONDS = 10
_SWITCH_SECONDS = 0.001  # the GIL's switch interval, which the event loop waits after each system call
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run(load: Callable[[], "Service"], access: Access, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    with _signal_socket() as signals, ThreadPoolExecutor(1, "http") as thread:
        server = _Server(access, listener, tls, signals)
        serving = thread.submit(server.run, [])
        try:
            service = load()
            server.open(service)
            ends: list[Future[Any]] = [serving, failure := service.engine.failure]
            while not wait(ends, TRIM_SECONDS, FIRST_COMPLETED).done:
                trim_heap()
            if failure.done():
                _exit_after(_FAILED_SECONDS + _EXIT_SECONDS, status=1)  # even if cleaning up hangs
                log.error(f"Stopping: {failure.result()}")
                wait([serving], _FAILED_SECONDS)
                raise failure.result()
            serving.result()
        finally:
            server.should_exit = server.force_exit = True
    service.engine.close()


@contextmanager
def _signal_socket() -> Iterator[socket.socket]:
    """Yields a socket that gets a byte for each signal. A handler would wait for native code on the main thread."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    with reader, writer:
        earlier_socket = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        later_handlers = {number: signal.signal(number, lambda *_: None) for number in _SIGNALS}
        try:
            yield reader
            later_handlers = dict.fromkeys(_SIGNALS, signal.SIG_IGN)  # the server has stopped, so ignore further ones
        finally:
            signal.set_wakeup_fd(earlier_socket)
            for number, handler in later_handlers.items():
                signal.signal(number, handler)


def _exit_after(seconds: float, status: int = 0) -> None:
    deadline = threading.Timer(seconds, os._exit, [status])
    deadline.daemon = True
    deadline.start()


class _Server(uvicorn.Server):
    """Drains requests on a signal. uvicorn's own shutdown closes the port at once and cuts streams off silently."""

    def __init__(
        self, access: Access, listener: socket.socket, tls: ssl.SSLContext | None, signals: socket.socket
    ) -> None:
        self._connections = Connections(make_loading_app(access), connection_limit())
        config = uvicorn.Config(
            self._connections,
            loop="asyncio",
            http=H11Protocol,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        config.load()
        super().__init__(config)
        self._access, self._listener, self._tls, self._signals = access, listener, tls, signals
        self._service: Service | None = None
        self._draining: asyncio.Task[None] | None = None
        self._started_at = time.monotonic()

    def open(self, service: "Service") -> None:
        """Switches from the loading app to the real one. The main thread calls it once the model has loaded."""
        from ktransformers.server.app import make_app

        app = make_app(service, self._access)
        gc.collect()
        gc.freeze()  # or each full collection would stall every stream to walk all that torch has imported
        trim_heap()
        self._service, self._connections.app = service, app
        limits = service.engine.limits
        log.info(
            f"Serving {service.name} at {url(self._listener, self._tls)}/v1 "
            f"with a context of {limits.context} tokens, a KV cache of {limits.total_tokens} tokens "
            f"({format_bytes(limits.cache_bytes)}), up to {format_bytes(limits.working_bytes)} of working memory, "
            f"{limits.running} requests at once and {limits.waiting} waiting"
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        loop = asyncio.get_running_loop()
        make_protocol = partial(H11Protocol, self.config, self.server_state)
        self._accepting = loop.create_task(self._connections.accept(self._listener, self._tls, make_protocol))
        loop.add_reader(self._signals, self._on_signal)
        loop.call_later(_PROGRESS_SECONDS, self._log_loading)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await super().shutdown(sockets)

    def _log_loading(self) -> None:
        """Logs a heartbeat, because importing, downloading and planning report no progress."""
        if not self._service:
            log.info(f"Still loading after {time.monotonic() - self._started_at:.0f} s")
            asyncio.get_running_loop().call_later(_PROGRESS_SECONDS, self._log_loading)

    def _on_signal(self) -> None:
        if self._signals.recv(1)[0] not in _SIGNALS:
            return
        if not (service := self._service):
            log.info("Stopping before the model has loaded.")
            _exit_after(_LOG_SECONDS)
        elif self._draining:
            self._stop(service)
        else:
            log.info(f"Stopping. Requests in flight have {GRACE_SECONDS} s to finish, or until a second signal.")
            self._draining = asyncio.create_task(service.drain())
            self._draining.add_done_callback(lambda _: self._stop(service))
            asyncio.get_running_loop().call_later(GRACE_SECONDS, self._stop, service)

    def _stop(self, service: "Service") -> None:
        if not self.should_exit:
            service.end_requests()
            self.should_exit = True
            # Exit even if a client has stopped reading, or the engine is in a step that takes minutes.
            _exit_after(_EXIT_SECONDS)
