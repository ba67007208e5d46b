"""Runs the app on uvicorn until a signal ends it."""

import asyncio
import ctypes
import os
import signal
import socket
import ssl
import threading
from types import FrameType

import uvicorn

from ktransformers.errors import format_bytes
from ktransformers.server.access import Access
from ktransformers.server.app import make_app
from ktransformers.server.listening import url
from ktransformers.server.records import log
from ktransformers.server.service import Service

# Together they are under the 10 seconds that `docker stop` allows.
GRACE_SECONDS = 8  # for the requests in flight to finish
_EXIT_SECONDS = 1.5  # for their last words to be sent, and for the engine to end its step

TRIM_SECONDS = 10


def run(service: Service, access: Access, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
    try:
        _Server(service, access, tls).run([listener])
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)  # one more has nothing left to hasten
    finally:
        service.engine.close()


def _keep_trimming_heap() -> None:
    """Batches of ever new sizes leave holes in glibc's heap, which it would never give back by itself."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
        asyncio.get_running_loop().call_later(TRIM_SECONDS, _keep_trimming_heap)


class _Server(uvicorn.Server):
    """uvicorn's own shutdown closes the port at once, cuts streams off without a word, and dies by the signal."""

    def __init__(self, service: Service, access: Access, tls: ssl.SSLContext | None) -> None:
        config = uvicorn.Config(
            make_app(service, access),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep an idle connection, so that they are the ones to close it
        )
        super().__init__(config)
        self._service, self._tls = service, tls
        self._draining: asyncio.Task[None] | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.config.ssl = self._tls  # given the file names, uvicorn would find a bad one only after loading
        await super().startup(sockets)
        _keep_trimming_heap()
        assert sockets
        limits = self._service.engine.limits
        log.info(
            f"Serving {self._service.name} at {url(sockets[0], self._tls)}/v1 "
            f"with a context of {limits.context} tokens, a cache of {limits.total_tokens} "
            f"({format_bytes(limits.cache_bytes)}), {limits.running} requests at once and {limits.waiting} waiting"
        )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Runs on the loop's thread, but between any two of its instructions."""
        asyncio.get_running_loop().call_soon_threadsafe(self._on_signal)

    def _on_signal(self) -> None:
        if self._draining:
            self._stop()
            return
        log.info(f"Stopping. Requests in flight have {GRACE_SECONDS} s to finish, or until a second signal.")
        self._draining = asyncio.create_task(self._service.drain())
        self._draining.add_done_callback(lambda _: self._stop())
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._stop)

    def _stop(self) -> None:
        if self.should_exit:
            return
        self._service.end_requests()
        self.should_exit = True
        # Neither a client that has stopped reading nor a step, which can take minutes, may hold the process.
        deadline = threading.Timer(_EXIT_SECONDS, os._exit, [0])
        deadline.daemon = True
        deadline.start()
