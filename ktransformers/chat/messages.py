"""A chat and its answer, whichever protocol carries them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, if the model or client got it right


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    call_id: str | None = None  # of the call that a tool's message answers


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON schema
    is_strict: bool = False  # its arguments must follow the schema even where the model is free not to call it


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None  # with "required": exactly one call, of this tool
    parallel_tool_calls: bool = True
    schema: Mapping[str, Any] | None = None  # of the content; {"type": "object"} is any JSON object
    stop: Sequence[str] = ()
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    force_think: bool = False  # the prompt opens the reasoning, if the template does not


@dataclass(frozen=True)
class ContentDelta:
    text: str


@dataclass(frozen=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True)
class ToolCallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class ArgumentsDelta:
    index: int
    text: str  # more of their JSON


Delta = ContentDelta | ReasoningDelta | ToolCallStart | ArgumentsDelta
