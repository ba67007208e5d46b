"""Converts a call's arguments from MiniMax-M3's nested elements to JSON, while they stream.

An element is named after its key, or `item` in a list. Its text has no quotes, so the schema gives it its type.
"""

from dataclasses import dataclass, field

from ktransformers.chat.output import SPACE, Parse, Scanner, Sink
from ktransformers.chat.schemas import Place
from ktransformers.chat.tool_formats import ITEM, ToolCallFormat
from ktransformers.chat.unquoted_value import UnquotedValue, quoted

_EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}


@dataclass
class _Container:
    """An open element that holds others."""

    name: str
    place: Place
    write: Sink
    is_list: bool | None = None  # None while all its elements are items, and the schema allows an object too
    count: int = 0
    held: list[list[str]] = field(default_factory=list)  # the JSON of those items

    def begin(self, name: str) -> tuple[Place, Sink]:
        """Begins the next element inside it. Returns that one's place, and where its JSON goes."""
        if self.is_list is None:
            if name == ITEM and {"array", "object"} <= self.place.types:
                self.held.append(parts := list[str]())
                return self.place.item(len(self.held) - 1), parts.append
            self._decide("array" in self.place.types and (name == ITEM or "object" not in self.place.types))
        place = self.place.item(self.count) if self.is_list else self.place.member(name)
        self._write_key(name)
        return place, self.write

    def flush(self) -> None:
        if self.is_list is None and self.held:
            self._decide(is_list=True)

    def end(self) -> None:
        self.flush()
        self.write("]" if self.is_list else "}")

    def _decide(self, is_list: bool) -> None:
        self.is_list = is_list
        self.write("[" if is_list else "{")
        for parts in self.held:
            self._write_key(ITEM)
            self.write("".join(parts))

    def _write_key(self, name: str) -> None:
        self.write(", " * bool(self.count) + ("" if self.is_list else f"{quoted(name)}: "))
        self.count += 1


class ElementParser:
    """It keeps its own stack, so no nesting is too deep. An end tag ends the innermost element, whatever its name."""

    def __init__(self, tool_format: ToolCallFormat, arguments: Place, scanner: Scanner, write: Sink) -> None:
        self._namespace, self._call_end = tool_format.namespace, tool_format.call.end
        self._start, self._end = f"{self._namespace}<", f"{self._namespace}</"
        self._scanner = scanner
        self._open = [_Container("", arguments, write, is_list=False)]

    def read(self) -> Parse[None]:
        """Closes the JSON only at the call's end tag, so that a truncated call does not look complete."""
        self._open[0].write("{")
        while True:
            yield from self._scanner.until((self._start,), lambda _: None)
            if (yield from self._sees_call_end(self._open[-1].name)):
                for container in reversed(self._open):
                    container.end()
                return
            tag = yield from self._read_tag()
            if tag is None:
                break
            if not tag.startswith("/"):
                yield from self._read_element(tag)
            elif len(self._open) > 1:
                self._open.pop().end()
        for container in reversed(self._open):
            container.flush()

    def _read_element(self, name: str) -> Parse[None]:
        """Starts after its start tag. If it holds others, it stays open."""
        scanner, (place, write) = self._scanner, self._open[-1].begin(name)
        may_nest = not place.types.isdisjoint(("array", "object"))
        if may_nest and (yield from scanner.sees(self._start, self._end)) == self._start:
            self._open.append(_Container(name, place, write))
            return
        if "string" not in place.types:
            yield from scanner.span(SPACE)
        if not (yield from scanner.peek()):
            return
        value = UnquotedValue(place.types, write)
        yield from scanner.until((self._namespace,), value.write)
        value.end(if_empty=_EMPTY[place.empty_type])
        if (yield from scanner.sees(self._end)) and not (yield from self._sees_call_end(name)):
            yield from self._read_tag()

    def _sees_call_end(self, innermost: str) -> Parse[bool]:
        """A key may have the name of the call's tag."""
        return self._call_end != f"{self._end}{innermost}>" and bool((yield from self._scanner.sees(self._call_end)))

    def _read_tag(self) -> Parse[str | None]:
        """The text between its brackets, or None if it is cut off."""
        scanner, parts = self._scanner, list[str]()
        if not (yield from scanner.take(self._start)):
            return None
        is_whole = (yield from scanner.until((">", self._namespace), parts.append)) == ">"
        return "".join(parts).strip() if is_whole and scanner.skip(">") else None
