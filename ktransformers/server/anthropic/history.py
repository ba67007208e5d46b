"""The system prompt and the messages of a request to /v1/messages."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ktransformers.engine.chat.messages import Message
from ktransformers.server.bodies import Array, Fields, Refused, by_type
from ktransformers.server.chats import (
    AS_PARTS,
    ONLY_TEXT,
    Name,
    Text,
    Unreadable,
    encoded_call,
    in_turns,
    joined,
    paragraphs,
    tool_output,
)
from ktransformers.server.failures import invalid, unsupported
from ktransformers.server.replies import Json
from ktransformers.server.seal import unsealed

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
