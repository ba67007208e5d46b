"""Reads a run of calls in any dialect of the table, forgiving whitespace and missing tags."""

import re
from collections.abc import Sequence

from ktransformers.engine.chat.dialects import NAME, Dialect, Form, words
from ktransformers.engine.chat.messages import Tool
from ktransformers.engine.chat.output import Output
from ktransformers.engine.chat.scanner import SPACE, Parse, Scanner
from ktransformers.engine.chat.schemas import KINDS, Schema, parameter_kinds
from ktransformers.engine.chat.values import BareValue, copy_json, quoted, unquoted

_NUMBER = re.compile(r":\d+$")


class CallParser:
    def __init__(self, dialect: Dialect, tools: Sequence[Tool], scanner: Scanner, output: Output) -> None:
        self._dialect = dialect
        self._schemas = {tool.name: tool.parameters or {} for tool in tools}
        self._scanner = scanner
        self._output = output

    def read(self) -> Parse[None]:
        """From an opener on. Whatever does not get as far as a name is left unread, and so becomes text."""
        scanner, (start, between, end) = self._scanner, self._dialect.calls
        first_word = "{" if self._dialect.is_json else words(self._dialect.call.start)[0]
        scanner.skip((yield from scanner.sees(*self._dialect.openers)))
        scanner.bookmark()
        yield from scanner.take_each(words(start))
        while (yield from self._read_call()):
            self._output.end_call()
            scanner.bookmark()
            yield from scanner.take_each(words(between))
            if not (start and (yield from scanner.sees(first_word))):
                scanner.commit()
                yield from scanner.take_each(words(end))
                return
        scanner.rewind()

    def read_json_arguments(self) -> Parse[None]:
        """Some models write them as a string that holds the JSON, and some leave them out."""
        scanner, end = self._scanner, words(self._dialect.call.end)
        if (yield from scanner.sees("{", "[")):
            yield from copy_json(scanner, self._output.arguments, self._dialect.tags)
        elif text := (yield from self._read_whole_json()):
            self._output.arguments(_as_arguments(text))
        elif (yield from scanner.sees("}", "".join(end), end[-1])):
            self._output.arguments("{}")

    def _read_call(self) -> Parse[bool]:
        scanner, dialect = self._scanner, self._dialect
        start, middle, end = map(words, dialect.call)
        if dialect.is_json:
            yield from scanner.take_each(start[:-1])
            is_call, end = (yield from self._read_object()), end[1:]
        else:
            yield from scanner.take_each(start)
            is_call = yield from self._read_name_and_arguments(middle, end)
        if is_call:
            yield from scanner.take_each(end)
        return is_call

    def _read_name_and_arguments(self, middle: list[str], end: list[str]) -> Parse[bool]:
        scanner, parameter = self._scanner, self._dialect.parameter
        yield from scanner.span(SPACE)
        name = yield from scanner.span(NAME)
        name = _NUMBER.sub("", name) if self._dialect.numbers_calls else name
        if not name or not (yield from scanner.sees(*middle, parameter.start if parameter else "{", *end)):
            return False
        self._start(name)
        yield from scanner.take_each(middle)
        if parameter:
            yield from self._read_parameters(parameter, self._schemas.get(name, {}), end)
        else:
            yield from self.read_json_arguments()
        return True

    def _read_object(self) -> Parse[bool]:
        """The keys may come in any order, but the arguments can stream only after the name."""
        scanner = self._scanner
        is_started = has_arguments = False
        early_arguments = None
        if not (yield from scanner.take("{")):
            return False
        while (yield from scanner.sees('"')):
            key = unquoted((yield from self._read_whole_json()))
            yield from scanner.take(":")
            is_arguments = key in ("arguments", "parameters") and not has_arguments
            has_arguments |= is_arguments
            if is_arguments and is_started:
                yield from self.read_json_arguments()
            else:
                value = yield from self._read_whole_json()
                if is_arguments:
                    early_arguments = _as_arguments(value)
                elif key == "name" and not is_started and (name := unquoted(value)):
                    self._start(name)
                    self._output.arguments(early_arguments or "")
                    is_started = True
            yield from scanner.take(",")
        if (yield from scanner.take("}")) and is_started and not has_arguments:
            self._output.arguments("{}")
        return is_started

    def _read_parameters(self, form: Form, schema: Schema, end: list[str]) -> Parse[None]:
        """Unless the call's end is seen, the JSON stays open: half a call must not pass for a whole one."""
        scanner, dialect, write = self._scanner, self._dialect, self._output.arguments
        after_key, *before_value = words(form.middle)
        key_ends = (after_key, dialect.before_string or after_key)
        separator = ""
        write("{")
        while (yield from scanner.take(form.start)):
            parts: list[str] = []
            key_end = scanner.skip((yield from scanner.until((*key_ends, *end), parts.append)))
            key = "".join(parts).strip()
            write(f"{separator}{quoted(key)}: ")
            separator = ", "
            if key_end not in key_ends:
                return
            yield from scanner.take_each(before_value)
            if form.middle.endswith("\n") and (yield from scanner.peek()) == "\n":
                scanner.skip("\n")
            if dialect.before_string:
                yield from self._read_value(KINDS & {"string"} if key_end != after_key else KINDS - {"string"})
            else:
                yield from self._read_value(parameter_kinds(schema, key))
        if (yield from scanner.sees(*end)):
            write("}")

    def _read_value(self, kinds: frozenset[str]) -> Parse[None]:
        scanner, ends = self._scanner, self._dialect.value_ends
        value = BareValue(kinds, self._output.arguments)
        if "string" not in kinds and (yield from scanner.sees("[", "{")):  # a string in it may hold an end tag
            yield from copy_json(scanner, value.write, self._dialect.tags)
        yield from scanner.until(ends, value.write)
        value.end()
        yield from scanner.take(ends[0].strip())

    def _read_whole_json(self) -> Parse[str]:
        parts: list[str] = []
        yield from copy_json(self._scanner, parts.append, self._dialect.tags)
        return "".join(parts)

    def _start(self, name: str) -> None:
        self._scanner.commit()
        self._output.start_call(name)


def _as_arguments(value: str) -> str:
    return "{}" if value in ("null", '""') else unquoted(value) or value
