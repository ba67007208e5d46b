"""Sends a generation to its client, streamed or in one response. Each protocol supplies a `ResponseWriter`."""

import asyncio
import base64
import io
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal

from fastapi import Response
from pydantic_core import from_json
from starlette.types import Receive, Scope, Send

from ktransformers.chat.messages import ContentDelta, Delta, Json, ReasoningDelta, ToolCallStart
from ktransformers.chat.processor import Prompt
from ktransformers.engine.requests import Token
from ktransformers.server.access_log import RequestLog
from ktransformers.server.auth import key_number
from ktransformers.server.errors import ApiError, PromptTooLong, client_left
from ktransformers.server.generation import ChoiceUpdate, Generation, GenerationSettings, Usage
from ktransformers.server.preprocessing import Preprocessing
from ktransformers.server.service import Service, as_api_error

KEEP_ALIVE_SECONDS = 2

_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]

_SIGNATURE_PREFIX = "ktransformers:"


# ASCII only, as some clients split a stream at Unicode's line separators too.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
to_json = _ENCODER.encode


def to_long_json(content: Any) -> str:
    """Encodes incrementally. `to_json` is faster, but would hold the GIL for seconds over millions of numbers."""
    text = io.StringIO()
    text.writelines(_ENCODER.iterencode(content))
    return text.getvalue()


def json_response(content: Any) -> Response:
    return Response(to_json(content), media_type="application/json")


def sse_event(content: Json) -> str:
    """A server-sent event, named after the `type` of its content."""
    return f"event: {content['type']}\ndata: {to_json(content)}\n\n"


class ResponseWriter(ABC):
    """Formats one response in a protocol. Each method but `full_response` returns a part of the stream, or ""."""

    stream_type = "text/event-stream; charset=utf-8"

    def start(self, prompt_tokens: int) -> str:
        return ""

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    @abstractmethod
    def update(self, update: ChoiceUpdate) -> str: ...

    @abstractmethod
    def end(self, usage: Usage) -> str: ...

    @abstractmethod
    def error(self, error: ApiError) -> str: ...

    @abstractmethod
    def full_response(self, choices: Sequence[ChoiceUpdate], usage: Usage) -> Json: ...


class GenerationResponse(Response):
    """Runs a generation and sends it. An error sets the HTTP status, or is an event once the stream has begun."""

    def __init__(
        self,
        service: Service,
        prompts: Sequence[Prompt],
        settings: GenerationSettings,
        writer: ResponseWriter,
        skipped_tools: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._skipped_tools = skipped_tools
        self._service, self._prompts, self._settings, self._writer = service, prompts, settings, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_log, preprocessing = RequestLog.of(scope), Preprocessing.of(scope)
        settings = replace(self._settings, cache_salt=(key_number(scope), self._settings.cache_salt))
        async with self._service.generate(self._prompts, settings, preprocessing) as generation:
            request_log.generation, request_log.skipped_tools = generation, self._skipped_tools
            with preprocessing.on_disconnect(lambda: generation.fail(client_left())):
                if settings.is_streamed:
                    await self._stream(generation, send, request_log)
                else:
                    choices = await generation.collect()
                    response = await asyncio.to_thread(self._full_response, choices, generation.usage())
                    await response(scope, receive, send)

    def _full_response(self, choices: Sequence[ChoiceUpdate], usage: Usage) -> Response:
        return Response(to_long_json(self._writer.full_response(choices, usage)), media_type="application/json")

    async def _stream(self, generation: Generation, send: Send, request_log: RequestLog) -> None:
        writer = self._writer

        async def write(events: str, is_last: bool = False) -> float:
            await send({"type": "http.response.body", "body": events.encode(), "more_body": not is_last})
            return time.monotonic()

        headers = [(b"content-type", writer.stream_type.encode()), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            written_at = await write(writer.start(generation.usage().prompt_tokens))
            async for updates in generation.stream(KEEP_ALIVE_SECONDS):
                events = "".join(map(writer.update, updates))  # empty while a tool call is buffered
                if events or not updates or time.monotonic() - written_at > KEEP_ALIVE_SECONDS:
                    written_at = await write(events or writer.keep_alive())
            events = writer.end(generation.usage())
        except Exception as error:
            generation.close()  # a stalled client could hold up the last event for ever
            events = writer.error(request_log.note(as_api_error(error)))
        await write(events, is_last=True)


class ErrorStream(Response):
    """A stream that fails right after its opening events, for clients that recognize an error only as an event."""

    def __init__(self, writer: ResponseWriter, error: PromptTooLong) -> None:
        super().__init__(writer.start(error.tokens) + writer.error(error), media_type=writer.stream_type)
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        RequestLog.of(scope).note(self._error)
        await super().__call__(scope, receive, send)


@dataclass
class OutputItem:
    """A run of reasoning or of content, or one tool call. Anthropic calls it a content block."""

    index: int
    kind: Literal["reasoning", "content", "call"]
    call_id: str = ""
    name: str = ""
    text: str = ""  # for a tool call, its arguments
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    def arguments(self) -> Json:
        """The arguments as an object. Malformed JSON is wrapped, so that it fails the tool's own validation."""
        with suppress(ValueError):
            if isinstance(decoded := from_json(self.text), dict):
                to_json(decoded)  # it may hold an infinity
                return decoded
        return {"arguments": self.text}


class ItemWriter(ResponseWriter):
    """Writes one choice as a series of items. A full response is built from the same items as its stream."""

    def __init__(self) -> None:
        self.items: list[OutputItem] = []
        self.last = ChoiceUpdate(0)

    @abstractmethod
    def start_item(self, item: OutputItem) -> Iterable[Json]: ...

    @abstractmethod
    def extend_item(self, item: OutputItem, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def end_item(self, item: OutputItem) -> Iterable[Json]: ...

    @abstractmethod
    def response_body(self, usage: Usage) -> Json:
        """The full response, after the last item has ended."""

    def encode_event(self, event: Json) -> str:
        return sse_event(event)

    def update(self, update: ChoiceUpdate) -> str:
        return "".join(map(self.encode_event, self.events(update)))

    def full_response(self, choices: Sequence[ChoiceUpdate], usage: Usage) -> Json:
        self.events(choices[0])
        return self.response_body(usage)

    def events(self, update: ChoiceUpdate) -> list[Json]:
        self.last = update
        events: list[Json] = []
        for _, group in groupby(
            update.deltas, lambda delta: delta if isinstance(delta, ToolCallStart) else type(delta)
        ):
            run = list(group)
            if item := self._new_item(run[0]):
                events += self._close("completed")
                self.items.append(item)
                events += self.start_item(item)
            if text := "".join(delta.text for delta in run if not isinstance(delta, ToolCallStart)):
                self.items[-1].text += text
                events += self.extend_item(self.items[-1], text)
        if update.finish_reason:
            events += self._close("incomplete" if update.finish_reason == "length" else "completed")
        return events

    def _new_item(self, delta: Delta) -> OutputItem | None:
        index = len(self.items)
        match delta:
            case ToolCallStart(_, call_id, name):
                return OutputItem(index, "call", call_id, name)
            case ContentDelta() | ReasoningDelta():
                item = OutputItem(index, "content" if isinstance(delta, ContentDelta) else "reasoning")
                return None if self.items and self.items[-1].kind == item.kind else item
        return None  # arguments follow their call's start

    def _close(self, status: Literal["completed", "incomplete"]) -> Iterable[Json]:
        if not self.items:
            return ()
        self.items[-1].status = status
        return self.end_item(self.items[-1])


def logprob_entries(tokens: Sequence[Token], token_bytes: Callable[[int], bytes]) -> list[Json]:
    """The tokens' logprobs, in the format of OpenAI's chat completions."""

    def entry(token: int, logprob: float | None) -> Json:
        content = token_bytes(token)
        return {"token": token_text(content), "logprob": finite_logprob(logprob), "bytes": list(content)}

    return [
        {**entry(token.id, token.logprob), "top_logprobs": [entry(*each) for each in token.top_logprobs]}
        for token in tokens
    ]


def finite_logprob(logprob: float | None) -> float:
    """JSON has no infinity, so OpenAI writes -9999 for an impossible token."""
    return logprob if logprob is not None and logprob > -9999 else -9999.0


def token_text(token: bytes) -> str:
    """Writes the bytes of an incomplete character as escapes, so that different tokens have different texts."""
    return token.decode(errors="backslashreplace")


def reasoning_signature(reasoning: str) -> str:
    """Encodes the reasoning into a field that clients send back unchanged, so that the next turn can restore it."""
    return _SIGNATURE_PREFIX + base64.b64encode(reasoning.encode()).decode()


def reasoning_from_signature(signature: str) -> str:
    """Returns "" for another server's signature, as when the conversation began there."""
    try:
        return (
            base64.b64decode(signature.removeprefix(_SIGNATURE_PREFIX), validate=True).decode()
            if signature.startswith(_SIGNATURE_PREFIX)
            else ""
        )
    except ValueError:
        return ""
