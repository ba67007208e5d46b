"""The values of the tool-call formats whose arguments are tags. Their text does not show their type."""

import ast
import json
import re
from collections.abc import Collection
from typing import NoReturn

from ktransformers.chat.detokenizer import well_formed
from ktransformers.chat.output import Sink
from ktransformers.chat.schemas import json_type

_PYTHON_STRING_FIRST = re.compile(r"[^\"]*'")
_LOOKAHEAD = 32  # characters that are enough to tell a string from a number, a truth value or null


class UnquotedValue:
    """Converts a value that is written without quotes to JSON, of one of the types that its schema allows."""

    def __init__(self, types: Collection[str], sink: Sink) -> None:
        self._types = types
        self._sink = sink
        self._held: list[str] = []
        self._is_decided = False
        self._stream: Sink | None = None

    def write(self, text: str) -> None:
        if self._stream:
            self._stream(text)
            return
        self._held.append(text)
        if not self._is_decided and len(start := "".join(self._held)) >= _LOOKAHEAD:
            self._is_decided = True
            self._decide(start)

    def end(self, if_empty: str = '""') -> None:
        if not self._stream:
            text = "".join(self._held)
            self._sink(_typed(text, self._types) if text else if_empty)
        elif self._stream == self._write_escaped:
            self._sink('"')

    def _decide(self, text: str) -> None:
        """Starts to stream the value if its start settles its type. Otherwise it is buffered until its end."""
        start = text[:_LOOKAHEAD].lstrip()
        is_container = start.startswith(("[", "{"))
        if "string" not in self._types:
            self._stream = self._sink if is_container and not _PYTHON_STRING_FIRST.match(start) else None
        elif not is_container or not {"array", "object"}.intersection(self._types):
            self._sink('"')
            self._stream = self._write_escaped
        if self._stream:
            self._stream(text)

    def _write_escaped(self, text: str) -> None:
        self._sink(quoted(text)[1:-1])


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _typed(text: str, types: Collection[str]) -> str:
    literal = text.strip()
    try:
        value = json.loads(literal, parse_constant=_refuse)
    except (ValueError, RecursionError):
        # Models learn Python's syntax from templates, which print True and None that way, and older ones whole dicts.
        if literal not in ("True", "False", "None") and not literal.startswith(("[", "{")):
            return quoted(text)
        try:
            value = ast.literal_eval(literal)
            literal = well_formed(json.dumps(value, ensure_ascii=False, allow_nan=False))
        except (ValueError, TypeError, SyntaxError, MemoryError, OverflowError, RecursionError):
            return quoted(text)
    is_string = "string" in types and (isinstance(value, str) or json_type(value) not in types)
    return quoted(text) if is_string else literal


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
