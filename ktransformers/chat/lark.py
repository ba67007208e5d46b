"""Writes a grammar in llguidance's variant of Lark, and translates JSON schemas into it.

Schemas are untrusted, so `_translate` and all below it run in the sandbox, where they may recurse and call llguidance.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import llguidance

from ktransformers.chat.matchers import begin_schema, is_possible, walk
from ktransformers.chat.messages import Tool
from ktransformers.chat.sandbox import Sandbox, TimeLimit
from ktransformers.chat.schemas import (
    Schema,
    allowed_types,
    branches,
    check_references,
    patterned_strings,
    schema_text,
    string_conditions,
    values_of,
)
from ktransformers.chat.tool_formats import ToolCallFormat, atoms
from ktransformers.engine.cancellation import Cancelled
from ktransformers.errors import KTransformersError

MAX_SECONDS_EACH, MAX_SECONDS_IN_ALL = 3, 15  # for checking the schemas of one request
MAX_GRAMMAR = 2**24  # characters

GAP = r"/[ \n]{1,3}/?"  # all whitespace is bounded, or a small model might write nothing else

_ANY_TEXT = "/(?s:.*)/"
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,32}"}  # forbidding indentation hurts the output
_BEYOND_PROPERTIES = {
    *("$ref", "allOf", "anyOf", "oneOf", "const", "enum", "patternProperties", "minProperties", "maxProperties")
}
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
_KEY = re.compile(r'[^<>"\s]([^<>"\n]*[^<>"\s])?')
_ATOM = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)  # in a pattern: an escape, a class or a character
_ANCHORS = {"^", "$", r"\A", r"\z"}
_FLAGS = re.compile(r"\(\?[a-zA-Z-]+\)")  # inline flags, which would also apply to later alternatives

_SANDBOX = Sandbox(__name__, workers=8)


class Lark:
    """The rules of one grammar. Each method returns an expression for use in others."""

    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        self._marker_tokens = marker_tokens
        self._rules: dict[str, str] = {}  # each rule's body, by its name and options
        self._size = 0
        self._limit = TimeLimit(MAX_SECONDS_IN_ALL)

    def source(self, start: str) -> str:
        lines = (f"{head}: {body}" for head, body in self._rules.items())
        return "\n".join(["%llguidance {}", f"start: {start}", *lines])

    def response(self, schema: Schema) -> str:
        """Matches content that is JSON and fits the schema."""
        value = self._from_schema(schema, "the response's schema", tool_format=None, is_strict=True)
        return f"{GAP} {value}"

    def arguments(self, tool: Tool, tool_format: ToolCallFormat) -> str:
        schema = {"type": "object", **({"properties": {}} if tool.parameters is None else tool.parameters)}
        return self._from_schema(schema, f"the parameters of the tool {tool.name!r:.80}", tool_format, tool.is_strict)

    def fixed(self, text: str) -> str:
        """Matches exactly `text`, with a lexeme per atom as the lexer cannot backtrack. A marker must be its token."""
        tokens = self._marker_tokens
        return " ".join(f"<[{tokens[atom]}]>" if atom in tokens else _literal(atom) for atom in atoms(text))

    def json(self, schema: Schema, is_strict: bool = True, may_indent: bool = False) -> str:
        """Matches JSON that fits the schema. Unless `is_strict`, keywords that llguidance lacks are ignored."""
        options = {**(_INDENTED if may_indent else _ONE_LINE), "lenient": not is_strict}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options}, allow_nan=False)}")

    def text_without(self, markers: Collection[str], *conditions: str) -> str:
        """Matches text that contains none of the markers, and that matches each regular expression in `conditions`."""
        banned = [f"~({_ANY_TEXT} {either(map(_literal, markers))} {_ANY_TEXT})"] if markers else []
        return self._define("TEXT", "", " & ".join([_ANY_TEXT, *banned, *conditions]))

    def through(self, text: str, marker: str) -> str:
        """Matches `text` up to and including the first `marker`, however that is tokenized."""
        return self._define("through", "[lazy]", f"{text} {_literal(marker)}")

    def rule(self, body: str) -> str:
        return self._define("rule", "", body)

    def _from_schema(self, schema: Schema, owner: str, tool_format: ToolCallFormat | None, is_strict: bool) -> str:
        """Translates the schema in the sandbox, and adds its rules. `owner` is for errors."""
        markers, limit = tuple(self._marker_tokens.items()), TimeLimit(MAX_SECONDS_EACH)
        with enforcing(owner):
            text = schema_text(schema)
            expression, rules = _SANDBOX.call(_translate, text, markers, tool_format, is_strict, limit=limit)
        with enforcing("so many schemas at once"):
            self._limit.spent += limit.spent
            self._limit.check()
            for head, body in rules.items():
                self._add(head, body)
        return expression

    def _define(self, prefix: str, options: str, body: str) -> str:
        """Names a rule by the hash of its body, so that grammars can be merged. Upper case makes it a lexeme."""
        digest = hashlib.sha256(body.encode(errors="surrogatepass")).hexdigest()[:24]
        name = f"{prefix}_{digest.upper() if prefix.isupper() else digest}"
        self._add(name + options, body)
        return name

    def _add(self, head: str, body: str) -> None:
        self._size += 0 if head in self._rules else len(body)
        if self._size > MAX_GRAMMAR:
            raise KTransformersError(f"the grammar is longer than the limit of {MAX_GRAMMAR:,} characters.")
        self._rules[head] = body


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


@contextmanager
def enforcing(owner: str) -> Iterator[None]:
    """Prefixes any error in the `with` body with "cannot enforce" and the schema's owner."""
    try:
        yield
    except Cancelled:
        raise
    except KTransformersError as error:
        raise KTransformersError(f"cannot enforce {owner}: {error!s:.300}") from None


@lru_cache(maxsize=4096)  # agents send the same tools with every turn; a worker that grows large is replaced
def _translate(
    text: str, markers: tuple[tuple[str, int], ...], tool_format: ToolCallFormat | None, is_strict: bool
) -> tuple[str, dict[str, str]]:
    """The expression and the rules for a tool's schema, or for the response's if there is no `tool_format`."""
    schema, lark = json.loads(text), Lark(dict(markers))
    check_references(schema)
    begin_schema()
    if tool_format:
        return _arguments(lark, schema, tool_format, is_strict), lark._rules
    _check_schema(schema, is_strict)
    return lark.json(schema, may_indent=True), lark._rules


def _check_schema(schema: Schema, is_strict: bool) -> None:
    """Compiles the schema on its own, so that an error names the schema and not a line of our grammar."""

    def source(of: Schema) -> str:
        lark = Lark({})
        return lark.source(lark.json(of, is_strict))

    if not is_possible(source(schema)):
        raise KTransformersError("no value fits it.")
    for string in patterned_strings(schema):  # in an array, which compiles even if no such string exists
        walk(source({"type": "array", "items": string}), b'["')


def _arguments(lark: Lark, schema: dict[str, Any], tool_format: ToolCallFormat, is_strict: bool) -> str:
    if schema["type"] != "object":
        raise KTransformersError("their type must be 'object'.")
    if not is_strict:
        schema = _without_hard_patterns(schema)
    _check_schema(schema, is_strict)
    is_plain = _BEYOND_PROPERTIES.isdisjoint(schema)
    if is_plain and "properties" in schema and set(schema.get("required", ())) <= set(schema["properties"]):
        schema.setdefault("additionalProperties", False)  # JSON Schema allows more keys, but no tool wants them
    if tool_format.parameter is None:
        return lark.json(schema, is_strict)
    return _TaggedParameters(lark, tool_format, schema, is_strict).parameters()


class _TaggedParameters:
    """The grammar of arguments in XML-like tags. Strings have no quotes there, so `%json` serves only other types."""

    def __init__(self, lark: Lark, tool_format: ToolCallFormat, root: Schema, is_strict: bool) -> None:
        assert tool_format.parameter
        self._lark = lark
        self._tool_format = tool_format
        self._delimiters = tool_format.parameter
        self._root = root
        self._is_strict = is_strict

    def parameters(self) -> str:
        root, start = self._root, self._lark.fixed(self._delimiters.start)
        if beyond := _BEYOND_PROPERTIES.intersection(root):
            self._refuse_if_strict(f"{min(beyond)!r} at their top level")
        others, required = root.get("additionalProperties", True), root.get("required", ())
        properties = dict(root.get("properties", {}))
        properties |= {key: others for key in required if key not in properties}
        if not properties or beyond:
            value = self._value(True if beyond else others)
            return f"({start} /[A-Za-z0-9_.-]{{1,64}}/ {value})*" if value else ""

        expressions = []
        for key, schema in properties.items():
            value = self._value(schema)
            if value and _KEY.fullmatch(key):
                expressions.append(f"({start} {_literal(key)} {value}){'?' * (key not in required)}")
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
                yield either(_literal(value) for value in values if isinstance(value, str))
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
        before, parts = ("", parts[1:]) if parts[:1] == ["^"] else (_ANY_TEXT, parts)
        after, parts = ("", parts[:-1]) if parts[-1:] == ["$"] else (_ANY_TEXT, parts)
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
        _check_schema({"type": "string", **string_conditions(schema)}, is_strict=False)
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
