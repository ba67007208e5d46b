"""The routes, and what every request passes on its way to them."""

from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ktransformers.server import anthropic, ollama, openai
from ktransformers.server.access import Access
from ktransformers.server.failures import Failure, as_failure
from ktransformers.server.page import ChatPage
from ktransformers.server.records import Record, Recorder
from ktransformers.server.replies import Json, json_response
from ktransformers.server.service import Service

_FAILURE_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def make_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(
        openapi_url=None,  # and so no pages of documentation
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_such_route},
        middleware=[
            Middleware(Recorder, service.metrics),
            Middleware(ChatPage),
            Middleware(_Gate, access.check_origin),
            # A browser's preflight carries no key, and its page should be able to read a 401.
            Middleware(CORSMiddleware, access.origins, allow_methods=["GET", "POST"], allow_headers=["*"]),
            Middleware(_Gate, access.check_key),
        ],
    )
    for protocol in (openai, anthropic, ollama):
        app.include_router(protocol.routes(service))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        service.check_health()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


class _Gate:
    """Middleware that makes a check, and answers for whatever that or the rest of the app raises."""

    def __init__(self, app: ASGIApp, check: Callable[[str, Headers], None]) -> None:
        self._app, self._check = app, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(scope["path"], Headers(scope=scope))
            await self._app(scope, receive, send)
        except Exception as error:
            response = _refusal(scope, as_failure(error))
            if Record.of(scope).status is None:
                await response(scope, receive, send)


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    code = "method_not_allowed" if error.status_code == 405 else "unknown_url"
    message = f"there is no {request.method:.10} {request.scope['path']:.100}. The routes are under /v1 and /api."
    response = _refusal(request.scope, Failure(error.status_code, code, message))
    response.headers.update(error.headers or {})
    return response


def _refusal(scope: Scope, failure: Failure) -> Response:
    response = json_response(_error_body(scope, Record.of(scope).note(failure)), failure.status)
    response.headers.update(_FAILURE_HEADERS.get(failure.status, {}))
    return response


def _error_body(scope: Scope, failure: Failure) -> Json:
    """In the shape that the client expects, even if it has the path wrong."""
    if scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope):
        return anthropic.error_body(failure)
    return ollama.error_body(failure) if "/api/" in scope["path"] else openai.error_body(failure)
