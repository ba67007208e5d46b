"""The request fields that several protocols share: text parts, tools, messages and sampling parameters."""

import base64
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any, Literal, Protocol, TypeVar

from fastapi import Response
from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from ktransformers.chat.messages import Json, Message, Tool, ToolCall
from ktransformers.server.bodies import Array, RequestModel, UnsupportedFields
from ktransformers.server.errors import invalid, unsupported
from ktransformers.server.generation import GenerationSettings
from ktransformers.server.service import Service
from ktransformers.server.streaming import to_long_json

ONLY_TEXT = "the model reads only text"
SERVER_SIDE_TOOL_USE: UnsupportedFields = {
    "defer_loading": ((False,), "the server does not search for tools."),
    "allowed_callers": ((["direct"],), "the server runs no code."),
}
OTHER_SAMPLER = "use top_k, top_p or min_p."

_SAMPLING = ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
_SIGNATURE_PREFIX = "ktransformers:"


def if_string(expand: Callable[[str], Any]) -> BeforeValidator:
    """For a field that also takes a string, as a shorthand for its full form."""
    return BeforeValidator(lambda given: expand(given) if isinstance(given, str) else given)


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list of parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _check_finite(given: Json) -> Json:
    to_long_json(given)  # 1e999 was parsed as infinity, which a response could not echo
    return given


_Item = TypeVar("_Item")
Parts = Annotated[Array[_Item], BeforeValidator(_as_parts)]
Schema = Annotated[Json, AfterValidator(_check_finite)]
Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1, lt=2**63)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
StopStrings = Annotated[
    Array[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64),
    if_string(lambda text: [text]),
    AfterValidator(lambda texts: [text for text in texts if text]),
]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class Text(RequestModel):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class NonTextPart(RequestModel):
    """An image or a file in a tool result. It becomes a placeholder: an error would recur with every later turn."""

    type: str

    @property
    def text(self) -> str:
        return f"[{self.type:.40} left out: {ONLY_TEXT}]"


class _Part(Protocol):
    @property
    def text(self) -> str: ...


def join_parts(parts: Iterable[_Part]) -> str:
    return "".join(part.text for part in parts)


def tool_output(parts: Iterable[_Part]) -> str:
    """Joins the parts with newlines. A tool that returns a list sends a part for each item: 12 and 7 are not 127."""
    *first, last = [part.text for part in parts if part.text] or [""]
    return "".join(text if text.endswith("\n") else f"{text}\n" for text in first) + last


class Function(RequestModel):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(RequestModel):
    type: Literal["function"] = "function"
    function: Function


def filter_tools(tools: Sequence[Tool], allowed: set[str]) -> list[Tool]:
    if unknown := allowed - {tool.name for tool in tools}:
        raise invalid("tool_choice", f"it allows {min(unknown)!r:.70}, which is not among the tools.")
    return [tool for tool in tools if tool.name in allowed]


def encoded_call(call_id: str, name: str, arguments: Json) -> ToolCall:
    """Encodes the arguments with the spacing that models use, so that the prefix cache is likely to match."""
    return ToolCall(call_id, name, json.dumps(arguments, ensure_ascii=False))


def merge_consecutive(messages: Iterable[Message], roles: Collection[str]) -> Iterator[Message]:
    """Merges consecutive messages that have the same role, if it is one of `roles`."""
    for role, group in groupby(messages, lambda message: message.role):
        if role not in roles:
            yield from group
            continue
        run = list(group)
        yield Message(
            role,
            join_paragraphs(message.content for message in run),
            reasoning=join_paragraphs(message.reasoning for message in run),
            tool_calls=[call for message in run for call in message.tool_calls],
        )


def join_paragraphs(texts: Iterable[str | None]) -> str:
    return "\n\n".join(filter(None, texts))


def without_empty_continuation(messages: Sequence[Message]) -> Sequence[Message]:
    """In some protocols, a final assistant message is to be continued. We support only an empty one, and drop it."""
    if not messages or (last := messages[-1]).role != "assistant":
        return messages
    if last.content or last.reasoning or last.tool_calls:
        raise unsupported("an assistant's message at the end", "send the text to be continued to /v1/completions.")
    return messages[:-1]


def reasoning_signature(reasoning: str) -> str:
    """Encodes the reasoning into a field that clients send back unchanged, so that the next turn can restore it."""
    return _SIGNATURE_PREFIX + base64.b64encode(reasoning.encode()).decode()


def reasoning_from_signature(signature: str) -> str:
    """Returns "" for another server's signature, as when the conversation began there."""
    if signature.startswith(_SIGNATURE_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(signature.removeprefix(_SIGNATURE_PREFIX), validate=True).decode()
    return ""


class ApiRequest(RequestModel, ABC):
    """The body of a POST route."""

    @abstractmethod
    def respond(self, service: Service) -> Response:
        """Runs in a preprocessing thread, so it may render, tokenize and compile grammars."""


class CacheFields(RequestModel):
    cache_salt: str = Field("", max_length=1024)  # vLLM's: only requests with the same one share cached prefixes


class SamplingFields(CacheFields):
    seed: int = Field(-1, ge=-(2**63), lt=2**64)  # -1 is random, as in vLLM, llama.cpp and Ollama

    # None takes the model's default.
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1, lt=2**63)  # both 0 and -1 turn it off
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: float | None = Field(
        None, ge=1e-6, le=1e6, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )

    def base_settings(self, service: Service, logit_bias: Mapping[int, float] | None = None) -> GenerationSettings:
        """The settings that follow from the sampling fields alone."""
        sampling = service.defaults.sampling(
            top_k=self.top_k and max(self.top_k, 0),
            logit_bias=logit_bias,
            **{name: getattr(self, name) for name in _SAMPLING},
        )
        seed = None if self.seed == -1 else self.seed
        return GenerationSettings(sampling, service.processor.stop_token_ids, seed=seed, cache_salt=self.cache_salt)


def logprobs_count(logprobs: bool, top_logprobs: int) -> int | None:
    """The value for `Request.logprobs`."""
    if top_logprobs and not logprobs:
        raise invalid("top_logprobs", "it needs logprobs to be true.")
    return top_logprobs if logprobs else None
