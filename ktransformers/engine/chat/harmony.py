"""gpt-oss answers in several messages. Each has a header that names its channel and, for a call, its recipient."""

import re

from ktransformers.engine.chat.calls import CallParser
from ktransformers.engine.chat.dialects import HARMONY, NAME
from ktransformers.engine.chat.messages import Chat
from ktransformers.engine.chat.output import Output
from ktransformers.engine.chat.scanner import Parse, Scanner, Sink

_HEADER_STARTS = ("<|start|>", "<|channel|>")
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(rf"to=(?:functions\.)?({NAME.pattern})")
_BOILERPLATE = re.compile(r"<\|start\|>\w*|<\|channel\|>\w*|<\|constrain\|>\s*\w*")


class HarmonyParser:
    def __init__(self, chat: Chat, scanner: Scanner, output: Output) -> None:
        self._chat = chat
        self._scanner = scanner
        self._output = output
        self._calls = CallParser(HARMONY, chat.tools, scanner, output)
        self._used: set[Sink] = set()

    def read(self) -> Parse[None]:
        scanner, output = self._scanner, self._output
        while (yield from scanner.peek()):
            header = yield from self._read_header()
            recipient = _RECIPIENT.search(header)
            if recipient and recipient[1] and self._chat.tools and self._chat.tool_choice != "none":
                output.start_call(recipient[1])
                yield from self._calls.read_json_arguments()
                yield from self._read_body(output.arguments)
                output.end_call()
            elif "<|channel|>analysis" in header:
                output.is_reasoning = True
                yield from self._read_prose(output.reasoning)
                output.is_reasoning = False
            elif self._chat.schema is not None and "<|channel|>final" in header:
                yield from scanner.until((), output.content)  # a marker here would be inside a JSON string
            else:  # on the commentary channel, the model tells the user what it is about to do
                yield from self._read_prose(output.content)

    def _read_header(self) -> Parse[str]:
        """Empty if there is none. If no message follows it, any text that it holds is content."""
        if not (yield from self._scanner.sees(*_HEADER_STARTS, "to=", "<|constrain|>")):
            return ""
        parts: list[str] = []
        end = yield from self._scanner.until(("<|message|>", *_ENDS), parts.append)
        if end == "<|message|>":
            self._scanner.skip(end)
            return "".join(parts)
        self._output.content(_BOILERPLATE.sub("", "".join(parts)).strip())
        return ""

    def _read_prose(self, sink: Sink) -> Parse[None]:
        if (yield from self._scanner.peek()) and not (yield from self._scanner.sees(*HARMONY.tags)):
            sink("\n\n" if sink in self._used else "")
            self._used.add(sink)
        yield from self._read_body(sink)

    def _read_body(self, sink: Sink) -> Parse[None]:
        while (marker := (yield from self._scanner.until(HARMONY.tags, sink))) and marker not in _HEADER_STARTS:
            if self._scanner.skip(marker) in _ENDS:
                return
