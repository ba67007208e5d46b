"""Turns what a parser finds into pieces: trims the whitespace around markers, and applies the stop strings."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from ktransformers.engine.chat.messages import CallArguments, CallStart, Content, Piece, Reasoning
from ktransformers.engine.chat.scanner import Sink


class Output:
    def __init__(self, stop: Sequence[str], max_calls: int | None = None) -> None:
        self.is_stopped = False  # nothing more gets through
        self.is_reasoning = False
        self.stop = stop
        self.stop_string: str | None = None  # the one that was met
        self.calls = 0  # that have ended
        self._max_calls = max_calls
        self._pieces: list[Piece] = []
        self._held = ""  # content that may be the start of a stop string

    def content(self, text: str) -> None:
        text = self._held + text
        # The one that ends first wins, as it would if the text came a character at a time.
        if found := [(start + len(stop), start) for stop in self.stop if (start := text.find(stop)) >= 0]:
            end, start = min(found)
            self._held, self.stop_string = text[:start], text[start:end]
            self.end()
            return
        safe = min((_start_of_overlap(text, stop) for stop in self.stop), default=len(text))
        self._held = text[safe:]
        self._add_text(Content(text[:safe]))

    def reasoning(self, text: str) -> None:
        self._add_text(Reasoning(text))

    def start_call(self, name: str) -> None:
        self._release()
        if not self.is_stopped:
            self._pieces.append(CallStart(self.calls, f"call_{secrets.token_hex(12)}", name))

    def arguments(self, text: str) -> None:
        self._add_text(CallArguments(self.calls, text))

    def end_call(self) -> None:
        self.calls += 1
        if self.calls == self._max_calls:
            self.end()

    def end(self) -> None:
        self._release()
        self.is_stopped = True

    def take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def _release(self) -> None:
        self._add_text(Content(self._held))
        self._held = ""

    def _add_text(self, piece: Content | Reasoning | CallArguments) -> None:
        if self.is_stopped or not piece.text:
            return
        last = self._pieces[-1] if self._pieces else None
        if last and not isinstance(last, CallStart) and type(last) is type(piece):
            self._pieces[-1] = replace(last, text=last.text + piece.text)
        else:
            self._pieces.append(piece)


class Trimmer:
    """Drops the whitespace between a marker and the start or end of a text, which the template will put back."""

    def __init__(self, sink: Sink, follows_marker: bool) -> None:
        self._sink = sink
        self._gap: list[str] = []  # whitespace that only more text will let through
        self._has_text = False
        self._follows_marker = follows_marker

    def write(self, text: str) -> None:
        if body := text.rstrip():
            gap = "".join(self._gap)
            is_leading = self._follows_marker and not self._has_text
            self._sink(body.lstrip() if is_leading else gap + body)
            self._gap, self._has_text, self._follows_marker = [], True, False
        self._gap.append(text[len(body) :])

    def mark(self) -> None:
        self._follows_marker = True

    def end(self) -> None:
        if not self._follows_marker:
            self._sink("".join(self._gap))


def _start_of_overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that is a start of `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
