"""The middleware that also runs while the model loads: the chat page, CORS and auth. It must not import torch."""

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
        # CORS comes before the key check: a preflight request has no key, and a page must be able to read a 401.
        Middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"]),
        Middleware(_CheckMiddleware, check=access.check_key),
    ]


def make_loading_app(access: Access) -> ASGIApp:
    """The app that answers 503 until the model has loaded."""

    def refuse(scope: Scope) -> None:
        raise ApiError(503, "model_loading", "the model is loading. Try again when /health answers 200.")

    return Starlette(middleware=[*common_middleware(access), Middleware(_CheckMiddleware, check=refuse)])


class _CheckMiddleware:
    """Runs a check, and sends the response for an `ApiError` from the check or from the rest of the app."""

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
    """The error in the format of the client's protocol, which is guessed even if the path is wrong."""
    RequestLog.of(scope).note(error)
    if scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope):
        body = anthropic_error(error)
    else:
        body = ollama_error(error) if "/api/" in scope["path"] else openai_error(error)
    content = json.dumps(body, separators=(",", ":"))
    return Response(content, error.status, _ERROR_HEADERS.get(error.status), "application/json")
