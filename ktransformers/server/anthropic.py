"""Anthropic's protocol: /v1/messages, and the count of its tokens."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ktransformers.chat.messages import Chat, Message, Tool
from ktransformers.engine.requests import ContextExceeded
from ktransformers.server.bodies import Array, Fields, Refused, by_type
from ktransformers.server.errors import Failure, anthropic_error, invalid, unsupported
from ktransformers.server.fields import (
    AS_PARTS,
    ONLY_TEXT,
    SERVER_SIDE_TOOL_USE,
    Count,
    Name,
    SamplingFields,
    Stops,
    Text,
    Unreadable,
    encoded_call,
    in_turns,
    joined,
    paragraphs,
    thinking_options,
    tool_output,
    without_prefill,
)
from ktransformers.server.generation import Settings, Usage
from ktransformers.server.preparation import prepared
from ktransformers.server.replies import (
    Block,
    BlockWording,
    Json,
    Reply,
    json_response,
    named_event,
    sealed,
    to_json,
    unsealed,
)
from ktransformers.server.service import Service

# Claude Code starts its system prompt with a billing header, whose checksum would defeat the prefix cache.
_HEADER_LINES = re.compile(r"\A(?:x-anthropic-[\w-]+:.*\n*)+", re.IGNORECASE)

Texts = Annotated[Array[Annotated[Text, by_type({"text": Text}, ONLY_TEXT)]], AS_PARTS]


class _Source(Fields):
    type: str
    data: str = ""
    content: Annotated[Array[Annotated[Text | Unreadable, by_type({"text": Text}, Unreadable)]], AS_PARTS] = Field([])


class _Document(Fields):
    title: str = ""
    context: str = ""
    source: _Source

    @property
    def is_text(self) -> bool:
        return self.source.type in ("text", "content")

    @property
    def text(self) -> str:
        if not self.is_text:
            return Unreadable(type="document").text
        return _passage(self.title, self.context, self.source.data, *(part.text for part in self.source.content))


class _SearchResult(Fields):
    title: str
    source: str
    content: Texts

    @property
    def text(self) -> str:
        return _passage(self.title, self.source, *(part.text for part in self.content))


def _passage(*texts: str) -> str:
    """It ends its paragraph, as blocks are joined with nothing between them."""
    return f"{paragraphs(texts)}\n\n"


_Readable = Text | _Document | _SearchResult
_READABLE: dict[str | None, type[Fields]] = {"text": Text, "document": _Document, "search_result": _SearchResult}


class _Thinking(Fields):
    thinking: str = ""
    signature: str = ""


class _ToolUse(Fields):
    id: str
    name: Name
    input: Json


class _ToolResult(Fields):
    refused: ClassVar[Refused] = {"status": (("completed", "failed"), "a call has one result.")}

    tool_use_id: str
    content: Annotated[Array[Annotated[_Readable | Unreadable, by_type(_READABLE, Unreadable)]], AS_PARTS] = Field([])
    is_error: bool = False
    status: str = "completed"

    def message(self) -> Message:
        """No template has a place for the flag."""
        flag = "Error: " if self.is_error or self.status == "failed" else ""
        return Message("tool", flag + tool_output(self.content), call_id=self.tool_use_id)


_Block = Annotated[
    _Readable | _Thinking | _ToolUse | _ToolResult,
    by_type(
        {
            **_READABLE,
            "thinking": _Thinking,
            "redacted_thinking": _Thinking,  # only Anthropic can read it
            "tool_use": _ToolUse,
            "tool_result": _ToolResult,
        },
        ONLY_TEXT,
    ),
]


class EffortConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Array[_Block], AS_PARTS] = Field([])

    # Only a system message has these.
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: EffortConfig = EffortConfig()

    def messages(self, path: str) -> Iterator[Message]:
        texts = [block for block in self.content if isinstance(block, _Readable)]
        results = [block.message() for block in self.content if isinstance(block, _ToolResult)]
        calls = [encoded_call(use.id, use.name, use.input) for use in self.content if isinstance(use, _ToolUse)]
        thoughts = [each.thinking or unsealed(each.signature) for each in self.content if isinstance(each, _Thinking)]
        if "content" not in self.model_fields_set and self.role != "system":
            raise invalid(f"{path}.content", "Field required.")
        if (calls or thoughts) and self.role != "assistant":
            raise invalid(path, "only the assistant thinks and calls tools.")
        if results and self.role != "user":
            raise invalid(path, "only the user gives the results of tools.")
        if any(isinstance(block, _Document) and not block.is_text for block in texts):
            raise unsupported(f"{path}.content", f"{ONLY_TEXT}, and this has a document of another kind.")
        yield from results
        if texts or not (results or self.role == "system"):
            yield Message(self.role, joined(texts), reasoning=paragraphs(thoughts), calls=calls)


def history(system: Sequence[Text], turns: Sequence[Turn]) -> list[Message]:
    instructions = paragraphs(_HEADER_LINES.sub("", block.text) for block in system)
    messages = [Message("system", instructions)] if instructions else []
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    for index, turn in enumerate(turns):
        if turn.clear_at == "next_user_message" and index < last_user:
            continue
        for message in turn.messages(f"messages[{index}]"):
            # Many templates move a later system message to the top, and then the whole prompt is read again.
            is_late = message.role == "system" and index > 0
            messages.append(Message("user", message.content) if is_late else message)
    return list(in_turns(messages, ("system", "user", "assistant")))


_AS_SENT = "the history is read as it is sent"


class _Tool(Fields):
    refused = SERVER_SIDE_TOOL_USE

    name: Name
    description: str | None = None
    input_schema: Json
    input_examples: Array[Json] = Field([])
    strict: bool = False
    eager_input_streaming: bool = False

    def tool(self) -> Tool:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        return Tool(self.name, paragraphs([self.description, *examples]) or None, self.input_schema, self.strict)


_AnyTool = Annotated[_Tool, by_type({None: _Tool, "custom": _Tool}, "a tool needs an input_schema of its own")]


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # the last is off, but for notes on progress
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"  # the others show no reasoning


class _Format(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(EffortConfig):
    refused: ClassVar[Refused] = {"task_budget": ((), "use max_tokens.")}

    format: _Format | None = None


class _KeepThinking(Fields):
    """The edit that Claude Code asks for, which changes nothing."""

    refused: ClassVar[Refused] = {"keep": (("all", {"type": "all"}), f"{_AS_SENT}.")}

    keep: Any


class _ContextManagement(Fields):
    edits: Array[Annotated[Fields, by_type({"clear_thinking_20251015": _KeepThinking}, _AS_SENT)]] = Field([])


class MessagesRequest(SamplingFields):
    """`cache_control` is dropped with the unknown fields, as every prompt is cached."""

    refused: ClassVar[Refused] = {
        "container": ((), "the server runs no code."),
        "mcp_servers": (([],), "the server calls no tools itself."),
        **dict.fromkeys(("compaction", "resumption", "thread"), ((), f"{_AS_SENT}.")),
    }

    model: str = ""
    system: Texts = Field([])
    messages: Array[Turn] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=0, lt=2**63)
    stop_sequences: Stops = Field([])
    stream: bool = False
    tools: Array[_AnyTool] = Field([])
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the older place of output_config.format
    context_management: _ContextManagement | None = None

    def chat(self) -> Chat:
        choice, answer_format = self.tool_choice, self.output_config.format or self.output_format
        if choice.type == "tool" and choice.name is None:
            raise invalid("tool_choice.name", "Field required.")
        options = thinking_options(self.thinking.type in ("enabled", "adaptive") if self.thinking else None)
        for config in (self.output_config, *(turn.output_config for turn in self.messages)):
            if config.effort:  # the last one holds, and does not turn thinking on
                options["reasoning_effort"] = config.effort
        return Chat(
            history(self.system, self.messages),
            [tool.tool() for tool in self.tools],
            "auto" if choice.type == "auto" else "none" if choice.type == "none" else "required",
            required_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            schema=answer_format.definition if answer_format else None,
            stop=self.stop_sequences,
            template_options=options,
        )

    def settings(self, service: Service) -> Settings:
        return replace(
            self.sampled(service),
            max_tokens=self.max_tokens,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
            is_streamed=self.stream,
        )


_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWording(BlockWording):
    """A call's input is held back until it is whole, as clients fail on a stream of broken JSON."""

    def __init__(self, service: Service, request: MessagesRequest) -> None:
        super().__init__()
        self._max_tokens, self._stop_sequences = service.defaults.capped(request.max_tokens), request.stop_sequences
        self._shows_thinking = request.thinking is None or request.thinking.display == "summarized"
        self._eager_tools = {tool.name for tool in request.tools if tool.eager_input_streaming}
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": service.name,
        }

    def written(self, event: Json) -> str:
        return named_event(event)

    def start(self, prompt_tokens: int) -> str:
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None}
        return named_event({"type": "message_start", "message": {**message, "usage": _counts(prompt_tokens, 0, 0)}})

    def keep_alive(self) -> str:
        """Claude Code gives up after ten minutes of pings, which hidden reasoning or a long call can outlast."""
        is_in_block = self.blocks and self.blocks[-1].state == "open"
        return named_event(_text_delta(self.blocks[-1], "") if is_in_block else {"type": "ping"})

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def added(self, block: Block, text: str) -> Iterator[Json]:
        if {"content": True, "reasoning": self._shows_thinking, "call": block.name in self._eager_tools}[block.kind]:
            yield _text_delta(block, text)

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", signature=sealed(block.text))
        elif block.kind == "call" and block.name not in self._eager_tools:
            yield _text_delta(block, to_json(block.arguments()))
        yield {"type": "content_block_stop", "index": block.index}

    def end(self, usage: Usage) -> str:
        ending = {"type": "message_delta", "delta": self._stop(usage), "usage": _usage(usage)}
        return named_event(ending) + named_event({"type": "message_stop"})

    def failure(self, failure: Failure) -> str:
        return named_event(anthropic_error(failure))

    def answer(self, usage: Usage) -> Json:
        content = [self._content(block) for block in self.blocks]
        return {**self._head, "content": content, **self._stop(usage), "usage": _usage(usage)}

    def _content(self, block: Block) -> Json:
        is_open = block.state == "open"
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            shown = block.text if self._shows_thinking else ""
            return {"type": "thinking", "thinking": shown, "signature": "" if is_open else sealed(block.text)}
        arguments = {} if is_open else block.arguments()
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _stop(self, usage: Usage) -> Json:
        sequence = None
        if self.last.finish == "length" or self._max_tokens == 0:
            reason = "max_tokens" if usage.output_tokens == self._max_tokens else "model_context_window_exceeded"
        elif any(block.kind == "call" for block in self.blocks):
            reason = "tool_use"
        elif self.last.stop_string in self._stop_sequences:  # and not one of the model's own
            reason, sequence = "stop_sequence", self.last.stop_string
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _text_delta(block: Block, text: str) -> Json:
    kind, field = _DELTAS[block.kind]
    return _delta(block, kind, **{field: text})


def _delta(block: Block, kind: str, **fields: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}}


def _usage(usage: Usage) -> Json:
    counts = _counts(usage.prompt_tokens, usage.cached_tokens, usage.output_tokens)
    return {**counts, "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens}}


def _counts(prompt: int, cached: int, new: int) -> Json:
    """Clients add the first three up to get the prompt's length."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": new,
    }


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1/messages")

    @router.post("")
    async def messages(request: Request) -> Response:
        return await prepared(request, MessagesRequest, partial(_reply, service))

    @router.post("/count_tokens")
    async def count_tokens(request: Request) -> Response:
        count = await prepared(request, MessagesRequest, partial(_count, service))
        return json_response({"input_tokens": count})

    return router


def _reply(service: Service, request: MessagesRequest) -> Reply:
    chat = request.chat()
    prompt = service.chat_prompt(replace(chat, messages=without_prefill(chat.messages)))
    return Reply(service, [prompt], request.settings(service), MessagesWording(service, request))


def _count(service: Service, request: MessagesRequest) -> int:
    try:
        return len(service.chat_prompt(request.chat()).ids)
    except ContextExceeded as error:  # which is what the client is trying to find out
        return error.tokens
