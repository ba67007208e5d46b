"""gpt-oss answers in several messages, each with a header that names its channel."""

from transformers import PreTrainedTokenizerBase

from ktransformers.engine.detokenizer import Detokenizer


class ChannelDetokenizer(Detokenizer):
    """Drops the headers, and shows the reasoning between <think> and </think> as other models do."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer)
        self._header: list[int] | None = None  # while one is being read
        self._is_reasoning = False

    def feed(self, token: int) -> str:
        name = self._tokenizer.convert_ids_to_tokens(token)
        if name in ("<|end|>", "<|start|>", "<|channel|>"):
            self._header = []
        elif self._header is None:
            return super().feed(token)
        elif name == "<|message|>":
            channel, self._header = self._decode(self._header), None
            return self._switch(channel.startswith("analysis"))
        else:
            self._header.append(token)
        return ""

    def finish(self) -> str:
        return super().finish() + self._switch(False)

    def for_history(self, text: str) -> str:
        """The template takes all content for the final message."""
        return text.partition("\n</think>\n\n")[2] if text.startswith("<think>\n") else text

    def _switch(self, is_reasoning: bool) -> str:
        was_reasoning, self._is_reasoning = self._is_reasoning, is_reasoning
        return "" if was_reasoning == is_reasoning else "<think>\n" if is_reasoning else "\n</think>\n\n"


def detokenizer_for(tokenizer: PreTrainedTokenizerBase) -> Detokenizer:
    has_channels = "<|channel|>" in str(tokenizer.chat_template) and "<|message|>" in tokenizer.get_added_vocab()
    return ChannelDetokenizer(tokenizer) if has_channels else Detokenizer(tokenizer)
