"""Converts a call's arguments from Python's or Gemma 4's literals to JSON, while they stream."""

import json
import re
import sys

from ktransformers.chat.output import SPACE, Parse, Scanner, Sink
from ktransformers.chat.tool_formats import KEY_CHARACTER, ToolCallFormat, words

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_PYTHON_QUOTES = ("'", '"', "'''", '"""')
_KEY = re.compile(f"{KEY_CHARACTER}*")
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_HEX_DIGITS = frozenset("0123456789abcdefABCDEF")
_CODE_LENGTHS = {"x": 2, "u": 4, "U": 8}


class LiteralParser:
    """Reads JSON's spelling too, as models mix them. It keeps its own stack, so no nesting is too deep."""

    def __init__(self, tool_format: ToolCallFormat, scanner: Scanner, write: Sink) -> None:
        self._tool_format = tool_format
        self._scanner = scanner
        self._write = write
        self._quotes = (tool_format.quote, *_PYTHON_QUOTES)
        self._tags = tuple(tag for tag in tool_format.tags if tag != tool_format.quote)
        # Each open container's closing bracket, and whether it has keys. The first is the arguments'.
        self._open = [(words(tool_format.call.end)[0], True)]

    def read(self) -> Parse[None]:
        """Starts after the opening bracket. What is malformed is passed on as it is, so the JSON is invalid too."""
        scanner, write, separator = self._scanner, self._write, ""
        write("{")
        while True:
            closer, has_keys = self._open[-1]
            if (yield from scanner.take(closer)):
                write("}" if has_keys else "]")
                self._open.pop()
                if not self._open:
                    return
            elif (yield from self._sees_any_or_end()):  # the call is cut off
                return
            else:
                write(separator)
                if has_keys and not (yield from self._read_key()):
                    break
                if opener := (yield from scanner.take(*_CLOSERS)):
                    write("{" if opener == "{" else "[")
                    self._open.append((_CLOSERS[opener], opener == "{"))
                    separator = ""
                    continue
                if not (yield from self._read_scalar()):
                    break
            yield from scanner.take(",")
            separator = ", "
        yield from scanner.until(self._tags, write)

    def _read_key(self) -> Parse[bool]:
        if quote := (yield from self._scanner.take(*self._quotes)):
            yield from self._read_string(quote, is_argument=False)
        elif key := (yield from self._read_bare(":", "=")):
            self._write(f'"{_escaped(key)}"')
        else:
            return False
        if not (yield from self._scanner.take(":", "=")):
            return False
        self._write(": ")
        return True

    def _read_scalar(self) -> Parse[bool]:
        if quote := (yield from self._scanner.take(*self._quotes)):
            yield from self._read_string(quote, is_argument=self._tool_format.is_python and len(self._open) == 1)
            return True
        if text := (yield from self._read_bare()):
            literal = _PYTHON_WORDS.get(text, text)
            self._write(literal if _JSON_SCALAR.fullmatch(literal) else f'"{_escaped(text)}"')
        return bool(text)

    def _read_bare(self, *ends: str) -> Parse[str]:
        parts: list[str] = []
        yield from self._scanner.until((*ends, ",", self._open[-1][0], *self._tags), parts.append)
        return "".join(parts).strip()

    def _read_string(self, quote: str, is_argument: bool) -> Parse[None]:
        scanner, is_raw = self._scanner, quote not in _PYTHON_QUOTES
        marks = (quote, *self._tags) if is_raw else (quote, "\\", *self._tags)
        self._write('"')
        while mark := scanner.skip((yield from scanner.until(marks, self._write_escaped))):
            if mark == "\\":
                self._write((yield from self._read_escape()))
            elif mark != quote:  # a tag is part of the string, unless the answer ends with it
                mark += yield from scanner.take_run(self._tags)
                if (yield from scanner.peek()):
                    self._write_escaped(mark)
            elif is_raw or (yield from self._sees_next_argument() if is_argument else self._sees_next_item()):
                self._write('"')
                return
            else:  # LFM2.5's first template does not escape the quotes in a string
                self._write_escaped(mark)

    def _read_escape(self) -> Parse[str]:
        """Returns its spelling in JSON. As in Python, an unknown escape keeps its backslash."""
        scanner = self._scanner
        kind = scanner.skip((yield from scanner.peek()))
        if kind in ("b", "f", "n", "r", "t", "\\", '"'):
            return f"\\{kind}"
        if kind in ("'", "/"):
            return kind
        digits, length = "", _CODE_LENGTHS.get(kind, 0)
        while len(digits) < length and (digit := (yield from scanner.peek())) in _HEX_DIGITS:
            digits += scanner.skip(digit)
        if digits and len(digits) == length and (code := int(digits, 16)) <= sys.maxunicode:
            return json.dumps(chr(code))[1:-1]
        return _escaped(f"\\{kind}{digits}")

    def _sees_next_item(self) -> Parse[bool]:
        return (yield from self._sees_any_or_end(",", ":", "=", self._open[-1][0]))

    def _sees_next_argument(self) -> Parse[bool]:
        """Whether `, key=` or the end of a Python call follows. It looks this far because the string may be code."""
        scanner = self._scanner
        scanner.bookmark()
        has_comma = yield from scanner.take(",")
        if (yield from scanner.take(")")):
            follows = yield from self._sees_any_or_end(",", "]")
        elif has_comma:
            yield from scanner.span(SPACE)
            yield from scanner.span(_KEY)
            follows = yield from self._sees_any_or_end("=")
        else:
            follows = yield from self._sees_any_or_end()
        scanner.rewind()
        return follows

    def _sees_any_or_end(self, *markers: str) -> Parse[bool]:
        scanner = self._scanner
        return bool((yield from scanner.sees(*markers, *self._tags))) or not (yield from scanner.peek())

    def _write_escaped(self, text: str) -> None:
        self._write(_escaped(text))


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
