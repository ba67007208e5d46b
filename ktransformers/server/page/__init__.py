"""The chat page. It is static, and talks to the model as any other client does."""

from pathlib import Path

from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

_FOLDER = Path(__file__).with_name("static")

# `mimetypes` asks the system, which may call a script plain text. A browser would then refuse to run it.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

_POLICY = [
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{rest} 'none'" for rest in ("default-src", "base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # with no trusted types, no string can be parsed as HTML
]
_HEADERS = {
    "cache-control": "no-cache",  # or an upgrade could leave a browser with modules of two releases
    "content-security-policy": "; ".join(_POLICY),
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
}


class ChatPageMiddleware:
    """Serves the page before the key and origin checks, since it has to load to ask for a key or to show an error.

    The files are read once, so a request's path never reaches the file system.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._responses = {
            "/" if file.name == "index.html" else f"/page/{file.name}": Response(file.read_bytes(), 200, _HEADERS, kind)
            for file in _FOLDER.iterdir()
            if (kind := _MEDIA_TYPES.get(file.suffix))
        }
        # KTransformers' addresses. The targets are relative, like all the page's URLs, as a proxy may add a prefix.
        for path, target in {"/web": "./", "/web/": "../", "/web/index.html": "../"}.items():
            self._responses[path] = RedirectResponse(target)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = self._responses.get(scope["path"]) if scope["method"] in ("GET", "HEAD") else None
        await (response or self._app)(scope, receive, send)
