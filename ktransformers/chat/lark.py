"""Writes a grammar in llguidance's variant of Lark. Each method returns an expression for use in others."""

import hashlib
import json
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from ktransformers.chat.matchers import begin_schema, is_possible, walk
from ktransformers.chat.sandbox import Sandbox, TimeLimit
from ktransformers.chat.schemas import Schema, check_references, patterned_strings, schema_text
from ktransformers.chat.tool_formats import atoms
from ktransformers.engine.cancellation import Cancelled
from ktransformers.errors import KTransformersError

MAX_SECONDS_EACH, MAX_SECONDS_IN_ALL = 3, 15  # for checking the schemas of one request
MAX_GRAMMAR = 2**24  # characters

ANY_TEXT = "/(?s:.*)/"
GAP = r"/[ \n]{1,3}/?"  # all whitespace is bounded, or a small model might write nothing else

_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,32}"}  # forbidding indentation hurts the output
_SANDBOX = Sandbox(__name__, workers=8)


class Lark:
    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        self._marker_tokens = marker_tokens
        self._rules: dict[str, str] = {}  # each rule's body, by its name and options
        self._size = 0
        self._limit = TimeLimit(MAX_SECONDS_IN_ALL)

    def source(self, start: str) -> str:
        lines = (f"{head}: {body}" for head, body in self._rules.items())
        return "\n".join(["%llguidance {}", f"start: {start}", *lines])

    def from_schema(self, write: Callable[..., str], schema: Schema, owner: str, *arguments: Hashable) -> str:
        """Returns the expression of `write(lark, schema, *arguments)`, and adds its rules. `owner` is for errors.

        The schema is untrusted, so `write` runs in the sandbox, where it may recurse and may call llguidance.
        """
        markers, limit = tuple(self._marker_tokens.items()), TimeLimit(MAX_SECONDS_EACH)
        with enforcing(owner):
            text = schema_text(schema)
            expression, rules = _SANDBOX.call(_write, write, text, markers, arguments, limit=limit)
        with enforcing("so many schemas at once"):
            self._limit.spent += limit.spent
            self._limit.check()
            for head, body in rules.items():
                self._add(head, body)
        return expression

    def fixed(self, text: str) -> str:
        """Matches exactly `text`, with a lexeme per atom as the lexer cannot backtrack. A marker must be its token."""
        tokens = self._marker_tokens
        return " ".join(f"<[{tokens[atom]}]>" if atom in tokens else literal(atom) for atom in atoms(text))

    def json(self, schema: Schema, is_strict: bool = True, may_indent: bool = False) -> str:
        """Matches JSON that fits the schema. Unless `is_strict`, keywords that llguidance lacks are ignored."""
        options = {**(_INDENTED if may_indent else _ONE_LINE), "lenient": not is_strict}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options}, allow_nan=False)}")

    def text_without(self, markers: Collection[str], *conditions: str) -> str:
        """Matches text that contains none of the markers, and that matches each regular expression in `conditions`."""
        banned = [f"~({ANY_TEXT} {either(map(literal, markers))} {ANY_TEXT})"] if markers else []
        return self._define("TEXT", "", " & ".join([ANY_TEXT, *banned, *conditions]))

    def through(self, text: str, marker: str) -> str:
        """Matches `text` up to and including the first `marker`, however that is tokenized."""
        return self._define("through", "[lazy]", f"{text} {literal(marker)}")

    def rule(self, body: str) -> str:
        return self._define("rule", "", body)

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


def literal(text: str) -> str:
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


def check_schema(schema: Schema, owner: str) -> None:
    """Compiles the schema on its own, so that an error names the schema and not a line of our grammar."""
    Lark({}).from_schema(_check_strictly, schema, owner)


def compile_schema(schema: Schema, is_strict: bool) -> None:
    """Raises if the schema cannot be enforced. Call it only in the sandbox."""
    if not is_possible(_json_source(schema, is_strict)):
        raise KTransformersError("no value fits it.")
    for string in patterned_strings(schema):  # in an array, which compiles even if no such string exists
        walk(_json_source({"type": "array", "items": string}, is_strict), b'["')


def _json_source(schema: Schema, is_strict: bool) -> str:
    lark = Lark({})
    return lark.source(lark.json(schema, is_strict))


def _check_strictly(_: Lark, schema: Schema) -> str:
    compile_schema(schema, is_strict=True)
    return ""


@lru_cache(maxsize=4096)  # agents send the same tools with every turn; a worker that grows large is replaced
def _write(
    write: Callable[..., str], text: str, markers: tuple[tuple[str, int], ...], arguments: tuple[Any, ...]
) -> tuple[str, dict[str, str]]:
    schema, lark = json.loads(text), Lark(dict(markers))
    check_references(schema)
    begin_schema()
    return write(lark, schema, *arguments), lark._rules
