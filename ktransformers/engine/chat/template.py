"""A chat template, and what it can do. Templates differ too much to be read, so small chats try them out."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ktransformers.engine.chat.dialects import HARMONY, HERMES, Dialect, dialects_of
from ktransformers.engine.chat.messages import Call
from ktransformers.engine.chat.vocabulary import Vocabulary
from ktransformers.errors import KTransformersError, first_line

Json = dict[str, Any]

_RESERVED = {"self", "messages", "conversations", "available_tools"}
_CALL = Call("functions.probe_tool:0", "probe_tool", '{"probe_key":  "probe_value"}')  # `tojson` would drop a space
_TOOL: Json = {"name": _CALL.name, "description": "", "parameters": {"type": "object", "properties": {}}}
_USER = {"role": "user", "content": "probe_question"}


@dataclass(frozen=True)
class Skills:
    """What the template cannot do, the history must do for it. By default, that is everything."""

    dialect: Dialect = HERMES
    describes_tools: bool = False
    takes_bare_tools: bool = True  # with only a name
    arguments: Literal["text", "decoded"] | None = None  # None if it cannot write a call
    result_role: str | None = None


class Template:
    def __init__(self, vocabulary: Vocabulary, for_tools: bool) -> None:
        """`for_tools` chooses, where a tokenizer has several."""
        self._tokenizer = vocabulary.tokenizer
        sources = self._tokenizer.chat_template
        if isinstance(sources, dict):
            sources = (for_tools and sources.get("tool_use")) or sources.get("default")
        self.source: str = sources or ""

        candidates = (self._skills_in(dialect) for dialect in dialects_of(self.source, vocabulary.added))
        self.skills = next(filter(None, candidates), Skills())

        system, answer = {"role": "system", "content": "probe_first"}, {"role": "assistant", "content": "probe_answer"}
        tools = [_TOOL] if for_tools and self.skills.describes_tools else []
        first = self._try([system, _USER], tools)
        self.takes_system = "probe_first" in first
        self.drops_system = bool(first) and not self.takes_system
        both = self._try([system, _USER, answer, {"role": "system", "content": "probe_later"}, _USER], tools)
        self.takes_later_system = "probe_first" in both and "probe_later" in both

    def render(self, messages: Sequence[Json], tools: Sequence[Json], options: Mapping[str, Any]) -> str:
        if not self.source:
            raise KTransformersError("the model has no chat template, so it can only continue plain text.")
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        if reserved := options.keys() & {*_RESERVED, *parameters, *self._tokenizer.special_tokens_map}:
            raise KTransformersError(f"{min(reserved)!r} is reserved, and cannot be an option of the chat template.")
        wrapped = [{"type": "function", "function": tool} for tool in tools] or None
        if wrapped and "available_tools" in self.source:  # Granite 3.3's name for them
            options = {**options, "available_tools": wrapped}
        try:
            return self._tokenizer.apply_chat_template(
                messages, wrapped, chat_template=self.source, add_generation_prompt=True, tokenize=False, **options
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise KTransformersError(
                f"the model's chat template fails on this conversation: {first_line(error)}"
            ) from error

    def _skills_in(self, dialect: Dialect) -> Skills | None:
        """None if the template turns out to write calls in some other way."""
        rendered = {
            "text": self._try_call(_CALL.arguments),
            "decoded": self._try_call(json.loads(_CALL.arguments)),
        }
        written = _squeezed(_CALL.arguments if dialect is HARMONY else dialect.write([_CALL]))
        fits = {form for form, text in rendered.items() if written in _squeezed(text)}
        if not fits and "probe_value" in rendered["decoded"]:
            return None
        # Some lose the content beside a call, or put it after. Text is better, as it keeps the model's own tokens.
        fits = {form for form in fits if "probe_answer" in rendered[form].rpartition("probe_key")[0]}
        is_verbatim = "text" in fits and _CALL.arguments in rendered["text"]
        arguments: Literal["text", "decoded"] | None = "text" if is_verbatim else "decoded" if fits else None

        roles = (dialect.result_role, "tool")
        probe = json.loads(_CALL.arguments) if arguments == "decoded" else _CALL.arguments if arguments else None
        return Skills(
            dialect,
            describes_tools=_CALL.name in self._try([_USER], [_TOOL]),
            takes_bare_tools=bool(self._try([_USER], [{"name": _CALL.name}])),
            arguments=arguments,
            result_role=next((role for role in roles if "probe_result" in self._try_call(probe, role)), None),
        )

    def _try_call(self, arguments: str | Json | None, result_role: str | None = None) -> str:
        answer: Json = {"role": "assistant", "content": "probe_answer"}
        if arguments:
            function = {"name": _CALL.name, "arguments": arguments}
            answer["tool_calls"] = [{"id": _CALL.id, "type": "function", "function": function}]
        result = {"role": result_role, "content": "probe_result", "tool_call_id": _CALL.id, "name": _CALL.name}
        return self._try([_USER, answer, result] if result_role else [_USER, answer], [_TOOL])

    def _try(self, messages: Sequence[Json], tools: Sequence[Json]) -> str:
        try:
            return self.render(messages, tools, {})
        except KTransformersError:
            return ""


def _squeezed(text: str) -> str:
    return "".join(text.split())
