"""Text from tokens, one token at a time."""

from transformers import PreTrainedTokenizerBase

_INCOMPLETE = "\ufffd"


class Detokenizer:
    """Holds back only the bytes of an unfinished character. TextStreamer waits for a space, which Thai never has."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._context: list[int] = []  # already shown, and kept because a decoder drops a leading space
        self._pending: list[int] = []
        self._shown = 0  # characters of the two together

    def feed(self, token: int) -> str:
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        fresh = text.rstrip(_INCOMPLETE)[self._shown :]
        self._shown += len(fresh)
        if fresh and self._shown == len(text):
            self._context, self._pending = self._pending, []
            self._shown = len(self._decode(self._context))
        return fresh

    def finish(self) -> str:
        return self._decode(self._context + self._pending)[self._shown :]

    def for_history(self, text: str) -> str:
        """What the chat template should get back of the whole answer."""
        return text

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
