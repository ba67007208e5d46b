"""A list of tokens, and the `tokenizers` pipelines that cut text into them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ktransformers.weights.tokenizer.pre_tokenizers import PreTokenizer

Merge = tuple[str, str]

_SPACE = "\u2581"  # SentencePiece's
_PLACEHOLDER = r"\[PAD\d+\]\z"
_WHOLE = {TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN}

# Byte-level vocabularies spell a printable Latin-1 byte as itself, and the others from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_SHIFTED = {byte: 0x100 + index for index, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}


def spell_bytes(content: bytes) -> str:
    return content.decode("latin-1").translate(_SHIFTED)


def placeholder(index: int) -> str:
    """llama.cpp's name for an id that only pads the embedding. It decodes to nothing."""
    return f"[PAD{index}]"


@dataclass
class Vocabulary:
    tokens: list[str]  # by id, all different
    types: list[int]  # GGUF's token types

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    @cached_property
    def whole_tokens(self) -> list[AddedToken]:
        """Those that are found in the text before anything else cuts it."""
        return [
            AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)
            for token, kind in zip(self.tokens, self.types, strict=True)
            if kind in _WHOLE
        ]

    def merges_by_score(self, scores: Sequence[float] | None = None) -> list[Merge]:
        """SentencePiece and tiktoken list no merges: any two tokens join if that makes one, the best first.

        Without scores, a lower id is better.
        """
        normal = [index for index, kind in enumerate(self.types) if kind == TokenType.NORMAL]
        ids = self.ids
        ranked = [
            # Among equal scores, as runs of spaces have, the run on the left must keep growing.
            (-scores[index] if scores else index, -cut, token[:cut], token[cut:])
            for index in normal
            for token in [self.tokens[index]]
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]
        return [(left, right) for _, _, left, right in sorted(ranked)]

    def byte_level(self, merges: list[Merge], pre_tokenizer: PreTokenizer) -> Tokenizer:
        backend = Tokenizer(models.BPE(self.ids, merges, ignore_merges=pre_tokenizer.ignore_merges))
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        # Whole tokens are plain text, but the decoder would take DeepSeek's "ü" for the byte that is spelt so.
        alphabet = set(pre_tokenizers.ByteLevel.alphabet())
        respell = [
            decoders.Replace(Regex(rf"\A{re.escape(text)}\z"), spell_bytes(text.encode()))
            for text in (token.content for token in self.whole_tokens)
            if not text.isascii() and alphabet.issuperset(text)
        ]
        return self._finish(backend, [*respell, decoders.ByteLevel()])

    def sentencepiece(self, merges: list[Merge], unknown: str | None, add_space_prefix: bool) -> Tokenizer:
        backend = Tokenizer(models.BPE(self.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        # A normalizer sees each stretch between whole tokens by itself, so each gets the prefix.
        prefix = [normalizers.Prepend(_SPACE)] if add_space_prefix else []
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        return self._finish(backend, [*steps, decoders.Strip(" ", left=1)] if add_space_prefix else steps)

    def _finish(self, backend: Tokenizer, steps: list[decoders.Decoder]) -> Tokenizer:
        backend.decoder = decoders.Sequence([decoders.Replace(Regex(_PLACEHOLDER), ""), *steps])
        backend.add_tokens(self.whole_tokens)
        return backend
