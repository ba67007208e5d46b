"""An answer's pieces from its tokens. A whole answer is the sum of its stream, so the two cannot differ."""

import codecs
from collections.abc import Callable, Collection

from ktransformers.engine.chat.messages import Piece, Reasoning
from ktransformers.engine.chat.output import Output
from ktransformers.engine.chat.scanner import Parse, Scanner
from ktransformers.engine.chat.vocabulary import Vocabulary

Parser = Callable[[Scanner, Output], Parse[object]]


class Reader:
    def __init__(self, vocabulary: Vocabulary, hidden: Collection[int], parser: Parser, output: Output) -> None:
        self.is_stopped = False  # by a stop string, or because the calls are complete
        self.reasoning_tokens = 0
        self.is_amid_reasoning = False  # the last token was its text, and neither part of a call nor half a character
        self._vocabulary = vocabulary
        self._hidden = hidden  # the special tokens that mean nothing to the parser
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")  # holds back an unfinished one
        self._scanner = Scanner()
        self._output = output
        self._parse = parser(self._scanner, output)
        next(self._parse, None)

    @property
    def stop_string(self) -> str | None:
        return self._output.stop_string

    def feed(self, token: int) -> list[Piece]:
        data = self._vocabulary.bytes_of(token)
        if token in self._hidden:
            if not self._output.is_reasoning and (text := data.decode(errors="replace")) in self._output.stop:
                self.is_stopped, self._output.stop_string = True, text
            return self.finish() if self.is_stopped else []
        was_reasoning = self._output.is_reasoning
        self._advance(data, is_last=False)
        self.is_stopped = self._output.is_stopped
        self.reasoning_tokens += was_reasoning or self._output.is_reasoning
        pieces = self._output.take()
        has_reasoned = bool(pieces) and isinstance(pieces[-1], Reasoning)
        self.is_amid_reasoning = has_reasoned and self._output.is_reasoning and not self._characters.getstate()[0]
        return pieces

    def finish(self) -> list[Piece]:
        """What was held back in case it became a character, a marker or a stop string."""
        self._advance(b"", is_last=True)
        self._output.end()
        return self._output.take()

    def _advance(self, data: bytes, is_last: bool) -> None:
        if not self._output.is_stopped:
            self._scanner.add(self._characters.decode(data, is_last), is_last)
            next(self._parse, None)
