"""One model's way from a chat to tokens, and from tokens back to an answer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from ktransformers.engine.batching.requests import Constraint
from ktransformers.engine.chat.messages import Chat
from ktransformers.engine.chat.output import Output, Trimmer
from ktransformers.engine.chat.reader import Reader
from ktransformers.engine.chat.scanner import Parse, Scanner
from ktransformers.engine.chat.vocabulary import Vocabulary
from ktransformers.errors import KTransformersError, first_line


@dataclass(frozen=True)
class Prompt:
    """Each choice takes a reader and a constraint of its own."""

    ids: list[int]
    reader: Callable[[], Reader]
    constraint: Callable[[], Constraint | None]


class Language:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_tokens: Collection[int], vocabulary: int) -> None:
        self._vocabulary = Vocabulary(tokenizer, vocabulary)
        self.stop_tokens = frozenset(stop_tokens)

    def chat(self, chat: Chat) -> Prompt:
        if chat.tools or chat.schema is not None:
            raise KTransformersError("tools and schemas are not supported.")
        messages = [{"role": message.role, "content": message.content} for message in chat.messages]
        try:
            text = self._vocabulary.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, **chat.template_options
            )
        except Exception as error:
            raise KTransformersError(
                f"the model's chat template fails on this conversation: {first_line(error)}"
            ) from error
        if chat.force_think and not text.rstrip().endswith("<think>"):
            text += "<think>\n"

        def parse(scanner: Scanner, output: Output) -> Parse[None]:
            if thinks := text.rstrip().endswith("<think>") or bool((yield from scanner.take("<think>"))):
                output.is_reasoning = True
                scanner.skip((yield from scanner.until(["</think>"], Trimmer(output.reasoning, True).write)))
                output.is_reasoning = False
            yield from scanner.until([], Trimmer(output.content, True).write if thinks else output.content)

        hidden = self._vocabulary.special - {self._vocabulary.added.get(tag) for tag in ("<think>", "</think>")}
        ids = self._vocabulary.encode(text)
        return Prompt(ids, lambda: Reader(self._vocabulary, hidden, parse, Output(chat.stop)), lambda: None)

    def text(
        self, prompt: str | Sequence[int], stop: Sequence[str] = (), schema: Mapping[str, Any] | None = None
    ) -> Prompt:
        if schema is not None:
            raise KTransformersError("schemas are not supported.")
        ids = self._vocabulary.encode(prompt, add_special_tokens=True) if isinstance(prompt, str) else list(prompt)

        def parse(scanner: Scanner, output: Output) -> Parse[str]:
            return scanner.until([], output.content)

        return Prompt(
            ids, lambda: Reader(self._vocabulary, self._vocabulary.special, parse, Output(stop)), lambda: None
        )

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.bytes_of(token)

    def decode(self, ids: Sequence[int]) -> str:
        return self._vocabulary.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
