"""What every request passes on its way to the routes. It is in place before torch is imported."""

import json
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ktransformers.server.access import Access
from ktransformers.server.errors import Failure, anthropic_error, ollama_error, openai_error
from ktransformers.server.page import ChatPage
from ktransformers.server.records import Record

_FAILURE_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "5"}}


def gates(access: Access) -> list[Middleware]:
    return [
        Middleware(ChatPage),
        Middleware(_Gate, check=access.check_page),
        # A browser's preflight carries no key, and its page should be able to read a 401.
        Middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"]),
        Middleware(_Gate, check=access.check_key),
    ]


def make_loading_app(access: Access) -> ASGIApp:
    def refuse(scope: Scope) -> None:
        raise Failure(503, "model_loading", "the model is loading. Try again when /health answers 200.")

    return Starlette(middleware=[*gates(access), Middleware(_Gate, check=refuse)])


class _Gate:
    """Middleware that makes a check, and answers for a failure of that or of the rest of the app."""

    def __init__(self, app: ASGIApp, check: Callable[[Scope], None]) -> None:
        self._app, self._check = app, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(scope)
            await self._app(scope, receive, send)
        except Failure as failure:
            response = refusal(scope, failure)
            if Record.of(scope).status is None:
                await response(scope, receive, send)


def refusal(scope: Scope, failure: Failure) -> Response:
    """In the shape that the client expects, even if it has the path wrong."""
    Record.of(scope).note(failure)
    if scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope):
        body = anthropic_error(failure)
    else:
        body = ollama_error(failure) if "/api/" in scope["path"] else openai_error(failure)
    content = json.dumps(body, separators=(",", ":"))
    return Response(content, failure.status, _FAILURE_HEADERS.get(failure.status), "application/json")
