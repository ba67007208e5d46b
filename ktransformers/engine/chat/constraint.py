"""Holds a model to a grammar, with llguidance."""

from collections.abc import Callable, Collection
from functools import partial

import llguidance
import numpy as np

from ktransformers.engine.chat.lark import unenforceable
from ktransformers.engine.chat.vocabulary import Vocabulary
from ktransformers.engine.sampler import Floats
from ktransformers.errors import KTransformersError

_NOT_TEXT = b"\xff"  # how llguidance marks a token that no text matches


class GrammarConstraint:
    def __init__(self, matcher: llguidance.LLMatcher, stop_tokens: list[int]) -> None:
        self._matcher = matcher
        self._stop_tokens = stop_tokens

    def restrict(self, scores: Floats) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        is_allowed = np.unpackbits(bits, count=len(scores), bitorder="little")
        is_allowed[self._stop_tokens] = self._matcher.is_accepting()
        np.putmask(scores, is_allowed == 0, -np.inf)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise unenforceable("the schema on this answer", self._matcher.get_error())


class GrammarCompiler:
    """Sees the same bytes in each token as a reader does, so the two agree on the text."""

    def __init__(self, vocabulary: Vocabulary, hidden: Collection[int], stop_tokens: Collection[int]) -> None:
        self._stop_tokens = [token for token in stop_tokens if 0 <= token < vocabulary.size]
        if not self._stop_tokens:
            raise KTransformersError("the model has no stop token, so it could not end an answer that has a schema.")
        table = _Table(vocabulary, {*hidden, *stop_tokens})
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(table))

    def compile(self, source: str) -> Callable[[], GrammarConstraint]:
        matcher = llguidance.LLMatcher(self._tokenizer, source, log_level=0)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise unenforceable("the schema", matcher.get_error())
        return partial(self._start, matcher)

    def _start(self, matcher: llguidance.LLMatcher) -> GrammarConstraint:
        return GrammarConstraint(matcher.deep_copy(), self._stop_tokens)


class _Table:
    """A vocabulary as llguidance takes it. Its end token is one past the logits: we allow the real ones ourselves."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, hidden: Collection[int]) -> None:
        self._vocabulary = vocabulary
        texts = [b"" if token in hidden else vocabulary.bytes_of(token) for token in range(vocabulary.size)]
        self._ids = {text: token for token, text in enumerate(texts) if text}
        self._longest = max(map(len, self._ids))
        self.eos_token_id = vocabulary.size
        self.tokens = [
            text if text and not text.startswith(_NOT_TEXT) else _NOT_TEXT + b"<[%d]>" % token
            for token, text in enumerate([*texts, b""])
        ]

    def __call__(self, text: bytes) -> list[int]:
        """Where the grammar leaves no choice of text, the model must take these tokens, which it is used to."""
        ids = self._vocabulary.encode(text.decode(errors="replace"))
        if all(token < self.eos_token_id for token in ids) and b"".join(self.tokens[token] for token in ids) == text:
            return ids
        ids = []  # the tokenizer has added a space, normalized the text, or used a token that is ruled out
        while text:
            length = next((end for end in range(min(len(text), self._longest), 0, -1) if text[:end] in self._ids), 0)
            if not length:
                break
            ids.append(self._ids[text[:length]])
            text = text[length:]
        return ids
