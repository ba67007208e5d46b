"""The tool-call format of each model family. The parser, the grammar and the template code all follow this table."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import json
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ktransformers.chat.messages import ToolCall

NAME = re.compile(r"[\w.:/-]*")  # a tool's name
KEY_CHARACTER = r"""[^\s\x00-\x1f"'<>=:,()\[\]{}]"""  # in a key without quotes; for both Python and llguidance

ITEM = "item"  # the name of a list's elements, where arguments are nested elements

_NAMESPACE = "]<]minimax[>["  # a token of MiniMax-M3, which counts as a part of the tag after it
_ATOM = re.compile(rf"(?:{re.escape(_NAMESPACE)})?<[^<>\n]*>?|\n|(?:(?!{re.escape(_NAMESPACE)}<)[^<\n])+")


class Delimiters(NamedTuple):
    """The text before, between and after two items, exactly as the model was trained to write it."""

    start: str
    middle: str
    end: str


@dataclass(frozen=True)
class ToolCallFormat:
    name: str
    template_markers: tuple[str, ...]  # a template that uses the format contains all of these
    call: Delimiters  # around a name and its arguments
    calls: Delimiters = Delimiters("", "\n", "")  # noqa: RUF009 (immutable)
    parameter: Delimiters | None = None  # around a key and its value; None where the arguments are no tags
    before_string: str | None = None  # in place of `parameter.middle`, where that tells the value's type
    quote: str = ""  # around a string, where the arguments are Python's or Gemma's literals
    namespace: str = ""  # before every tag, where the arguments are nested elements named after their keys
    alias: str = ""  # another spelling of the first tag
    numbers_calls: bool = False  # as in "functions.name:0", which is also the id that a result must cite
    result_role: str = "tool"
    turn_ends: tuple[str, ...] = ()
    wrappers: tuple[str, ...] = ()  # around the content that follows reasoning

    @property
    def is_json(self) -> bool:
        """Whether the whole call, name included, is one JSON object."""
        return self.call.middle == _JSON.middle

    @property
    def is_python(self) -> bool:
        """Whether a call looks like name(key='value')."""
        return self.call.middle == "("

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """The tags that begin a call. The inner ones count too, because models leave out the outer ones."""
        return _tags(self.calls.start, self.call.start, self.alias)

    @cached_property
    def tags(self) -> tuple[str, ...]:
        return _tags(*self.calls, *self.call, *(self.parameter or ()), self.quote, self.alias)

    @cached_property
    def value_ends(self) -> tuple[str, ...]:
        """A value's end tag, with and without its newline, and the tags that follow if the model omits it."""
        assert self.parameter
        end = self.parameter.end.rstrip()
        return end, end.lstrip(), f"\n{self.parameter.start}", f"\n{self.call.end}"

    def write(self, calls: Sequence[ToolCall], first_number: int = 0) -> str:
        texts = (
            self.call.start + call.name + (f":{number}" if self.numbers_calls else "") + self._write_rest(call)
            for number, call in enumerate(calls, first_number)
        )
        return self.calls.start + self.calls.middle.join(texts) + self.calls.end

    def _write_rest(self, call: ToolCall) -> str:
        if self.quote:
            write = _python_arguments if self.is_python else _gemma_arguments
            return self.call.middle + write(decoded_arguments(call), self.quote) + self.call.end
        if self.namespace:
            return self.call.middle + _elements(decoded_arguments(call), self.namespace) + self.call.end
        if not self.parameter:
            return self.call.middle + (call.arguments.strip() or "{}") + self.call.end
        start, middle, end = self.parameter
        parameters = (
            f"{start}{key}{self.before_string or middle}{value}{end}"
            if isinstance(value, str)
            else f"{start}{key}{middle}{json.dumps(value, ensure_ascii=False)}{end}"
            for key, value in decoded_arguments(call).items()
        )
        return self.call.middle + "".join(parameters) + self.call.end


def _python_arguments(arguments: dict[str, Any], quote: str) -> str:
    """As in LFM2's templates, which write an object as JSON and a list as Python does."""
    escapes = str.maketrans({"\\": "\\\\", quote: f"\\{quote}", "\n": "\\n", "\r": "\\r"})

    def literal(value: object) -> str:
        if isinstance(value, str):
            return quote + value.translate(escapes) + quote
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else repr(value)

    return ", ".join(f"{key}={literal(value)}" for key, value in arguments.items())


def _gemma_arguments(arguments: dict[str, Any], quote: str) -> str:
    """Keys are bare and sorted at every level, and strings have no escapes."""

    def literal(value: object) -> str:
        if isinstance(value, dict):
            return f"{{{_gemma_arguments(value, quote)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(literal, value))}]"
        return quote + value + quote if isinstance(value, str) else json.dumps(value)

    return ",".join(f"{key}:{literal(arguments[key])}" for key in sorted(arguments, key=str.lower))


def _elements(value: object, namespace: str) -> str:
    """As in MiniMax-M3's template, which leaves out a key whose value is null."""
    if isinstance(value, dict):
        children = [(key, each) for key, each in value.items() if each is not None]
    elif isinstance(value, list):
        children = [(ITEM, each) for each in value]
    else:
        return value if isinstance(value, str) else "" if value is None else json.dumps(value)
    return "".join(f"{namespace}<{name}>{_elements(each, namespace)}{namespace}</{name}>" for name, each in children)


def decoded_arguments(call: ToolCall) -> dict[str, Any]:
    """Malformed JSON is wrapped in an object: clients resend a broken call with every turn, so it must not fail."""
    try:
        arguments = json.loads(call.arguments.strip() or "{}")
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": call.arguments}


def atoms(text: str) -> list[str]:
    """Splits markup into tags, newlines, and the text between them."""
    return _ATOM.findall(text)


def words(text: str) -> list[str]:
    """The atoms without whitespace. The parser accepts any whitespace between them."""
    return [word for atom in atoms(text) if (word := atom.strip())]


def _tags(*texts: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(word for text in texts for word in words(text) if word.startswith(("<", _NAMESPACE))))


_JSON = Delimiters('{"name": "', '", "arguments": ', "}")

HERMES = ToolCallFormat(
    "Hermes",
    ("<tool_call>",),
    Delimiters(f"<tool_call>\n{_JSON.start}", _JSON.middle, f"{_JSON.end}\n</tool_call>"),
)
GRANITE = ToolCallFormat(
    "Granite 3",
    ("<|tool_call|>", "<|start_of_role|>"),
    _JSON,
    Delimiters("<|tool_call|>[", ", ", "]"),
    alias="<tool_call>",  # what 3.1 writes, in plain tokens, whatever its prompt says
    result_role="tool_response",
    wrappers=("<response>", "</response>"),
)
QWEN_XML = ToolCallFormat(
    "Qwen XML",
    ("<tool_call>", "<function=", "<parameter="),
    Delimiters("<tool_call>\n<function=", ">\n", "</function>\n</tool_call>"),
    parameter=Delimiters("<parameter=", ">\n", "\n</parameter>\n"),
)
MIMO_V2 = replace(
    QWEN_XML,
    name="MiMo-V2",
    calls=Delimiters("", "", ""),
    parameter=Delimiters("<parameter=", ">", "</parameter>\n"),
)
MIMO_V2_6 = replace(
    MIMO_V2,
    name="MiMo-V2.6",
    call=Delimiters("<tool_call><function=", ">", "</function></tool_call>"),
    parameter=Delimiters("<parameter=", ">", "</parameter>"),
)
NEMOTRON_V2 = ToolCallFormat("Nemotron v2", ("<TOOLCALL>",), _JSON, Delimiters("<TOOLCALL>[", ", ", "]</TOOLCALL>"))
GEMMA_4 = ToolCallFormat(
    "Gemma 4",
    ("<|tool_call>", '<|"|>'),
    Delimiters("<|tool_call>call:", "{", "}<tool_call|>"),
    Delimiters("", "", ""),
    quote='<|"|>',
    turn_ends=("<turn|>", "<|tool_response>"),
)
LFM2 = ToolCallFormat(
    "LFM2",
    ("<|tool_call_start|>",),
    Delimiters("", "(", ")"),
    Delimiters("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    quote='"',
)
LFM2_5 = replace(LFM2, name="LFM2.5", quote="'")
GLM_4_5 = ToolCallFormat(
    "GLM-4.5",
    ("<tool_call>", "<arg_key>"),
    Delimiters("<tool_call>", "\n", "</tool_call>"),
    parameter=Delimiters("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    turn_ends=("<|observation|>", "<|user|>"),
)
GLM_4_7 = replace(
    GLM_4_5,
    name="GLM-4.7",
    template_markers=("<tool_call>", "</arg_key><arg_value>"),
    call=Delimiters("<tool_call>", "", "</tool_call>"),
    calls=Delimiters("", "", ""),
    parameter=Delimiters("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
)
KIMI = ToolCallFormat(
    "Kimi-K2",
    ("<|tool_calls_section_begin|>",),
    Delimiters("<|tool_call_begin|>functions.", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    Delimiters("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
    numbers_calls=True,
    turn_ends=("<|im_end|>",),
)
MINIMAX = ToolCallFormat(
    "MiniMax-M2",
    ("<minimax:tool_call>",),
    Delimiters('<invoke name="', '">\n', "</invoke>"),
    Delimiters("<minimax:tool_call>\n", "\n", "\n</minimax:tool_call>"),
    Delimiters('<parameter name="', '">', "</parameter>\n"),
)
MINIMAX_M3 = ToolCallFormat(
    "MiniMax-M3",
    (_NAMESPACE,),
    Delimiters(f'{_NAMESPACE}<invoke name="', '">', f"{_NAMESPACE}</invoke>"),
    Delimiters(f"{_NAMESPACE}<tool_call>\n", "\n", f"\n{_NAMESPACE}</tool_call>"),
    namespace=_NAMESPACE,
)
DEEPSEEK_V3 = ToolCallFormat(
    "DeepSeek-V3",
    ("<｜tool▁calls▁begin｜>", "```json"),
    Delimiters("<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n", "\n```<｜tool▁call▁end｜>"),
    Delimiters("<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>"),
)
DEEPSEEK_V3_1 = ToolCallFormat(
    "DeepSeek-V3.1",
    ("<｜tool▁calls▁begin｜>",),
    Delimiters("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
    Delimiters("<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>"),
)
DEEPSEEK_V3_2 = ToolCallFormat(
    "DeepSeek-V3.2",
    ("｜DSML｜", "function_calls>"),
    Delimiters('<｜DSML｜invoke name="', '">\n', "</｜DSML｜invoke>"),
    Delimiters("<｜DSML｜function_calls>\n", "\n", "\n</｜DSML｜function_calls>"),
    Delimiters('<｜DSML｜parameter name="', '" string="false">', "</｜DSML｜parameter>\n"),
    before_string='" string="true">',
)
DEEPSEEK_V4 = replace(
    DEEPSEEK_V3_2,
    name="DeepSeek-V4",
    template_markers=("｜DSML｜", "tool_calls>"),
    calls=Delimiters("<｜DSML｜tool_calls>\n", "\n", "\n</｜DSML｜tool_calls>"),
)
# Reasoning and content are messages too, so harmony has a parser and a grammar of its own.
HARMONY = ToolCallFormat(
    "gpt-oss",
    ("<|channel|>",),
    Delimiters("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "<|call|>"),
    Delimiters("", "<|end|><|start|>assistant", "<|return|>"),
    turn_ends=("<|call|>", "<|return|>"),
)

# If one format's template markers include another's, it must come first.
FORMATS = (
    *(HARMONY, KIMI, MINIMAX_M3, MINIMAX, DEEPSEEK_V3_2, DEEPSEEK_V4, DEEPSEEK_V3, DEEPSEEK_V3_1),
    *(GEMMA_4, LFM2, LFM2_5, NEMOTRON_V2, GRANITE, QWEN_XML, MIMO_V2, MIMO_V2_6, GLM_4_7, GLM_4_5, HERMES),
)


def detect_formats(template: str, added_tokens: Container[str]) -> list[ToolCallFormat]:
    """The candidate formats, best first. The added tokens decide only if the template shows no format."""
    found = [tool_format for tool_format in FORMATS if all(sign in template for sign in tool_format.template_markers)]
    if "<|message|>" not in added_tokens and HARMONY in found:
        found.remove(HARMONY)
    return found or [each for each in (KIMI, DEEPSEEK_V3, LFM2) if each.openers[0] in added_tokens]
