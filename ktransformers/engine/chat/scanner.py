"""Lets a parser be written as if it had the whole text: it is a generator that yields when it needs more.

No step decides before the text leaves no doubt, so the result cannot depend on how the text was cut.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]
Sink = Callable[[str], None]

SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._bookmark: int | None = None
        self._is_closed = False

    def add(self, text: str, is_last: bool) -> None:
        """Also forgets what has been read, which keeps the time linear."""
        read = self._at if self._bookmark is None else self._bookmark
        self._text, self._at, self._is_closed = self._text[read:] + text, self._at - read, is_last
        if self._bookmark is not None:
            self._bookmark = 0

    def bookmark(self) -> None:
        self._bookmark = self._at

    def commit(self) -> None:
        self._bookmark = None

    def rewind(self) -> None:
        assert self._bookmark is not None
        self._at, self._bookmark = self._bookmark, None

    def until(self, markers: Iterable[str], sink: Sink) -> Parse[str]:
        """Passes on the text before the first marker, and returns that marker, unread. At the end, returns ""."""
        whole, whole_or_begun = _patterns(tuple(markers))
        while True:
            match = (whole if self._is_closed else whole_or_begun).search(self._text, self._at)
            end = match.start() if match else len(self._text)
            if end > self._at:
                sink(self._read(end - self._at))
            if match and match["marker"]:
                return match["marker"]
            if self._is_closed:
                return ""
            yield

    def sees(self, *markers: str) -> Parse[str]:
        """The marker that comes next, after any whitespace, or "". Reads nothing."""
        whole, whole_or_begun = _patterns(markers)
        gap = yield from self._measure(SPACE)
        while True:
            match = (whole if self._is_closed else whole_or_begun).match(self._text, self._at + gap)
            if not match or match["marker"]:
                return match["marker"] if match else ""
            yield

    def take(self, *markers: str) -> Parse[str]:
        """Like `sees`, but reads the marker and the whitespace before it."""
        if marker := (yield from self.sees(*markers)):
            self._read((yield from self._measure(SPACE)) + len(marker))
        return marker

    def take_each(self, markers: Iterable[str]) -> Parse[None]:
        """In order, and forgiving any that the model has left out."""
        for marker in markers:
            yield from self.take(marker)

    def span(self, characters: re.Pattern[str]) -> Parse[str]:
        """Reads a run of a class of characters."""
        return self._read((yield from self._measure(characters)))

    def peek(self) -> Parse[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._is_closed:
            yield
        return self._text[self._at : self._at + 1]

    def skip(self, seen: str) -> str:
        """Reads what `until` or `peek` has just returned."""
        return self._read(len(seen))

    def _read(self, count: int) -> str:
        self._at += count
        return self._text[self._at - count : self._at]

    def _measure(self, characters: re.Pattern[str]) -> Parse[int]:
        length = 0
        while True:
            match = characters.match(self._text, self._at + length)
            length += len(match[0]) if match else 0
            if self._at + length < len(self._text) or self._is_closed:
                return length
            yield


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For a whole marker; and for that or, by preference, the start of one at the end of the text."""

    def any_of(texts: Iterable[str]) -> str:
        return "|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)"

    whole = f"(?P<marker>{any_of(markers)})"
    starts = any_of(marker[:end] for marker in markers for end in range(1, len(marker)))
    return re.compile(whole), re.compile(rf"(?:{starts})\Z|{whole}")
