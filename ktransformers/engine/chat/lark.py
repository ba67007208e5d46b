"""Writes a grammar in llguidance's variant of Lark. Each method returns an expression for use in others."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache

import llguidance

from ktransformers.engine.chat.dialects import atoms
from ktransformers.engine.chat.schemas import Schema
from ktransformers.errors import KTransformersError

ANY_TEXT = "/(?s:.*)/"
GAP = r"/[ \n]{1,3}/?"  # bounded, like all whitespace here, or a small model might write nothing else

_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,32}"}  # a model that may not indent its JSON goes astray
_PLACE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")


class Lark:
    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        self._marker_tokens = marker_tokens
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        lines = (f"{name}{options}: {body}" for (options, body), name in self._names.items())
        return "\n".join(["%llguidance {}", f"start: {start}", *lines])

    def fixed(self, text: str) -> str:
        """A lexeme for each atom, since the lexer cannot go back. A marker must be its own token if it has one."""
        tokens = self._marker_tokens
        return " ".join(f"<[{tokens[atom]}]>" if atom in tokens else literal(atom) for atom in atoms(text))

    def json(self, schema: Schema, is_strict: bool = True, may_indent: bool = False) -> str:
        """Unless it is strict, the keywords that llguidance cannot enforce are passed over."""
        options = {**(_INDENTED if may_indent else _ONE_LINE), "lenient": not is_strict}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options}, allow_nan=False)}")

    def text_without(self, markers: Collection[str], *conditions: str) -> str:
        """Each condition is one more regular expression for it to match."""
        banned = [f"~({ANY_TEXT} {either(map(literal, markers))} {ANY_TEXT})"] if markers else []
        return self._define("TEXT", "", " & ".join([ANY_TEXT, *banned, *conditions]))

    def through(self, text: str, marker: str) -> str:
        """Text, up to and with the first `marker`, in any tokens."""
        return self._define("through", "[lazy]", f"{text} {literal(marker)}")

    def rule(self, body: str) -> str:
        return self._define("rule", "", body)

    def _define(self, prefix: str, options: str, body: str) -> str:
        return self._names.setdefault((options, body), f"{prefix}_{len(self._names)}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def check_schema(schema: Schema, owner: str, is_strict: bool = True) -> None:
    """By itself, so that an error names the schema and not a line of our grammar."""
    lark = Lark({})
    try:
        source = lark.source(lark.json(schema, is_strict))
    except (ValueError, TypeError, RecursionError) as error:
        raise unenforceable(owner, str(error)) from error
    matcher = llguidance.LLMatcher(_single_bytes(), source, log_level=0)
    if matcher.is_error():
        raise unenforceable(owner, matcher.get_error())
    if not any(matcher.compute_bitmask()[: 256 // 8]):
        raise unenforceable(owner, "no value fits it.")


def unenforceable(owner: str, reason: str) -> KTransformersError:
    """Keeps llguidance's cause, without the place in our grammar and the listing of it."""
    first, *others = _PLACE.sub("", reason).split("\n")
    cause = " ".join([first, *(line.removeprefix("error: ") for line in others if line.startswith("error: "))])
    return KTransformersError(f"cannot enforce {owner}: {cause:.300}")


@cache
def _single_bytes() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
