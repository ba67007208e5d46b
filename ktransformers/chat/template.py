"""A chat template, and what it can do. Templates differ too much to be read, so small chats try them out."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ktransformers.chat.detokenizer import Vocabulary
from ktransformers.chat.messages import ToolCall
from ktransformers.chat.rendering import render_chat
from ktransformers.chat.sandbox import LimitExceeded
from ktransformers.chat.tool_formats import HARMONY, HERMES, ToolCallFormat, detect_formats
from ktransformers.engine.cancellation import Cancelled
from ktransformers.errors import KTransformersError

Json = dict[str, Any]

_RESERVED = {"self", "messages", "conversations", "available_tools"}
_CALL = ToolCall("functions.probe_tool:0", "probe_tool", '{"probe_key":  "probe_value"}')  # `tojson` would drop a space
_ARGUMENTS = json.loads(_CALL.arguments)
_TOOL: Json = {"name": _CALL.name, "description": "", "parameters": {"type": "object", "properties": {}}}

QUESTION = {"role": "user", "content": "probe_question"}
ANSWER = {"role": "assistant", "content": "probe_answer"}


@dataclass(frozen=True)
class TemplateCapabilities:
    """What the template cannot do, the history must do for it. By default, that is everything."""

    tool_format: ToolCallFormat = HERMES
    describes_tools: bool = False
    takes_name_only_tools: bool = True  # with only a name
    arguments: Literal["text", "decoded"] | None = None  # None if it cannot write a call
    result_role: str | None = None


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary, for_tools: bool) -> None:
        """`for_tools` chooses, where a tokenizer has several."""
        self._tokenizer = vocabulary.tokenizer
        sources = self._tokenizer.chat_template
        if isinstance(sources, dict):
            sources = (for_tools and sources.get("tool_use")) or sources.get("default")
        self.source: str = sources or ""
        self._has_hit_limit = False  # once a probe has met a limit, each further one would take as long

        candidates = (
            self._probe_capabilities(tool_format) for tool_format in detect_formats(self.source, vocabulary.added)
        )
        self.capabilities = next(filter(None, candidates), TemplateCapabilities())

        system = {"role": "system", "content": "probe_first"}
        tools = [_TOOL] if for_tools and self.capabilities.describes_tools else []
        first = self.probe([system, QUESTION], tools)
        self.takes_system = "probe_first" in first
        self.drops_system = bool(first) and not self.takes_system
        both = self.probe([system, QUESTION, ANSWER, {"role": "system", "content": "probe_later"}, QUESTION], tools)
        self.takes_later_system = "probe_first" in both and "probe_later" in both
        # Two plain turns, which show the tokens that frame a message.
        self.turns = self.probe([*[system] * self.takes_system, QUESTION, ANSWER, QUESTION])

    def render(self, messages: Sequence[Json], tools: Sequence[Json], options: Mapping[str, Any]) -> str:
        if not self.source:
            raise KTransformersError(
                "the model has no chat template, so it can only continue plain text. "
                "Start with --chat-template FILE to give it one."
            )
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        if reserved := options.keys() & {*_RESERVED, *parameters, *self._tokenizer.special_tokens_map}:
            raise KTransformersError(f"{min(reserved)!r} is reserved, and cannot be an option of the chat template.")
        wrapped = [{"type": "function", "function": tool} for tool in tools] or None
        if wrapped and "available_tools" in self.source:  # Granite 3.3's name for them
            options = {**options, "available_tools": wrapped}
        return render_chat(self._tokenizer, self.source, messages, wrapped, options)

    def probe(self, messages: Sequence[Json], tools: Sequence[Json] = (), options: Json | None = None) -> str:
        """Empty if the template fails on the chat."""
        try:
            return "" if self._has_hit_limit else self.render(messages, tools, options or {})
        except Cancelled:
            raise
        except KTransformersError as error:
            self._has_hit_limit = isinstance(error, LimitExceeded)
            return ""

    def probe_call(
        self,
        arguments: str | Json | None = _ARGUMENTS,
        result_role: str | None = None,
        fields: Json | None = None,
        options: Json | None = None,
    ) -> str:
        """An answer with more `fields` and, unless `arguments` is None, a call. Then a result, if it has a role."""
        answer: Json = ANSWER | (fields or {})
        if arguments:
            function = {"name": _CALL.name, "arguments": arguments}
            answer["tool_calls"] = [{"id": _CALL.id, "type": "function", "function": function}]
        result = {"role": result_role, "content": "probe_result", "tool_call_id": _CALL.id, "name": _CALL.name}
        return self.probe([QUESTION, answer, result] if result_role else [QUESTION, answer], [_TOOL], options)

    def _probe_capabilities(self, tool_format: ToolCallFormat) -> TemplateCapabilities | None:
        """None if the template turns out to write calls in some other way."""
        rendered = {
            "text": self.probe_call(_CALL.arguments),
            "decoded": self.probe_call(_ARGUMENTS),
        }
        written = _squeezed(_CALL.arguments if tool_format is HARMONY else tool_format.write([_CALL]))
        fits = {form for form, text in rendered.items() if written in _squeezed(text)}
        if not fits and "probe_value" in rendered["decoded"]:
            return None
        # Some lose the content beside a call, or put it after. Text is better, as it keeps the model's own tokens.
        fits = {form for form in fits if "probe_answer" in rendered[form].rpartition("probe_key")[0]}
        is_verbatim = "text" in fits and _CALL.arguments in rendered["text"]
        arguments: Literal["text", "decoded"] | None = "text" if is_verbatim else "decoded" if fits else None

        roles = (tool_format.result_role, "tool")
        probe = _ARGUMENTS if arguments == "decoded" else _CALL.arguments if arguments else None
        return TemplateCapabilities(
            tool_format,
            describes_tools=_CALL.name in self.probe([QUESTION], [_TOOL]),
            takes_name_only_tools=bool(self.probe([QUESTION], [{"name": _CALL.name}])),
            arguments=arguments,
            result_role=next((role for role in roles if "probe_result" in self.probe_call(probe, role)), None),
        )


def _squeezed(text: str) -> str:
    return "".join(text.split())
