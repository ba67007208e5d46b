"""Checks JSON schemas, and translates them into Lark.

Schemas are untrusted, so `_translate` and all that it calls run in the sandbox, where they may recurse and call
llguidance.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from ktransformers.chat.argument_grammars import BEYOND_PROPERTIES, ElementArguments, LiteralArguments, TaggedArguments
from ktransformers.chat.lark import GAP, Lark
from ktransformers.chat.matchers import begin_schema, is_possible, walk
from ktransformers.chat.messages import Tool
from ktransformers.chat.sandbox import Sandbox, TimeLimit
from ktransformers.chat.schemas import (
    MAX_REFERENCE_DEPTH,
    Schema,
    check_references,
    patterned_strings,
    schema_text,
    string_conditions,
)
from ktransformers.chat.tool_formats import ToolCallFormat
from ktransformers.engine.cancellation import Cancelled
from ktransformers.errors import KTransformersError

MAX_SECONDS_EACH, MAX_SECONDS_IN_ALL = 3, 15  # for checking the schemas of one request

_MAX_FRAMES = 8 * MAX_REFERENCE_DEPTH  # a nested value's rule takes up to six
_SANDBOX = Sandbox(__name__, workers=8)


class SchemaLark(Lark):
    """The grammar of one request, which may include its schemas."""

    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        super().__init__(marker_tokens)
        self._limit = TimeLimit(MAX_SECONDS_IN_ALL)

    def response(self, schema: Schema) -> str:
        """Matches content that is JSON and fits the schema."""
        value = self._from_schema(schema, "the response's schema", tool_format=None, is_strict=True)
        return f"{GAP} {value}"

    def arguments(self, tool: Tool, tool_format: ToolCallFormat) -> str:
        schema = {"type": "object", **({"properties": {}} if tool.parameters is None else tool.parameters)}
        return self._from_schema(schema, f"the parameters of the tool {tool.name!r:.80}", tool_format, tool.is_strict)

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
                self.add(head, body)
        return expression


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
    schema, lark = json.loads(text), SchemaLark(dict(markers))
    sys.setrecursionlimit(_MAX_FRAMES)  # of this worker alone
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
    is_plain = BEYOND_PROPERTIES.isdisjoint(schema)
    if is_plain and "properties" in schema and set(schema.get("required", ())) <= set(schema["properties"]):
        schema.setdefault("additionalProperties", False)  # JSON Schema allows more keys, but no tool wants them
    if tool_format.parameter:
        return TaggedArguments(lark, tool_format, schema, is_strict).expression()
    if tool_format.namespace:
        return ElementArguments(lark, tool_format, schema, is_strict).expression()
    if tool_format.quote:
        return LiteralArguments(lark, tool_format, schema, is_strict).expression()
    return lark.json(schema, is_strict)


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
