"""How the soak writes a request in each protocol, and reads the answer. What lacks its protocol's shape raises."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

Json = dict[str, Any]

TOOL = "get_weather"
SCHEMA = {  # of the tool's arguments and of structured answers. It is small, so that even a random model gets through.
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich", "東京"]}, "celsius": {"type": "boolean"}},
    "required": ["city", "celsius"],
    "additionalProperties": False,
}
_FUNCTION = {"name": TOOL, "description": "The weather now.", "parameters": SCHEMA}
_RESULT = "17 degrees"


@dataclass
class Reply:
    text: str = ""
    calls: list[str] = field(default_factory=list)  # their arguments, as JSON
    is_cut: bool = False  # by the limit on tokens


def expect(condition: object, complaint: object) -> None:
    if not condition:
        raise ValueError(complaint)


class Protocol(ABC):
    path: str
    tool_fields: ClassVar[Json]  # they demand a call, where the protocol can

    @abstractmethod
    def body(self, messages: list[Json], limit: int, temperature: float) -> Json: ...

    @abstractmethod
    def schema_fields(self, schema: Json) -> Json: ...

    @abstractmethod
    def call_and_result(self, arguments: str) -> list[Json]:
        """For the history."""

    @abstractmethod
    def whole(self, answer: Json) -> Reply: ...

    @abstractmethod
    def streamed(self, events: list[Json]) -> Reply: ...

    def events(self, stream: bytes) -> list[Json]:
        return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]

    def error(self, content: Json) -> str:
        """The message in a refusal's body."""
        expect(content["error"].keys() == {"message", "type", "param", "code"}, content)
        return content["error"]["message"]

    def streamed_error(self, events: list[Json]) -> str | None:
        return self.error(events[-1]) if "error" in events[-1] else None


class ChatCompletions(Protocol):
    path = "/v1/chat/completions"
    tool_fields: ClassVar = {"tools": [{"type": "function", "function": _FUNCTION}], "tool_choice": "required"}

    def body(self, messages: list[Json], limit: int, temperature: float) -> Json:
        return {"messages": messages, "max_tokens": limit, "temperature": temperature}

    def schema_fields(self, schema: Json) -> Json:
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}

    def call_and_result(self, arguments: str) -> list[Json]:
        call = {"id": "1", "type": "function", "function": {"name": TOOL, "arguments": arguments}}
        return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": _RESULT}]

    def whole(self, answer: Json) -> Reply:
        choice = answer["choices"][0]
        calls = [call["function"]["arguments"] for call in choice["message"].get("tool_calls") or ()]
        return Reply(choice["message"]["content"] or "", calls, choice["finish_reason"] == "length")

    def streamed(self, events: list[Json]) -> Reply:
        choices = [choice for event in events for choice in event["choices"] if choice["index"] == 0]
        calls: dict[int, str] = {}
        for call in (call for choice in choices for call in choice["delta"].get("tool_calls") or ()):
            calls[call["index"]] = calls.get(call["index"], "") + call["function"].get("arguments", "")
        expect(reason := choices[-1]["finish_reason"], "the stream has no finish_reason")
        text = "".join(choice["delta"].get("content") or "" for choice in choices)
        return Reply(text, list(calls.values()), reason == "length")

    def events(self, stream: bytes) -> list[Json]:
        expect(stream.endswith(b"data: [DONE]\n\n"), "the stream has no [DONE]")
        return super().events(stream)


class Responses(Protocol):
    path = "/v1/responses"
    tool_fields: ClassVar = {"tools": [{"type": "function", **_FUNCTION}], "tool_choice": "required"}

    def body(self, messages: list[Json], limit: int, temperature: float) -> Json:
        return {"input": messages, "max_output_tokens": limit, "temperature": temperature}

    def schema_fields(self, schema: Json) -> Json:
        return {"text": {"format": {"type": "json_schema", "name": "answer", "schema": schema}}}

    def call_and_result(self, arguments: str) -> list[Json]:
        return [
            {"type": "function_call", "call_id": "1", "name": TOOL, "arguments": arguments},
            {"type": "function_call_output", "call_id": "1", "output": _RESULT},
        ]

    def whole(self, answer: Json) -> Reply:
        expect(answer["status"] in ("completed", "incomplete"), answer)
        items = answer["output"]
        text = "".join(part["text"] for item in items if item["type"] == "message" for part in item["content"])
        calls = [item["arguments"] for item in items if item["type"] == "function_call"]
        return Reply(text, calls, answer["status"] == "incomplete")

    def streamed(self, events: list[Json]) -> Reply:
        reply = self.whole(events[-1]["response"])
        text = "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
        expect(text == reply.text, f"the deltas give {text!r}, and the response {reply.text!r}")
        return reply

    def streamed_error(self, events: list[Json]) -> str | None:
        if events[-1]["type"] != "response.failed":
            return None
        expect(events[-2]["type"] == "error", events[-2])
        return events[-1]["response"]["error"]["message"]


class Messages(Protocol):
    path = "/v1/messages"
    tool_fields: ClassVar = {"tools": [{"name": TOOL, "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}

    def body(self, messages: list[Json], limit: int, temperature: float) -> Json:
        return {"messages": messages, "max_tokens": limit, "temperature": temperature}

    def schema_fields(self, schema: Json) -> Json:
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def call_and_result(self, arguments: str) -> list[Json]:
        call = {"type": "tool_use", "id": "1", "name": TOOL, "input": json.loads(arguments)}
        result = {"type": "tool_result", "tool_use_id": "1", "content": _RESULT}
        return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]

    def whole(self, answer: Json) -> Reply:
        blocks = answer["content"]
        calls = [json.dumps(block["input"]) for block in blocks if block["type"] == "tool_use"]
        return Reply("".join(block.get("text", "") for block in blocks), calls, answer["stop_reason"] == "max_tokens")

    def streamed(self, events: list[Json]) -> Reply:
        expect([event["type"] for event in events[-2:]] == ["message_delta", "message_stop"], events[-2:])
        reply = Reply(is_cut=events[-2]["delta"]["stop_reason"] == "max_tokens")
        for event in events:
            if event["type"] == "content_block_start" and event["content_block"]["type"] == "tool_use":
                reply.calls.append("")
            elif event["type"] == "content_block_delta" and event["delta"]["type"] == "input_json_delta":
                reply.calls[-1] += event["delta"]["partial_json"]
            elif event["type"] == "content_block_delta":
                reply.text += event["delta"].get("text", "")
        return reply

    def error(self, content: Json) -> str:
        expect(content["type"] == "error" and content["error"].keys() == {"type", "message"}, content)
        return content["error"]["message"]


class Ollama(Protocol):
    path = "/api/chat"
    tool_fields: ClassVar = {"tools": [{"type": "function", "function": _FUNCTION}]}

    def body(self, messages: list[Json], limit: int, temperature: float) -> Json:
        return {"messages": messages, "options": {"num_predict": limit, "temperature": temperature}}

    def schema_fields(self, schema: Json) -> Json:
        return {"format": schema}

    def call_and_result(self, arguments: str) -> list[Json]:
        call = {"function": {"name": TOOL, "arguments": json.loads(arguments)}}
        return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_name": TOOL, "content": _RESULT}]

    def whole(self, answer: Json) -> Reply:
        return self.streamed([answer])

    def streamed(self, events: list[Json]) -> Reply:
        expect(events[-1]["done"], events[-1])
        messages = [event["message"] for event in events]
        calls = [json.dumps(call["function"]["arguments"]) for each in messages for call in each.get("tool_calls", ())]
        return Reply("".join(each["content"] for each in messages), calls, events[-1]["done_reason"] == "length")

    def events(self, stream: bytes) -> list[Json]:
        return [json.loads(line) for line in stream.splitlines()]

    def error(self, content: Json) -> str:
        expect(content.keys() == {"error"} and isinstance(content["error"], str), content)
        return content["error"]


CHAT, OLLAMA = ChatCompletions(), Ollama()
PROTOCOLS = [CHAT, Responses(), Messages(), OLLAMA]
