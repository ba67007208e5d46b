"""Anthropic's protocol: /v1/messages, and the count of its tokens."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Response
from pydantic import Field

from ktransformers.chat.messages import Chat, Json, Message, Tool
from ktransformers.chat.reasoning import thinking_kwargs
from ktransformers.engine.requests import ContextExceeded
from ktransformers.server.bodies import Array, RequestModel, UnsupportedFields, by_type
from ktransformers.server.errors import ApiError, anthropic_error, invalid, unsupported
from ktransformers.server.fields import (
    AS_PARTS,
    ONLY_TEXT,
    SERVER_SIDE_TOOL_USE,
    ApiRequest,
    Count,
    Name,
    NonTextPart,
    SamplingFields,
    StopStrings,
    Text,
    encoded_call,
    join_paragraphs,
    join_parts,
    merge_consecutive,
    tool_output,
    without_empty_continuation,
)
from ktransformers.server.generation import Usage
from ktransformers.server.service import Service
from ktransformers.server.streaming import (
    GenerationResponse,
    ItemWriter,
    OutputItem,
    json_response,
    reasoning_from_signature,
    reasoning_signature,
    sse_event,
    to_json,
)

# Claude Code starts its system prompt with a billing header, whose checksum would defeat the prefix cache.
_HEADER_LINES = re.compile(r"\A(?:x-anthropic-[\w-]+:.*\n*)+", re.IGNORECASE)

_AS_SENT = "the history is read as it is sent"

_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


_Texts = Annotated[Array[Annotated[Text, by_type({"text": Text}, ONLY_TEXT)]], AS_PARTS]


class _Source(RequestModel):
    type: str
    data: str = ""
    content: Annotated[Array[Annotated[Text | NonTextPart, by_type({"text": Text}, NonTextPart)]], AS_PARTS] = Field([])


class _Document(RequestModel):
    title: str = ""
    context: str = ""
    source: _Source

    @property
    def is_text(self) -> bool:
        return self.source.type in ("text", "content")

    @property
    def text(self) -> str:
        if not self.is_text:
            return NonTextPart(type="document").text
        return _passage(self.title, self.context, self.source.data, *(part.text for part in self.source.content))


class _SearchResult(RequestModel):
    title: str
    source: str
    content: _Texts

    @property
    def text(self) -> str:
        return _passage(self.title, self.source, *(part.text for part in self.content))


def _passage(*texts: str) -> str:
    """It ends its paragraph, as blocks are joined with nothing between them."""
    return f"{join_paragraphs(texts)}\n\n"


_Readable = Text | _Document | _SearchResult
_READABLE: dict[str | None, type[RequestModel]] = {"text": Text, "document": _Document, "search_result": _SearchResult}


class _Thinking(RequestModel):
    thinking: str = ""
    signature: str = ""


class _ToolUse(RequestModel):
    id: str
    name: Name
    input: Json


class _ToolResult(RequestModel):
    unsupported_fields: ClassVar[UnsupportedFields] = {"status": (("completed", "failed"), "a call has one result.")}

    tool_use_id: str
    content: Annotated[Array[Annotated[_Readable | NonTextPart, by_type(_READABLE, NonTextPart)]], AS_PARTS] = Field([])
    is_error: bool = False
    status: str = "completed"

    def message(self) -> Message:
        """No template has a place for the flag."""
        flag = "Error: " if self.is_error or self.status == "failed" else ""
        return Message("tool", flag + tool_output(self.content), call_id=self.tool_use_id)


_ContentBlock = Annotated[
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


class _EffortConfig(RequestModel):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class _Message(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Array[_ContentBlock], AS_PARTS] = Field([])

    # Only a system message has these.
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: _EffortConfig = _EffortConfig()

    def messages(self, path: str) -> Iterator[Message]:
        texts = [block for block in self.content if isinstance(block, _Readable)]
        results = [block.message() for block in self.content if isinstance(block, _ToolResult)]
        calls = [encoded_call(use.id, use.name, use.input) for use in self.content if isinstance(use, _ToolUse)]
        thoughts = [
            each.thinking or reasoning_from_signature(each.signature)
            for each in self.content
            if isinstance(each, _Thinking)
        ]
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
            yield Message(self.role, join_parts(texts), reasoning=join_paragraphs(thoughts), tool_calls=calls)


def _history(system: Sequence[Text], turns: Sequence[_Message]) -> list[Message]:
    instructions = join_paragraphs(_HEADER_LINES.sub("", block.text) for block in system)
    messages = [Message("system", instructions)] if instructions else []
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    for index, turn in enumerate(turns):
        if turn.clear_at == "next_user_message" and index < last_user:
            continue
        for message in turn.messages(f"messages[{index}]"):
            # Many templates move a later system message to the top, and then the whole prompt is read again.
            is_late = message.role == "system" and index > 0
            messages.append(Message("user", message.content) if is_late else message)
    return list(merge_consecutive(messages, ("system", "user", "assistant")))


class _Tool(RequestModel):
    unsupported_fields = SERVER_SIDE_TOOL_USE

    name: Name
    description: str | None = None
    input_schema: Json
    input_examples: Array[Json] = Field([])
    strict: bool = False
    eager_input_streaming: bool = False

    def tool(self) -> Tool:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        return Tool(self.name, join_paragraphs([self.description, *examples]) or None, self.input_schema, self.strict)


_AnyTool = Annotated[_Tool, by_type({None: _Tool, "custom": _Tool}, "a tool needs an input_schema of its own")]


class _ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(RequestModel):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # the last is off, but for notes on progress
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"  # the others show no reasoning


class _Format(RequestModel):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(_EffortConfig):
    unsupported_fields: ClassVar[UnsupportedFields] = {"task_budget": ((), "use max_tokens.")}

    format: _Format | None = None


class _KeepThinking(RequestModel):
    """The edit that Claude Code asks for, which changes nothing."""

    unsupported_fields: ClassVar[UnsupportedFields] = {"keep": (("all", {"type": "all"}), f"{_AS_SENT}.")}

    keep: Any


class _ContextManagement(RequestModel):
    edits: Array[Annotated[RequestModel, by_type({"clear_thinking_20251015": _KeepThinking}, _AS_SENT)]] = Field([])


class MessagesRequest(SamplingFields, ApiRequest):
    """`cache_control` is dropped with the unknown fields, as every prompt is cached."""

    unsupported_fields: ClassVar[UnsupportedFields] = {
        "container": ((), "the server runs no code."),
        "mcp_servers": (([],), "the server calls no tools itself."),
        **dict.fromkeys(("compaction", "resumption", "thread"), ((), f"{_AS_SENT}.")),
    }

    model: str = ""
    system: _Texts = Field([])
    messages: Array[_Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=0, lt=2**63)
    stop_sequences: StopStrings = Field([])
    stream: bool = False
    tools: Array[_AnyTool] = Field([])
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the older place of output_config.format
    context_management: _ContextManagement | None = None

    def respond(self, service: Service) -> Response:
        chat = self.to_chat()
        prompt = service.chat_prompt(replace(chat, messages=without_empty_continuation(chat.messages)))
        settings = replace(
            self.base_settings(service),
            max_tokens=self.max_tokens,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
            is_streamed=self.stream,
        )
        return GenerationResponse(service, [prompt], settings, MessagesWriter(service, self))

    def to_chat(self) -> Chat:
        choice, answer_format = self.tool_choice, self.output_config.format or self.output_format
        if choice.type == "tool" and choice.name is None:
            raise invalid("tool_choice.name", "Field required.")
        options = thinking_kwargs(self.thinking.type in ("enabled", "adaptive") if self.thinking else None)
        for config in (self.output_config, *(turn.output_config for turn in self.messages)):
            if config.effort:  # the last one holds, and does not turn thinking on
                options["reasoning_effort"] = config.effort
        return Chat(
            _history(self.system, self.messages),
            [tool.tool() for tool in self.tools],
            "auto" if choice.type == "auto" else "none" if choice.type == "none" else "required",
            required_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            schema=answer_format.definition if answer_format else None,
            stop=self.stop_sequences,
            template_kwargs=options,
        )


class CountTokensRequest(MessagesRequest):
    def respond(self, service: Service) -> Response:
        try:
            count = len(service.chat_prompt(self.to_chat()).ids)
        except ContextExceeded as error:  # not an error here: the client is asking whether the prompt fits
            count = error.tokens
        return json_response({"input_tokens": count})


class MessagesWriter(ItemWriter):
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

    def start(self, prompt_tokens: int) -> str:
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None}
        return sse_event({"type": "message_start", "message": {**message, "usage": _counts(prompt_tokens, 0, 0)}})

    def keep_alive(self) -> str:
        """Claude Code gives up after ten minutes of pings, which hidden reasoning or a long call can outlast."""
        is_in_item = self.items and self.items[-1].status == "in_progress"
        return sse_event(_text_delta(self.items[-1], "") if is_in_item else {"type": "ping"})

    def start_item(self, item: OutputItem) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": item.index, "content_block": self._content(item)}

    def extend_item(self, item: OutputItem, text: str) -> Iterator[Json]:
        if {"content": True, "reasoning": self._shows_thinking, "call": item.name in self._eager_tools}[item.kind]:
            yield _text_delta(item, text)

    def end_item(self, item: OutputItem) -> Iterator[Json]:
        if item.kind == "reasoning":
            yield _delta(item, "signature_delta", signature=reasoning_signature(item.text))
        elif item.kind == "call" and item.name not in self._eager_tools:
            yield _text_delta(item, to_json(item.arguments()))
        yield {"type": "content_block_stop", "index": item.index}

    def end(self, usage: Usage) -> str:
        ending = {"type": "message_delta", "delta": self._stop(usage), "usage": _usage(usage)}
        return sse_event(ending) + sse_event({"type": "message_stop"})

    def error(self, error: ApiError) -> str:
        return sse_event(anthropic_error(error))

    def response_body(self, usage: Usage) -> Json:
        content = [self._content(item) for item in self.items]
        return {**self._head, "content": content, **self._stop(usage), "usage": _usage(usage)}

    def _content(self, item: OutputItem) -> Json:
        is_open = item.status == "in_progress"
        if item.kind == "content":
            return {"type": "text", "text": item.text}
        if item.kind == "reasoning":
            shown = item.text if self._shows_thinking else ""
            return {
                "type": "thinking",
                "thinking": shown,
                "signature": "" if is_open else reasoning_signature(item.text),
            }
        arguments = {} if is_open else item.arguments()
        return {"type": "tool_use", "id": item.call_id, "name": item.name, "input": arguments}

    def _stop(self, usage: Usage) -> Json:
        sequence = None
        if self.last.finish_reason == "length" or self._max_tokens == 0:
            reason = "max_tokens" if usage.output_tokens == self._max_tokens else "model_context_window_exceeded"
        elif any(item.kind == "call" for item in self.items):
            reason = "tool_use"
        elif self.last.stop_string in self._stop_sequences:  # and not one of the model's own
            reason, sequence = "stop_sequence", self.last.stop_string
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _text_delta(item: OutputItem, text: str) -> Json:
    kind, field = _DELTAS[item.kind]
    return _delta(item, kind, **{field: text})


def _delta(item: OutputItem, kind: str, **fields: str) -> Json:
    return {"type": "content_block_delta", "index": item.index, "delta": {"type": kind, **fields}}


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
