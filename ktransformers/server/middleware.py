"""What every request passes on its way to the routes. It is in place before torch is imported."""

import json
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ktransformers.server.access_log import RequestLog
from ktransformers.server.auth import Access
from ktransformers.server.errors import ApiError, anthropic_error, ollama_error, openai_error
from ktransformers.server.page import ChatPageMiddleware

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "5"}}


def common_middleware(access: Access) -> list[Middleware]:
    return [
        Middleware(ChatPageMiddleware),
        Middleware(_CheckMiddleware, check=access.check_origin),
        # A browser's preflight carries no key, and its page should be able to read a 401.
        Middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"]),
        Middleware(_CheckMiddleware, check=access.check_key),
    ]


def make_loading_app(access: Access) -> ASGIApp:
    def refuse(scope: Scope) -> None:
        raise ApiError(503, "model_loading", "the model is loading. Try again when /health answers 200.")

    return Starlette(middleware=[*common_middleware(access), Middleware(_CheckMiddleware, check=refuse)])


class _CheckMiddleware:
    """Middleware that makes a check, and answers for a failure of that or of the rest of the app."""

    def __init__(self, app: ASGIApp, check: Callable[[Scope], None]) -> None:
        self._app, self._check = app, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(scope)
            await self._app(scope, receive, send)
        except ApiError as error:
            response = error_response(scope, error)
            if RequestLog.of(scope).status is None:
                await response(scope, receive, send)


def error_response(scope: Scope, error: ApiError) -> Response:
    """In the shape that the client expects, even if it has the path wrong."""
    RequestLog.of(scope).note(error)
    if scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope):
        body = anthropic_error(error)
    else:
        body = ollama_error(error) if "/api/" in scope["path"] else openai_error(error)
    content = json.dumps(body, separators=(",", ":"))
    return Response(content, error.status, _ERROR_HEADERS.get(error.status), "application/json")
