"""Builds the grammar of a whole output: reasoning, content and tool calls. It must agree with the parsers."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import llguidance

from ktransformers.chat.lark import ANY_TEXT, GAP, Lark, check_schema, compile_schema, either, literal
from ktransformers.chat.matchers import is_possible, walk
from ktransformers.chat.messages import Chat, Tool
from ktransformers.chat.reasoning import ReasoningMarkers, ReasoningState
from ktransformers.chat.schemas import Schema, allowed_types, branches, string_conditions, values_of
from ktransformers.chat.tool_formats import HARMONY, Delimiters, ToolCallFormat, atoms
from ktransformers.errors import KTransformersError

_BEYOND_PROPERTIES = {
    *("$ref", "allOf", "anyOf", "oneOf", "const", "enum", "patternProperties", "minProperties", "maxProperties")
}
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
_KEY = re.compile(r'[^<>"\s]([^<>"\n]*[^<>"\s])?')
_ATOM = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)  # in a pattern: an escape, a class or a character
_ANCHORS = {"^", "$", r"\A", r"\z"}
_FLAGS = re.compile(r"\(\?[a-zA-Z-]+\)")  # inline flags, which would also apply to later alternatives


def needs_grammar(chat: Chat) -> bool:
    is_free = chat.tool_choice == "auto" and not any(tool.is_strict for tool in chat.tools)
    return chat.schema is not None or (bool(chat.tools) and not is_free)


def json_grammar(lark: Lark, schema: Schema) -> str:
    check_schema(schema, "the response's schema")
    return f"{GAP} {lark.json(schema, may_indent=True)}"


def output_grammar(
    lark: Lark, chat: Chat, tool_format: ToolCallFormat, reasoning: ReasoningMarkers, thinking: ReasoningState
) -> str:
    """The expression for all that the model may generate for this chat."""
    tools = [tool for tool in chat.tools if chat.tool_choice != "none" and chat.required_tool in (None, tool.name)]
    content = None if chat.schema is None else json_grammar(lark, chat.schema)
    if tool_format is HARMONY:
        return _harmony(lark, chat, tools, content)

    openers = tool_format.openers if chat.tools else ()
    head = atoms(tool_format.calls.start + tool_format.call.start)
    rest = _rest_of_calls(lark, tool_format, tools, chat.max_calls is None) if tools else None

    def after(opener: str) -> str:
        place = 0 if opener == tool_format.alias else head.index(opener)
        return f"{lark.fixed(''.join(head[place + 1 :]))} {rest}"

    def calls_after(text: str) -> list[str]:
        return [f"{lark.through(text, opener)} {after(opener)}" for opener in openers if rest]

    if content is None and chat.tool_choice != "required":  # reasoning is then text like any other
        text = lark.text_without(openers)
        return either([text, *calls_after(text)])

    answers = [
        f"{GAP} {lark.fixed(opener)} {after(opener)}" for opener in (head[0], tool_format.alias) if opener and rest
    ]
    answer = lark.rule(either([*answers, content] if content and chat.tool_choice != "required" else answers))
    if thinking not in ("open", "possible"):
        return answer
    thought = lark.text_without([reasoning.end, *openers])
    reasoned = either([f"{lark.through(thought, reasoning.end)} {answer}", *calls_after(thought)])
    if thinking == "open":
        return reasoned
    direct = f"{GAP} {lark.fixed(reasoning.answer_start)} {answer}" if reasoning.answer_start else answer
    return either([direct, f"{GAP} {lark.fixed(reasoning.start)} {reasoned}"])


def _rest_of_calls(lark: Lark, tool_format: ToolCallFormat, tools: Sequence[Tool], are_parallel: bool) -> str:
    """The expression for the tool calls, from the first tool's name on."""
    number = '":" /[0-9]{1,4}/' if tool_format.numbers_calls else ""
    middle = lark.fixed(tool_format.call.middle)
    named = either(
        f"{lark.fixed(tool.name)} {number} {middle} {_arguments_grammar(lark, tool_format, tool)}" for tool in tools
    )
    call = lark.rule(f"{named} {lark.fixed(tool_format.call.end)}")
    more = (
        f"({lark.fixed(tool_format.calls.middle)} {lark.fixed(tool_format.call.start)} {call})*" if are_parallel else ""
    )
    return lark.rule(f"{call} {more} {lark.fixed(tool_format.calls.end)}")


def _harmony(lark: Lark, chat: Chat, tools: Sequence[Tool], content: str | None) -> str:
    """The expression for gpt-oss. A call ends the turn, and its recipient may come before or after its channel."""
    fixed, text = lark.fixed, lark.text_without(HARMONY.tags)
    channel, message = fixed("<|channel|>"), fixed("<|message|>")
    is_free = content is None and chat.tool_choice != "required"
    asides = either(['"analysis"', '"commentary"'] if is_free else ['"analysis"'])
    aside = f"{channel} {asides} {message} {lark.through(text, '<|end|>')} {fixed('<|start|>assistant')}"

    endings = [] if chat.tool_choice == "required" else [f'{channel} "final" {message} {content or text}']
    kind = lark.rule(f'(" " {fixed("<|constrain|>")}? "json")?')
    for tool in tools:
        recipient = f'" " "to=functions." {fixed(tool.name)}'
        header = either([f'{channel} "commentary" {recipient}', f'{recipient} {channel} "commentary"'])
        endings.append(f"{header} {kind} {message} {_arguments_grammar(lark, HARMONY, tool)}")
    return f"({aside})* {either(endings)}"


def _arguments_grammar(lark: Lark, tool_format: ToolCallFormat, tool: Tool) -> str:
    schema = {"type": "object", **({"properties": {}} if tool.parameters is None else tool.parameters)}
    return lark.from_schema(
        _write_arguments, schema, f"the parameters of the tool {tool.name!r:.80}", tool_format, tool.is_strict
    )


def _write_arguments(lark: Lark, schema: dict[str, Any], tool_format: ToolCallFormat, is_strict: bool) -> str:
    """Returns the expression for a tool's arguments. This function and all below it run in the sandbox."""
    if schema["type"] != "object":
        raise KTransformersError("their type must be 'object'.")
    if not is_strict:
        schema = _without_hard_patterns(schema)
    compile_schema(schema, is_strict)
    is_plain = _BEYOND_PROPERTIES.isdisjoint(schema)
    if is_plain and "properties" in schema and set(schema.get("required", ())) <= set(schema["properties"]):
        schema.setdefault("additionalProperties", False)  # JSON Schema allows more keys, but no tool wants them
    if tool_format.parameter is None:
        return lark.json(schema, is_strict)
    return _TaggedParameters(lark, tool_format, tool_format.parameter, schema, is_strict).parameters()


class _TaggedParameters:
    """The grammar of arguments in XML-like tags. Strings have no quotes there, so `%json` serves only other types."""

    def __init__(
        self, lark: Lark, tool_format: ToolCallFormat, delimiters: Delimiters, root: Schema, is_strict: bool
    ) -> None:
        self._lark = lark
        self._tool_format = tool_format
        self._delimiters = delimiters
        self._root = root
        self._is_strict = is_strict

    def parameters(self) -> str:
        lark, root = self._lark, self._root
        if beyond := _BEYOND_PROPERTIES.intersection(root):
            self._refuse_if_strict(f"{min(beyond)!r} at their top level")
        others, required = root.get("additionalProperties", True), root.get("required", ())
        properties = dict(root.get("properties", {}))
        properties |= {key: others for key in required if key not in properties}
        if not properties or beyond:
            value = self._value(True if beyond else others)
            return f"({lark.fixed(self._delimiters.start)} /[A-Za-z0-9_.-]{{1,64}}/ {value})*" if value else ""

        expressions = []
        for key, schema in properties.items():
            value = self._value(schema)
            if value and _KEY.fullmatch(key):
                expressions.append(
                    f"({lark.fixed(self._delimiters.start)} {literal(key)} {value}){'?' * (key not in required)}"
                )
            elif key in required:
                raise KTransformersError(f"the {self._tool_format.name} format cannot express {key!r:.80}.")
        return " ".join(expressions)

    def _value(self, schema: object) -> str | None:
        """The expression for a value and the tags around it, or None if no value fits the schema."""
        lark, (_, middle, end) = self._lark, self._delimiters
        found = [(branch, allowed_types(branch)) for branch in branches(schema, self._root)]
        if any("$ref" in part for branch, _ in found for part in branch):  # nothing is known of what it refers to
            return None if self._is_strict else self._value(True)
        choices = []
        if others := sorted({kind for _, types in found for kind in types} - {"string"}):
            value = lark.json(self._standalone({"allOf": [schema, {"type": others}]}), self._is_strict)
            choices.append(f"{value} {lark.fixed(end)}")

        # The parser would read a string that looks like another type as that type, and it might then break the schema.
        is_ambiguous = not self._tool_format.before_string and any(
            types - {"string", "null", "boolean"} and not _ANNOTATIONS.issuperset(part)
            for branch, types in found
            for part in branch
        )
        unambiguous = [r"~/\s*[-0-9\[{](?s:.*)/"] * is_ambiguous
        tag, after = end.rstrip(), end[len(end.rstrip()) :]
        choices = [f"{lark.fixed(middle)} {choice}" for choice in choices]
        if string := self._string([branch for branch, types in found if "string" in types], unambiguous, tag):
            choices.append(f"{lark.fixed(self._tool_format.before_string or middle)} {string} {lark.fixed(after)}")
        return lark.rule(either(choices)) if choices else None

    def _string(self, found: list[list[Schema]], conditions: list[str], tag: str) -> str | None:
        """The expression for a string and its end tag. None if no string fits, as the model would get stuck in one."""

        def write(lark: Lark) -> str:
            return lark.through(lark.text_without(self._tool_format.value_ends, *conditions), tag)

        if not found:
            return None
        if all(alternatives := [" & ".join(self._conditions(branch)) for branch in found]):
            conditions = [either(alternatives), *conditions]
        trial = Lark({})
        source = trial.source(write(trial))
        if conditions and not is_possible(source):
            return None
        if any("pattern" in part for branch in found for part in branch):
            walk(source)
        return write(self._lark)

    def _conditions(self, branch: list[Schema]) -> Iterator[str]:
        for part in branch:
            if (values := values_of(part)) is not None:
                yield either(literal(value) for value in values if isinstance(value, str))
            if "minLength" in part:
                yield f"/(?s:.{{{int(part['minLength'])},}})/"
            if "maxLength" in part:
                yield f"/(?s:.{{0,{int(part['maxLength'])}}})/"
            if "pattern" in part:
                if search := _search(part["pattern"]):
                    yield search
                else:
                    self._refuse_if_strict("a 'pattern' with flags, or with an anchor inside it,")
            if "format" in part:
                self._refuse_if_strict("a string's 'format'")

    def _standalone(self, schema: Schema) -> Schema:
        """Embeds the tool's whole schema in a parameter's schema, so that its `$ref`s still resolve."""
        moved = _with_moved_references(schema)
        return schema if moved == schema else {**moved, "$defs": {"tool": _with_moved_references(self._root)}}

    def _refuse_if_strict(self, what: str) -> None:
        if self._is_strict:
            raise KTransformersError(f"in the {self._tool_format.name} format, {what} is not supported.")


def _search(pattern: str) -> str | None:
    """Converts a schema's pattern, which may match anywhere, to a lexeme. None if it has flags or inner anchors."""
    if _FLAGS.search(pattern):
        return None
    choices = []
    for parts in _alternatives(pattern):
        before, parts = ("", parts[1:]) if parts[:1] == ["^"] else (ANY_TEXT, parts)
        after, parts = ("", parts[:-1]) if parts[-1:] == ["$"] else (ANY_TEXT, parts)
        if not _ANCHORS.isdisjoint(parts):
            return None
        choices.append(f"({before} /(?:{llguidance.regex_to_lark(''.join(parts), 'dw')})/ {after})")
    return either(choices)


def _alternatives(pattern: str) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    depth = 0
    for atom in _ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    return alternatives


def _without_hard_patterns(schema: Any) -> Any:
    """Drops the patterns that llguidance rejects, such as the look-arounds that are common for e-mail addresses."""
    if isinstance(schema, list):
        return list(map(_without_hard_patterns, schema))
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: value if key in ("const", "enum") else _without_hard_patterns(value)
        for key, value in schema.items()
        if key != "pattern" or not isinstance(value, str) or _can_enforce(schema)
    }


def _can_enforce(schema: Schema) -> bool:
    try:
        compile_schema({"type": "string", **string_conditions(schema)}, is_strict=False)
    except KTransformersError:
        return False
    return True


def _with_moved_references(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_with_moved_references, schema))
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _with_moved_references(value) for key, value in schema.items()}
    if isinstance(reference := moved.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/tool{reference[1:]}"
    if isinstance(moved.get("$id"), str):  # it would change what "#" means
        del moved["$id"]
    return moved
