"""Sends a generation to its client, as a stream or whole, and what the protocols' responses have in common."""

import asyncio
import base64
import io
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal

from fastapi import Response
from pydantic_core import from_json
from starlette.types import Receive, Scope, Send

from ktransformers.chat.messages import CallStart, Content, Piece, Reasoning
from ktransformers.chat.processor import Prompt
from ktransformers.engine.requests import Token
from ktransformers.server.access import key_number
from ktransformers.server.errors import Failure, client_left
from ktransformers.server.generation import Generation, Settings, Update, Usage
from ktransformers.server.preparation import Preparation
from ktransformers.server.records import Record
from ktransformers.server.service import Service, as_failure

KEEP_ALIVE_SECONDS = 2

_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]

Json = dict[str, Any]

# ASCII only, as some clients split a stream at Unicode's line separators too.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
to_json = _ENCODER.encode


def to_long_json(content: Any) -> str:
    """In pieces. `to_json` is faster, but would hold the GIL for seconds over millions of numbers."""
    text = io.StringIO()
    text.writelines(_ENCODER.iterencode(content))
    return text.getvalue()


def json_response(content: Any, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


def named_event(content: Json) -> str:
    """A server-sent event that goes by its content's type."""
    return f"event: {content['type']}\ndata: {to_json(content)}\n\n"


class Wording(ABC):
    """A protocol's side of one reply. All but `whole` give a part of its stream, which may be empty."""

    stream_type = "text/event-stream; charset=utf-8"

    def start(self, prompt_tokens: int) -> str:
        return ""

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    @abstractmethod
    def update(self, update: Update) -> str: ...

    @abstractmethod
    def end(self, usage: Usage) -> str: ...

    @abstractmethod
    def failure(self, failure: Failure) -> str: ...

    @abstractmethod
    def whole(self, choices: Sequence[Update], usage: Usage) -> Json: ...


class Reply(Response):
    """Until the headers are out, a failure is raised, and so gets its status."""

    def __init__(self, service: Service, prompts: Sequence[Prompt], settings: Settings, wording: Wording) -> None:
        super().__init__()
        self._service, self._prompts, self._settings, self._wording = service, prompts, settings, wording

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record, preparation = Record.of(scope), Preparation.of(scope)
        settings = replace(self._settings, cache_salt=(key_number(scope), self._settings.cache_salt))
        async with self._service.generate(self._prompts, settings, preparation) as generation:
            record.generation = generation
            with preparation.on_disconnect(lambda: generation.fail(client_left())):
                if settings.is_streamed:
                    await self._stream(generation, send, record)
                else:
                    choices = await generation.whole()
                    response = await asyncio.to_thread(self._whole, choices, generation.usage())
                    await response(scope, receive, send)

    def _whole(self, choices: Sequence[Update], usage: Usage) -> Response:
        return Response(to_long_json(self._wording.whole(choices, usage)), media_type="application/json")

    async def _stream(self, generation: Generation, send: Send, record: Record) -> None:
        wording = self._wording

        async def write(events: str, is_last: bool = False) -> float:
            await send({"type": "http.response.body", "body": events.encode(), "more_body": not is_last})
            return time.monotonic()

        headers = [(b"content-type", wording.stream_type.encode()), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            written_at = await write(wording.start(generation.usage().prompt_tokens))
            async for updates in generation.stream(KEEP_ALIVE_SECONDS):
                events = "".join(map(wording.update, updates))  # none while a call is held back
                if events or not updates or time.monotonic() - written_at > KEEP_ALIVE_SECONDS:
                    written_at = await write(events or wording.keep_alive())
            events = wording.end(generation.usage())
        except Exception as error:
            generation.close()  # a stalled client could hold up the last event for ever
            events = wording.failure(record.note(as_failure(error)))
        await write(events, is_last=True)


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "content", "call"]
    call_id: str = ""
    name: str = ""
    text: str = ""  # a call's is its arguments
    state: Literal["open", "whole", "cut off"] = "open"

    def arguments(self) -> Json:
        """As an object. Broken ones are wrapped as in the history, so that they fail the tool's own checks."""
        with suppress(ValueError):
            if isinstance(decoded := from_json(self.text), dict):
                to_json(decoded)  # it may hold an infinity
                return decoded
        return {"arguments": self.text}


class BlockWording(Wording):
    """For one choice. A whole answer has the blocks that its stream would have, so the two cannot differ."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.last = Update(0)

    @abstractmethod
    def opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def added(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def written(self, event: Json) -> str: ...

    @abstractmethod
    def answer(self, usage: Usage) -> Json:
        """Once all blocks are closed."""

    def update(self, update: Update) -> str:
        return "".join(map(self.written, self.events(update)))

    def whole(self, choices: Sequence[Update], usage: Usage) -> Json:
        self.events(choices[0])
        return self.answer(usage)

    def events(self, update: Update) -> list[Json]:
        self.last = update
        events: list[Json] = []
        for _, group in groupby(update.pieces, lambda piece: piece if isinstance(piece, CallStart) else type(piece)):
            run = list(group)
            if block := self._new_block(run[0]):
                events += self._close("whole")
                self.blocks.append(block)
                events += self.opened(block)
            if text := "".join(piece.text for piece in run if not isinstance(piece, CallStart)):
                self.blocks[-1].text += text
                events += self.added(self.blocks[-1], text)
        if update.finish:
            events += self._close("cut off" if update.finish == "length" else "whole")
        return events

    def _new_block(self, piece: Piece) -> Block | None:
        index = len(self.blocks)
        match piece:
            case CallStart(_, call_id, name):
                return Block(index, "call", call_id, name)
            case Content() | Reasoning():
                block = Block(index, "content" if isinstance(piece, Content) else "reasoning")
                return None if self.blocks and self.blocks[-1].kind == block.kind else block
        return None  # arguments follow their call's start

    def _close(self, state: Literal["whole", "cut off"]) -> Iterable[Json]:
        if not self.blocks:
            return ()
        self.blocks[-1].state = state
        return self.closed(self.blocks[-1])


def entries(tokens: Sequence[Token], token_bytes: Callable[[int], bytes]) -> list[Json]:
    def entry(token: int, logprob: float | None) -> Json:
        content = token_bytes(token)
        return {"token": spelled(content), "logprob": finite(logprob), "bytes": list(content)}

    return [
        {**entry(token.id, token.logprob), "top_logprobs": [entry(*each) for each in token.top_logprobs]}
        for token in tokens
    ]


def finite(logprob: float | None) -> float:
    """JSON has no infinity, so OpenAI writes -9999 for a token that cannot come."""
    return logprob if logprob is not None and logprob > -9999 else -9999.0


def spelled(token: bytes) -> str:
    """Parts of a character are written as escapes, which keeps such tokens apart."""
    return token.decode(errors="backslashreplace")


_MARK = "ktransformers:"


def sealed(reasoning: str) -> str:
    return _MARK + base64.b64encode(reasoning.encode()).decode()


def unsealed(seal: str) -> str:
    """Empty if it is another server's, as when a conversation began there."""
    try:
        return base64.b64decode(seal.removeprefix(_MARK), validate=True).decode() if seal.startswith(_MARK) else ""
    except ValueError:
        return ""
