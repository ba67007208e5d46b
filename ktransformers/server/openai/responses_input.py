"""The items of a request to /v1/responses, and the messages that they stand for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ktransformers.engine.chat.messages import Call, Message
from ktransformers.server.bodies import Array, Fields, by_type
from ktransformers.server.chats import AS_PARTS, ONLY_TEXT, Name, Text, Unreadable, joined, paragraphs, tool_output
from ktransformers.server.seal import unsealed

_TEXTS: dict[str | None, type[Fields]] = dict.fromkeys(("text", "input_text", "output_text", "refusal"), Text)


def full_name(namespace: str | None, name: str) -> str:
    """Models know no namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Array[Annotated[Text, by_type(_TEXTS, ONLY_TEXT)]], AS_PARTS]

    def message(self) -> Message:
        return Message("system" if self.role == "developer" else self.role, joined(self.content))


class _Reasoning(Fields):
    content: Array[Text] = Field([])
    encrypted_content: str = ""
    summary: Array[Text] = Field([])

    def message(self) -> Message:
        text = joined(self.content) or unsealed(self.encrypted_content) or paragraphs(p.text for p in self.summary)
        return Message("assistant", reasoning=text)


class _Call(Fields):
    call_id: str
    namespace: str | None = None
    name: Name
    arguments: str = "{}"

    def message(self) -> Message:
        return Message("assistant", calls=[Call(self.call_id, full_name(self.namespace, self.name), self.arguments)])


class _CallOutput(Fields):
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    output: Annotated[Array[Annotated[Text | Unreadable, by_type(_TEXTS, Unreadable)]], AS_PARTS]

    def message(self) -> Message:
        name = full_name(self.namespace, self.name) if self.name else None
        return Message("tool", tool_output(self.output), name, call_id=self.call_id)


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


_Item = Annotated[
    _Message | _Reasoning | _Call | _CallOutput,
    by_type(
        {
            None: _Message,
            "message": _Message,
            "reasoning": _Reasoning,
            "function_call": _Call,
            "function_call_output": _CallOutput,
        },
        "the input holds messages, reasoning, function calls and their outputs, each in full",
    ),
]
Items = Annotated[Array[_Item], BeforeValidator(_as_items)]
