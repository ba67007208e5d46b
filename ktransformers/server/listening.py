"""The server's port, which is taken before the model loads."""

import errno
import ipaddress
import os
import socket

from ktransformers.errors import KTransformersError


def listen(host: str, port: int) -> socket.socket:
    """Listens already, since a port that is merely bound can still be taken. Early clients wait in the backlog."""
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise KTransformersError(f"--host {host!r} is neither an IP address nor a known name.") from None
    family, *_, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise KTransformersError(f"port {port} on {host} is in use. Choose another with --port.") from None
        raise KTransformersError(f"cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it made
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
