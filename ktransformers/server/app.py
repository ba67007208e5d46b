"""The routes of a server whose model is loaded."""

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ktransformers.server import anthropic, ollama, openai
from ktransformers.server.access_log import AccessLogMiddleware
from ktransformers.server.auth import Access
from ktransformers.server.errors import ApiError
from ktransformers.server.middleware import common_middleware, error_response
from ktransformers.server.preprocessing import PreprocessingMiddleware
from ktransformers.server.service import Service, as_api_error
from ktransformers.server.streaming import json_response


def make_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(
        openapi_url=None,  # and so no pages of documentation
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_such_route},
        middleware=[
            Middleware(AccessLogMiddleware, metrics=service.metrics),
            *common_middleware(access),
            Middleware(_raising_api_errors),
            Middleware(PreprocessingMiddleware),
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


def _raising_api_errors(app: ASGIApp) -> ASGIApp:
    """Middleware that turns any error into a failure, which the gates answer for."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except ApiError:
            raise
        except Exception as error:
            raise as_api_error(error) from None

    return call


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    code = "method_not_allowed" if error.status_code == 405 else "unknown_url"
    message = f"there is no {request.method:.10} {request.scope['path']:.100}. The routes are under /v1 and /api."
    response = error_response(request.scope, ApiError(error.status_code, code, message))
    response.headers.update(error.headers or {})
    return response
