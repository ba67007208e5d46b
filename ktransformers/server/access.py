"""Who may use the server: the key, and the web pages that may call it."""

import hmac
import ipaddress
import re
from collections.abc import Iterable

from starlette.datastructures import Headers

from ktransformers.errors import KTransformersError
from ktransformers.server.failures import Failure

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/*\s]+|\*")


class Access:
    def __init__(self, key: str | None, origins: Iterable[str]) -> None:
        if key is not None and not re.fullmatch(r"[!-~]+", key):
            raise KTransformersError("the API key must be printable ASCII without spaces, and not empty.")
        self._key = key
        self.origins = [origin.lower().removesuffix("/") for origin in origins]
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise KTransformersError(f"{origin!r} is no origin. Write it as in https://example.com:8080, or *.")

    @property
    def has_key(self) -> bool:
        return self._key is not None

    def check_key(self, path: str, headers: Headers) -> None:
        if self._key is None or path == "/health":
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))  # Claude Code may send both
        if not any(hmac.compare_digest(each.strip().encode(), self._key.encode()) for each in given):
            raise Failure(401, "invalid_api_key", "the key is missing or wrong. Send `Authorization: Bearer KEY`.")

    def check_origin(self, path: str, headers: Headers) -> None:
        """CORS alone only hides the answer: any page could still post a form, and keep the model busy."""
        origin = headers.get("origin")
        if origin is None or origin in self.origins or "*" in self.origins or _is_own(origin, headers.get("host", "")):
            return
        raise Failure(403, "origin_not_allowed", f"pages from {origin:.100} are not let in. See --allow-origin.")


def _is_own(origin: str, host: str) -> bool:
    """A domain name does not count, as its owner can point it at this machine."""
    if origin not in (f"http://{host}", f"https://{host}"):
        return False
    name = re.sub(r":\d+$", "", host).strip("[]")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return True
