"""Sends a generation to its client, as a stream or whole, for as long as the client is there."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any, Protocol

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ktransformers.engine.chat.language import Prompt
from ktransformers.server.failures import Failure, as_failure, client_left
from ktransformers.server.generation import Generation, Settings, Update, Usage
from ktransformers.server.records import Record
from ktransformers.server.service import Service

KEEP_ALIVE_SECONDS = 2

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]

# ASCII only, as some clients split a stream at Unicode's line separators too.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def json_response(content: Any, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


class Wording(Protocol):
    """A protocol's side of one reply. All but `whole` give server-sent events."""

    def update(self, update: Update) -> str: ...

    def end(self, usage: Usage) -> str: ...

    def failure(self, failure: Failure) -> str: ...

    def whole(self, choices: Sequence[Update], usage: Usage) -> Any: ...


class Reply(Response):
    """Until the headers are out, a failure is raised, and so gets its status."""

    def __init__(self, service: Service, prompts: Sequence[Prompt], settings: Settings, wording: Wording) -> None:
        super().__init__()
        self._service, self._prompts, self._settings, self._wording = service, prompts, settings, wording

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = Record.of(scope)
        async with self._service.generate(self._prompts, self._settings) as generation:
            record.generation = generation
            watcher = asyncio.create_task(_fail_on_disconnect(receive, generation))
            try:
                if self._settings.is_streamed:
                    await self._stream(generation, send, record)
                else:
                    choices = await generation.whole()
                    response = await asyncio.to_thread(self._whole, choices, generation.usage())
                    await response(scope, receive, send)
            finally:
                watcher.cancel()

    def _whole(self, choices: Sequence[Update], usage: Usage) -> Response:
        return json_response(self._wording.whole(choices, usage))

    async def _stream(self, generation: Generation, send: Send, record: Record) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for updates in generation.stream(KEEP_ALIVE_SECONDS):
                events = "".join(map(self._wording.update, updates)) or ": keep-alive\n\n"
                await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
            events = self._wording.end(generation.usage())
        except Exception as error:
            generation.close()  # a stalled client could hold up the last event for ever
            events = self._wording.failure(record.note(as_failure(error)))
        await send({"type": "http.response.body", "body": events.encode()})


async def _fail_on_disconnect(receive: Receive, generation: Generation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.fail(client_left())
