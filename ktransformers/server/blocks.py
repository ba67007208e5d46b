"""An answer as a row of blocks, each of reasoning, content or one call."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from pydantic_core import from_json

from ktransformers.engine.chat.messages import CallStart, Content, Piece, Reasoning
from ktransformers.server.generation import Update, Usage
from ktransformers.server.replies import Json, Wording, to_json


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "content", "call"]
    call_id: str = ""
    name: str = ""
    text: str = ""  # a call's is its arguments
    state: Literal["open", "whole", "cut off"] = "open"

    def arguments(self) -> Json:
        """As an object. Broken ones are wrapped as in the history, so that they fail the tool's own checks."""
        with suppress(ValueError):
            if isinstance(decoded := from_json(self.text), dict):
                to_json(decoded)  # it may hold an infinity
                return decoded
        return {"arguments": self.text}


class BlockWording(Wording):
    """For one choice. A whole answer has the blocks that its stream would have, so the two cannot differ."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.last = Update(0)

    @abstractmethod
    def opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def added(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def written(self, event: Json) -> str: ...

    @abstractmethod
    def answer(self, usage: Usage) -> Json:
        """Once all blocks are closed."""

    def update(self, update: Update) -> str:
        return "".join(map(self.written, self.events(update)))

    def whole(self, choices: Sequence[Update], usage: Usage) -> Json:
        self.events(choices[0])
        return self.answer(usage)

    def events(self, update: Update) -> list[Json]:
        self.last = update
        events: list[Json] = []
        for _, group in groupby(update.pieces, lambda piece: piece if isinstance(piece, CallStart) else type(piece)):
            run = list(group)
            if block := self._new_block(run[0]):
                events += self._close("whole")
                self.blocks.append(block)
                events += self.opened(block)
            if text := "".join(piece.text for piece in run if not isinstance(piece, CallStart)):
                self.blocks[-1].text += text
                events += self.added(self.blocks[-1], text)
        if update.finish:
            events += self._close("cut off" if update.finish == "length" else "whole")
        return events

    def _new_block(self, piece: Piece) -> Block | None:
        index = len(self.blocks)
        match piece:
            case CallStart(_, call_id, name):
                return Block(index, "call", call_id, name)
            case Content() | Reasoning():
                block = Block(index, "content" if isinstance(piece, Content) else "reasoning")
                return None if self.blocks and self.blocks[-1].kind == block.kind else block
        return None  # arguments follow their call's start

    def _close(self, state: Literal["whole", "cut off"]) -> Iterable[Json]:
        if not self.blocks:
            return ()
        self.blocks[-1].state = state
        return self.closed(self.blocks[-1])
