"""What a model's token ids stand for, to tell whether two models mean the same by them."""

from dataclasses import dataclass

from gguf import TokenType

from ktransformers.loading.tokenizer import read_tokenizer
from ktransformers.loading.tokenizer_folder import VOCABULARY_FILES
from ktransformers.loading.tokenizer_gguf import TOKENS, read_vocabulary
from ktransformers.weights.gguf_file import GGUFModel
from ktransformers.weights.sources import ModelSource, StoredModel

_ORDINARY = (TokenType.NORMAL, TokenType.BYTE)


@dataclass(frozen=True)
class Vocabulary:
    """An id that is neither ordinary nor special only pads the embedding."""

    tokens: dict[int, str]  # by id
    ordinary: set[int]  # the pieces of text
    special: set[int]  # control tokens, and others that were added

    @classmethod
    def from_weights(cls, weights: StoredModel) -> "Vocabulary | None":
        """A GGUF lists its tokens, and they can be read even where its tokenizer cannot be built."""
        if not isinstance(weights, GGUFModel) or TOKENS not in weights.metadata:
            return None
        types = dict(enumerate(read_vocabulary(weights).types))
        ordinary = {index for index, kind in types.items() if kind in _ORDINARY}
        special = {index for index, kind in types.items() if kind != TokenType.UNUSED} - ordinary
        return cls(dict(enumerate(weights.array(TOKENS, str))), ordinary, special)

    @classmethod
    def from_tokenizer_files(cls, source: ModelSource) -> "Vocabulary | None":
        if not any(map(source.repository.find, VOCABULARY_FILES)):
            return None
        tokenizer = read_tokenizer(source)
        tokens = {index: text for text, index in tokenizer.get_vocab().items()}
        special = set(tokenizer.added_tokens_decoder)
        return cls(tokens, tokens.keys() - special, special)

    def differences(self, other: "Vocabulary") -> list[int]:
        """The ids, in order, that are a piece of text in one of the two, and another piece or nothing in the other.

        Special tokens do not count: fine-tunes add and rename them, and GGUF spells some of them otherwise.
        """
        compared = (self.ordinary | other.ordinary) - self.special - other.special
        return sorted(index for index in compared if self.tokens.get(index) != other.tokens.get(index))
