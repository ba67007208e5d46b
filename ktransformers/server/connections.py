"""Listens, accepts connections, and closes idle or stalled ones, so that there is always room for one more.

uvicorn times only the pause between two requests, and accepts until the process has no file descriptor left.
"""

import asyncio
import errno
import ipaddress
import math
import os
import resource
import select
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ktransformers.errors import KTransformersError
from ktransformers.server.access_log import log
from ktransformers.server.errors import too_busy
from ktransformers.server.middleware import error_response

MAX_CONNECTIONS = 1024
TIMEOUT_SECONDS = 60  # for a request's headers, for more of its body, and for a client to read the response
KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they are the ones to close it
MIN_BODY_RATE = 500  # bytes a second

_SWEEP_SECONDS = 2
_WARNING_SECONDS = 60  # between two warnings


def listen(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise KTransformersError(f"--host {host!r} is neither an IP address nor a known name.") from None
    family, *_, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
    try:
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise KTransformersError(f"port {port} on {host} is in use. Choose another with --port.") from None
        raise KTransformersError(f"cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it made
    return listener


def tls_context(certificate: str | None, key: str | None) -> ssl.SSLContext | None:
    """Returns None for plain HTTP."""
    if certificate is None:
        if key is not None:
            raise KTransformersError("--ssl-keyfile needs --ssl-certfile.")
        return None

    def refuse_password() -> NoReturn:  # or OpenSSL would wait for one on the terminal
        raise KTransformersError(f"the key in {paths[-1]} is encrypted. Give one without a password.")

    paths = [os.path.expanduser(path) for path in (certificate, key) if path is not None]
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        for path in paths:  # OpenSSL does not say which file is missing
            open(path, "rb").close()
        context.load_cert_chain(paths[0], paths[-1], refuse_password)
    except ssl.SSLError as error:
        reason = (error.reason or "").lower().replace("_", " ") or "expected a PEM certificate and its private key"
        raise KTransformersError(f"cannot serve HTTPS with {' and '.join(paths)}: {reason}.") from None
    except OSError as error:
        raise KTransformersError(f"cannot read {error.filename!r}: {error.strerror}.") from None
    return context


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url(listener: socket.socket, tls: ssl.SSLContext | None) -> str:
    host, port = listener.getsockname()[:2]
    host = f"[{host}]" if listener.family == socket.AF_INET6 else host
    return f"{'https' if tls else 'http'}://{host}:{port}"


def connection_limit() -> int:
    """Raises the limit on open files if it is low, and gives half of them to connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = 4 * MAX_CONNECTIONS if hard == resource.RLIM_INFINITY else min(hard, 4 * MAX_CONNECTIONS)
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return min(files // 2, MAX_CONNECTIONS)


class _Connection:
    def __init__(self, client: socket.socket) -> None:
        self.socket = client  # its transport closes it
        self.transport: asyncio.Transport | None = None  # set after the TLS handshake
        self.requests = 0  # in progress; two if the next one starts before the last has returned
        self.waited_since = time.monotonic()
        self.timeout = TIMEOUT_SECONDS


class Connections:
    """Accepts and times the connections. It wraps the ASGI app to see whether the client or the server is due."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self.app = app
        self._limit = limit
        self._open: set[_Connection] = set()  # may include some that have closed since the last sweep
        self._served: set[_Connection] = set()  # their requests have arrived in full, so they do not time out
        self._handshakes: set[asyncio.Task[None]] = set()
        self._warned_at = -math.inf

    async def accept(
        self,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        make_protocol: Callable[[dict[str, Any]], asyncio.Protocol],
    ) -> None:
        """Accepts connections until it is cancelled. `make_protocol` takes the ASGI `state` of one connection."""
        loop = asyncio.get_running_loop()

        async def start(connection: _Connection) -> None:
            with suppress(OSError):  # the handshake has failed
                connection.transport, _ = await loop.connect_accepted_socket(
                    lambda: make_protocol({"connection": connection}), connection.socket, ssl=tls
                )

        if hasattr(socket, "TCP_USER_TIMEOUT"):  # only the kernel can tell a slow reader from one that has stopped
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(TIMEOUT_SECONDS * 1000))
        listener.setblocking(False)
        self._keep_sweeping()
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except ConnectionError:
                continue
            except OSError:  # something else has taken the descriptors
                self._make_room()
                await asyncio.sleep(0.1)
                continue
            if len(self._open) >= self._limit:
                self._forget_closed()
                if len(self._open) >= self._limit:
                    self._make_room()
            self._open.add(connection := _Connection(client))
            self._handshakes.add(handshake := asyncio.create_task(start(connection)))
            handshake.add_done_callback(self._handshakes.discard)
            if len(self._handshakes) >= min(32, self._limit // 8):
                await asyncio.sleep(0)  # accepting does not yield while more are waiting

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: _Connection = scope["state"]["connection"]

        async def receive_and_time() -> Message:
            message = await receive()
            if message.get("more_body"):
                earned = len(message["body"]) / MIN_BODY_RATE
                connection.waited_since = min(connection.waited_since + earned, time.monotonic())
            elif message["type"] == "http.request":
                self._served.add(connection)
            return message

        app = self.app
        if scope["method"] == "POST" and len(self._served) >= self._limit * 3 // 4:  # the rest is kept for /health
            app = error_response(scope, too_busy())
        connection.requests += 1
        connection.waited_since, connection.timeout = time.monotonic(), TIMEOUT_SECONDS
        try:
            await app(scope, receive_and_time, send)
        finally:
            connection.requests -= 1
            if not connection.requests:
                self._served.discard(connection)
                connection.waited_since, connection.timeout = time.monotonic(), KEEP_ALIVE_SECONDS

    def _keep_sweeping(self) -> None:
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._keep_sweeping)
        self._forget_closed()
        for connection in self._polled(select.POLLRDHUP) & self._served:
            if connection.transport:  # uvicorn misses a disconnect that follows a pipelined byte
                connection.transport.abort()
        now = time.monotonic()
        for connection in self._slow_readers():  # TCP_USER_TIMEOUT covers these
            connection.waited_since = now
        for connection in self._open - self._served:
            if now > connection.waited_since + connection.timeout:
                self._close(connection)

    def _make_room(self) -> None:
        """Closes the connections that have waited longest, several at a time, since choosing them is slow.

        They are taken from the idle or the stalled ones, whichever are more, so that neither group can push out the
        other.
        """
        self._forget_closed()
        behind = self._slow_readers()
        waiting = (self._open - self._served) | behind
        stalled = {connection for connection in waiting if connection.requests} | behind
        group = stalled if 2 * len(stalled) > len(waiting) else waiting - stalled
        for connection in sorted(group, key=lambda each: each.waited_since)[: len(group) // 8 + 1]:
            self._close(connection)
        if time.monotonic() > self._warned_at + _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("Too many connections are open, so those that have been idle longest are being closed.")

    def _slow_readers(self) -> set[_Connection]:
        """The connections whose send buffers are full."""
        return self._open - self._polled(select.POLLOUT)

    def _polled(self, event: int) -> set[_Connection]:
        """The connections whose sockets have the poll event, or have failed."""
        poll = select.poll()
        for connection in self._open:
            poll.register(connection.socket, event)
        ready = dict(poll.poll(0))
        return {connection for connection in self._open if connection.socket.fileno() in ready}

    def _forget_closed(self) -> None:
        self._open = {connection for connection in self._open if connection.socket.fileno() >= 0}

    def _close(self, connection: _Connection) -> None:
        """Shuts the socket down, which looks like a disconnect to the transport, whatever its state."""
        self._open.discard(connection)
        with suppress(OSError):
            connection.socket.shutdown(socket.SHUT_RDWR)
