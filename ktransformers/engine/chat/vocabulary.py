"""A tokenizer as bytes. A token's bytes do not depend on its neighbours, so text can be read a token at a time."""

import json
import re
from functools import cached_property

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """JSON can carry half of a surrogate pair, as when a client cuts a string inside an emoji. UTF-8 cannot."""
    return _SURROGATE.sub("\ufffd", text)


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
        self.tokenizer = tokenizer
        self.size = size  # the number of logits, which may be more or fewer than the tokens
        added = tokenizer.added_tokens_decoder
        self._added = {token: entry.content for token, entry in added.items()}
        self.added = {text: token for token, text in self._added.items() if token < size}
        self.special = frozenset(token for token, entry in added.items() if entry.special).union(
            tokenizer.all_special_ids
        )
        self._count = len(tokenizer) + len(added)  # ids may have gaps
        # The first call also clears any padding and truncation, which must not race with another thread's call.
        self._anchor = self.encode("a")

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Other threads run meanwhile."""
        return self.tokenizer(
            well_formed(text),
            add_special_tokens=add_special_tokens,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        ).input_ids

    def bytes_of(self, token: int) -> bytes:
        """Empty for an id that has a logit but no token."""
        if token in self._added:
            return self._added[token].encode()
        piece = self.tokenizer.convert_ids_to_tokens(token) if 0 <= token < self._count else None
        if piece is None:
            return b""
        if "ByteLevel" in self._decoders:
            return b"".join(_BYTE_OF.get(character) or character.encode() for character in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if self._decoders & {"Metaspace", "ByteFallback"}:
            return piece.replace("▁", " ").encode()
        return self._decode([*self._anchor, token]).removeprefix(self._decode(self._anchor)).encode()

    @cached_property
    def pads_start(self) -> bool:
        """SentencePiece puts a space before a text, which is no part of it."""
        return b"".join(map(self.bytes_of, self._anchor)) == b" a" and self._decode(self._anchor) == "a"

    @cached_property
    def _decoders(self) -> set[str]:
        decoder = getattr(getattr(self.tokenizer, "backend_tokenizer", None), "decoder", None)
        if decoder is None:
            return set()
        state = json.loads(decoder.__getstate__())
        return {step["type"] for step in state.get("decoders", [state])}

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
