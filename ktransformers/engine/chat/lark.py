"""Writes a grammar in llguidance's variant of Lark. Each method returns an expression for use in others."""

import json
from collections.abc import Iterable, Mapping

import llguidance

from ktransformers.engine.chat.dialects import atoms
from ktransformers.engine.chat.schemas import Schema
from ktransformers.errors import KTransformersError, first_line

ANY_TEXT = "/(?s:.*)/"
GAP = r"/[ \n]{1,2}/?"  # bounded, like all whitespace here, or a small model might write nothing else

_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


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

    def json(self, schema: Schema, is_strict: bool = True) -> str:
        return self.rule(f"%json {_styled(schema, is_strict)}")

    def text_without(self, markers: Iterable[str], *conditions: str) -> str:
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
    try:
        error = llguidance.LLMatcher.validate_grammar(Lark({}).source(f"%json {_styled(schema, is_strict)}"))
    except (ValueError, TypeError, RecursionError) as cause:
        error = str(cause)
    if error:
        raise unenforceable(owner, error)


def unenforceable(owner: str, reason: str) -> KTransformersError:
    return KTransformersError(f"cannot enforce {owner}: {first_line(Exception(reason))[:300]}")


def _styled(schema: Schema, is_strict: bool) -> str:
    """Unless it is strict, keywords that llguidance does not know are passed over."""
    return json.dumps({**schema, "x-guidance": {**_JSON_STYLE, "lenient": not is_strict}}, allow_nan=False)
