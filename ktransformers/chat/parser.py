"""The reasoning parser: splits a model's output into reasoning, content and tool calls while it streams."""

import re

from ktransformers.chat.messages import Chat
from ktransformers.chat.output import SPACE, Output, Parse, Scanner, Sink, Trimmer
from ktransformers.chat.reasoning import ReasoningMarkers, ReasoningState
from ktransformers.chat.tool_formats import HARMONY, NAME, ToolCallFormat
from ktransformers.chat.tool_parser import ToolCallParser

_RESULT = "<tool_response>"  # after a call, this means that the model is inventing the result

_HARMONY_HEADER_STARTS = ("<|start|>", "<|channel|>")
_HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HARMONY_RECIPIENT = re.compile(rf"to=(?:functions\.)?({NAME.pattern})")
_HARMONY_BOILERPLATE = re.compile(r"<\|start\|>\w*|<\|channel\|>\w*|<\|constrain\|>\s*\w*")


class OutputParser:
    """For every format but gpt-oss's: optional reasoning, and then content mixed with tool calls."""

    def __init__(
        self,
        chat: Chat,
        tool_format: ToolCallFormat,
        reasoning: ReasoningMarkers,
        thinking: ReasoningState,
        scanner: Scanner,
        output: Output,
    ) -> None:
        self._chat = chat
        self._tool_format = tool_format
        self._reasoning = reasoning
        self._thinking = thinking
        self._scanner = scanner
        self._output = output
        self._calls = ToolCallParser(tool_format, chat.tools, scanner, output)
        self._openers = tool_format.openers if chat.tools else ()
        self._dropped_markers = reasoning.parts  # before the first call, a tag like </parameter> is text

    def read(self) -> Parse[None]:
        scanner, output = self._scanner, self._output
        # Reasoning tags are markers only at the start of the output, so that the content can mention them.
        tag = yield from scanner.take(*self._reasoning.texts)
        if tag == self._reasoning.start or (self._thinking == "open" and not tag):
            output.is_reasoning = True
            yield from self._read_text(Trimmer(output.reasoning, follows_marker=True), self._reasoning.end)
            output.is_reasoning = False
            self._dropped_markers += self._tool_format.wrappers

        follows_marker = bool(tag) or self._thinking in ("open", "closed")
        if self._chat.schema is not None and not (yield from scanner.sees(*self._openers, *self._dropped_markers)):
            yield from scanner.span(SPACE)
            yield from scanner.until((), output.content)  # a marker here would be inside a JSON string
        elif self._openers or self._dropped_markers or follows_marker:
            yield from self._read_text(Trimmer(output.content, follows_marker))
        else:
            yield from scanner.until((), output.content)

    def _read_text(self, text: Trimmer, *ends: str) -> Parse[None]:
        scanner = self._scanner
        while marker := (yield from scanner.until((*ends, *self._markers()), text.write)):
            text.mark()
            if marker == _RESULT:
                return self._output.end()
            if marker in self._openers:
                self._dropped_markers = (*self._reasoning.parts, *self._tool_format.tags, *self._tool_format.wrappers)
                if self._chat.tool_choice != "none":
                    yield from self._calls.read()
                    continue
            scanner.skip(marker)
            if marker in ends:
                break
        text.end()

    def _markers(self) -> tuple[str, ...]:
        return (*self._openers, *self._dropped_markers, *([_RESULT] if self._output.calls else []))


class HarmonyParser:
    """For gpt-oss, whose output is a series of messages, each with a header that names its channel."""

    def __init__(self, chat: Chat, scanner: Scanner, output: Output) -> None:
        self._chat = chat
        self._scanner = scanner
        self._output = output
        self._calls = ToolCallParser(HARMONY, chat.tools, scanner, output)
        self._used: set[Sink] = set()

    def read(self) -> Parse[None]:
        scanner, output = self._scanner, self._output
        while (yield from scanner.peek()):
            header = yield from self._read_header()
            recipient = _HARMONY_RECIPIENT.search(header)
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
        """Returns "" if there is no header. A header that no message follows is passed on as content."""
        if not (yield from self._scanner.sees(*_HARMONY_HEADER_STARTS, "to=", "<|constrain|>")):
            return ""
        parts: list[str] = []
        end = yield from self._scanner.until(("<|message|>", *_HARMONY_ENDS), parts.append)
        if end == "<|message|>":
            self._scanner.skip(end)
            return "".join(parts)
        self._output.content(_HARMONY_BOILERPLATE.sub("", "".join(parts)).strip())
        return ""

    def _read_prose(self, sink: Sink) -> Parse[None]:
        if (yield from self._scanner.peek()) and not (yield from self._scanner.sees(*HARMONY.tags)):
            sink("\n\n" if sink in self._used else "")
            self._used.add(sink)
        yield from self._read_body(sink)

    def _read_body(self, sink: Sink) -> Parse[None]:
        while (marker := (yield from self._scanner.until(HARMONY.tags, sink))) and marker not in _HARMONY_HEADER_STARTS:
            if self._scanner.skip(marker) in _HARMONY_ENDS:
                return
