"""OpenAI's protocol: the routes of chat completions, responses, legacy completions and the list of models."""

from datetime import datetime, timezone
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from ktransformers.chat.processor import Prompt
from ktransformers.engine.requests import ContextExceeded
from ktransformers.server.access_log import RequestLog
from ktransformers.server.errors import ApiError, unsupported
from ktransformers.server.openai.chat import ChatCompletionRequest, ChatCompletionWriter
from ktransformers.server.openai.common import GenerationRequest
from ktransformers.server.openai.completions import CompletionRequest, CompletionWriter
from ktransformers.server.openai.responses import ResponsesRequest, ResponsesWriter
from ktransformers.server.preprocessing import preprocess
from ktransformers.server.service import Service, as_api_error
from ktransformers.server.streaming import GenerationResponse, json_response


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await preprocess(request, ChatCompletionRequest, partial(_chat_reply, service))

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        return await preprocess(request, CompletionRequest, partial(_completion_reply, service))

    @router.post("/responses")
    async def respond(request: Request) -> Response:
        return await preprocess(
            request, ResponsesRequest, partial(_responses_reply, service, RequestLog.of(request.scope))
        )

    @router.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [_model(service)], "has_more": False})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in (service.name, service.alias):
            raise ApiError(404, "model_not_found", f"the only model here is {service.name!r}.", "model")
        return json_response(_model(service))

    return router


def _chat_reply(service: Service, request: ChatCompletionRequest) -> GenerationResponse:
    settings = request.settings(service)
    prompt = service.chat_prompt(request.chat())
    _check_can_end(request, prompt)
    return GenerationResponse(service, [prompt], settings, ChatCompletionWriter(service, request))


def _completion_reply(service: Service, request: CompletionRequest) -> GenerationResponse:
    settings = request.settings(service)
    schema = request.response_format.content_schema()
    prompts = [service.text_prompt(prompt, request.stop, schema) for prompt in request.prompt]
    _check_can_end(request, prompts[0])
    return GenerationResponse(service, prompts, settings, CompletionWriter(service, request))


def _responses_reply(service: Service, request_log: RequestLog, request: ResponsesRequest) -> Response:
    request_log.skipped_tools = request.skipped_tools()
    writer = ResponsesWriter(service, request)
    try:
        prompt = service.chat_prompt(request.chat())
    except ContextExceeded as error:
        if not request.stream:
            raise
        # Codex knows this error only as an event.
        events = writer.start(error.tokens) + writer.error(request_log.note(as_api_error(error)))
        return Response(events, media_type=writer.stream_type)
    return GenerationResponse(service, [prompt], request.settings(service), writer)


def _check_can_end(request: GenerationRequest, prompt: Prompt) -> None:
    if request.ignore_eos and prompt.new_constraint():
        raise unsupported("ignore_eos", "nothing may follow an answer that a schema or a tool has ended.")


def _model(service: Service) -> dict[str, Any]:
    return {
        "id": service.name,
        "object": "model",
        "created": service.created,
        "owned_by": "ktransformers",
        "max_model_len": service.engine.limits.context,  # vLLM's name for it, which clients look for
        # Anthropic's API has the same route.
        "type": "model",
        "display_name": service.name,
        "created_at": datetime.fromtimestamp(service.created, timezone.utc).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": service.engine.limits.context,
    }
