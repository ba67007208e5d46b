"""The streaming tool-call parser, for every format of `tool_formats.py`. It tolerates whitespace and missing tags."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress

from ktransformers.chat.detokenizer import well_formed
from ktransformers.chat.element_parser import ElementParser
from ktransformers.chat.literal_parser import LiteralParser
from ktransformers.chat.messages import Tool
from ktransformers.chat.output import SPACE, Output, Parse, Scanner, Sink
from ktransformers.chat.schemas import JSON_TYPES, Place
from ktransformers.chat.tool_formats import NAME, Delimiters, ToolCallFormat, words
from ktransformers.chat.unquoted_value import UnquotedValue, quoted

_SCALAR = re.compile(r"[-+.\w]*")
_CALL_NUMBER = re.compile(r":\d+$")


class ToolCallParser:
    def __init__(self, tool_format: ToolCallFormat, tools: Sequence[Tool], scanner: Scanner, output: Output) -> None:
        self._tool_format = tool_format
        self._schemas = {tool.name: tool.parameters or {} for tool in tools}
        self._scanner = scanner
        self._output = output

    def read(self) -> Parse[None]:
        """Parses consecutive calls, from an opening tag on. Markup that has no tool name is left unread, as text."""
        scanner, (start, between, end) = self._scanner, self._tool_format.calls
        scanner.skip((yield from scanner.sees(*self._tool_format.openers)))
        scanner.bookmark()
        yield from scanner.take_each(words(start))
        while (yield from self._read_call()):
            self._output.end_call()
            scanner.bookmark()
            yield from scanner.take_each(words(between))
            if not (start and (yield from self._sees_call())):
                scanner.commit()
                yield from scanner.take_each(words(end))
                return
        scanner.rewind()

    def read_json_arguments(self) -> Parse[None]:
        """Also accepts a string that holds the JSON, and no arguments at all, as some models write these."""
        scanner, end = self._scanner, words(self._tool_format.call.end)
        if (yield from scanner.sees("{", "[")):
            yield from _copy_json(scanner, self._output.arguments, self._tool_format.tags)
        elif text := (yield from self._read_whole_json()):
            self._output.arguments(_as_arguments(text))
        elif (yield from scanner.sees("}", "".join(end), end[-1])):
            self._output.arguments("{}")

    def _sees_call(self) -> Parse[bool]:
        scanner, tool_format = self._scanner, self._tool_format
        if tool_format.is_python:  # nothing comes before the name
            return not (yield from scanner.sees(*words(tool_format.calls.end)))
        return bool((yield from scanner.sees("{" if tool_format.is_json else words(tool_format.call.start)[0])))

    def _read_call(self) -> Parse[bool]:
        scanner, tool_format = self._scanner, self._tool_format
        start, middle, end = map(words, tool_format.call)
        # LFM2 writes JSON if its system prompt asks for that.
        if tool_format.is_json or (tool_format.is_python and (yield from scanner.sees("{"))):
            yield from scanner.take_each(start[:-1])
            is_call, end = (yield from self._read_object()), end[1:]
        else:
            yield from scanner.take_each(start)
            is_call = yield from self._read_name_and_arguments(middle, end)
        if is_call:
            yield from scanner.take_each(end)
        return is_call

    def _read_name_and_arguments(self, middle: list[str], end: list[str]) -> Parse[bool]:
        scanner, parameter = self._scanner, self._tool_format.parameter
        yield from scanner.span(SPACE)
        name = yield from scanner.span(NAME)
        name = _CALL_NUMBER.sub("", name) if self._tool_format.numbers_calls else name
        if not name or not (yield from scanner.sees(*middle, parameter.start if parameter else "{", *end)):
            return False
        self._start(name)
        yield from scanner.take_each(middle)
        arguments = Place.of_arguments(self._schemas.get(name, {}))
        if parameter:
            yield from self._read_parameters(parameter, arguments, end)
        elif self._tool_format.namespace:
            yield from ElementParser(self._tool_format, arguments, scanner, self._output.arguments).read()
        elif self._tool_format.quote:
            yield from LiteralParser(self._tool_format, scanner, self._output.arguments).read()
        else:
            yield from self.read_json_arguments()
        return True

    def _read_object(self) -> Parse[bool]:
        """Parses a call that is one JSON object. Arguments that come before the name are buffered until it."""
        scanner = self._scanner
        is_started = has_arguments = False
        early_arguments = None
        if not (yield from scanner.take("{")):
            return False
        while (yield from scanner.sees('"')):
            key = _unquoted((yield from self._read_whole_json()))
            yield from scanner.take(":")
            is_arguments = key in ("arguments", "parameters") and not has_arguments
            has_arguments |= is_arguments
            if is_arguments and is_started:
                yield from self.read_json_arguments()
            else:
                value = yield from self._read_whole_json()
                if is_arguments:
                    early_arguments = _as_arguments(value)
                elif key == "name" and not is_started and (name := _unquoted(value)):
                    self._start(name)
                    self._output.arguments(early_arguments or "")
                    is_started = True
            yield from scanner.take(",")
        if (yield from scanner.take("}")) and is_started and not has_arguments:
            self._output.arguments("{}")
        return is_started

    def _read_parameters(self, delimiters: Delimiters, arguments: Place, end: list[str]) -> Parse[None]:
        """Closes the JSON only at the call's end tag, so that a truncated call does not look complete."""
        scanner, tool_format, write = self._scanner, self._tool_format, self._output.arguments
        after_key, *before_value = words(delimiters.middle)
        key_ends = (after_key, tool_format.before_string or after_key)
        separator = ""
        write("{")
        while (yield from scanner.take(delimiters.start)):
            parts: list[str] = []
            key_end = scanner.skip((yield from scanner.until((*key_ends, *end), parts.append)))
            key = "".join(parts).strip()
            write(f"{separator}{quoted(key)}: ")
            separator = ", "
            if key_end not in key_ends:
                return
            yield from scanner.take_each(before_value)
            if delimiters.middle.endswith("\n") and (yield from scanner.peek()) == "\n":
                scanner.skip("\n")
            if tool_format.before_string:
                yield from self._read_value({"string"} if key_end != after_key else JSON_TYPES - {"string"})
            else:
                yield from self._read_value(arguments.member(key).types)
        if (yield from scanner.sees(*end)):
            write("}")

    def _read_value(self, types: Collection[str]) -> Parse[None]:
        scanner, ends = self._scanner, self._tool_format.value_ends
        value = UnquotedValue(types, self._output.arguments)
        if "string" not in types and (yield from scanner.sees("[", "{")):  # a string in it may hold an end tag
            yield from _copy_json(scanner, value.write, self._tool_format.tags)
        yield from scanner.until(ends, value.write)
        value.end()
        yield from scanner.take(ends[0].strip())

    def _read_whole_json(self) -> Parse[str]:
        parts: list[str] = []
        yield from _copy_json(self._scanner, parts.append, self._tool_format.tags)
        return "".join(parts)

    def _start(self, name: str) -> None:
        self._scanner.commit()
        self._output.start_call(name)


def _as_arguments(value: str) -> str:
    return "{}" if value in ("null", '""') else _unquoted(value) or value


def _copy_json(scanner: Scanner, sink: Sink, tags: Sequence[str]) -> Parse[None]:
    """Copies one JSON value to `sink` without validating it. A malformed value ends at the next tag."""
    yield from scanner.span(SPACE)
    if not (yield from scanner.sees("{", "[", '"')):
        sink((yield from scanner.span(_SCALAR)))
        return
    depth = 0
    while (mark := (yield from scanner.until(("{", "[", "]", "}", '"', "```", *tags), sink))) in tuple('{[]}"'):
        sink(scanner.skip(mark))
        if mark == '"':
            yield from _copy_rest_of_string(scanner, sink, tags)
        depth += (mark in "{[") - (mark in "]}")
        if depth == 0:
            return


def _copy_rest_of_string(scanner: Scanner, sink: Sink, tags: Sequence[str]) -> Parse[None]:
    while mark := (yield from scanner.until(('"', "\\", *tags), sink)):
        text = scanner.skip(mark)
        if mark == "\\":
            text += scanner.skip((yield from scanner.peek()))
        elif mark != '"':  # a tag is part of the string, unless the answer ends with it
            text += yield from scanner.take_run(tags)
            if not (yield from scanner.peek()):
                return
        sink(text)
        if mark == '"':
            return


def _unquoted(text: str) -> str | None:
    """The value of a JSON string, or None if the text is not one."""
    with suppress(ValueError):
        return well_formed(json.loads(text, strict=False)) if text.startswith('"') else None
    return None
