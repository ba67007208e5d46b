"""Builds `tokenizers` pipelines from a list of tokens: llama.cpp's pre-tokenizers, byte-level BPE and SentencePiece."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

Merge = tuple[str, str]

_SPACE = "\u2581"  # SentencePiece's
_PLACEHOLDER = r"\[PAD\d+\]\z"
_ADDED_TYPES = {TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN}

# Byte-level vocabularies spell a printable Latin-1 byte as itself, and the others from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_SHIFTED = {byte: 0x100 + index for index, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits further what the earlier ones left; no text is dropped
    ignore_merges: bool = False  # a word that is a token is taken whole
    add_bos: bool = False  # if the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or sign that joins the word after it
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2_WORDS = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)"


def _gpt4_words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(ending: str = f"{_CONTRACTION}?", within: str = "") -> str:
    """Words that end where lower case turns to upper, as in camelCase."""
    upper, lower = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{within}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


# Most cased letters. DeepSeek spells them out, so they do not grow with Unicode.
_DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_SIGNS = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002"
_DEEPSEEK_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LLM = (r"[\r\n]", rf"\s?[{_DEEPSEEK_LETTERS}]+", rf"\s?[{_DEEPSEEK_SIGNS}]+", r"\s+$", _DEEPSEEK_ASIAN)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Han and kana
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_NOT_HAN = r"&&[^\p{Han}]"
_KIMI = rf"\p{{Han}}+|{_cased_words(within=_NOT_HAN)}|{_THREE_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}"
_GPT4O = rf"{_cased_words()}|{_THREE_DIGITS}|{_SIGNS}[\r\n/]*|{_SPACES}"
_TEKKEN = rf"{_cased_words(ending='')}|{_DIGIT}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4 = PreTokenizer((_gpt4_words(_THREE_DIGITS),))

# With all the names that llama.cpp has for each, leaving out those of embedding models.
_NAMES = {
    PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2_WORDS, r"\p{N}+", "[0-9]{3}")): "default",
    PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2_WORDS, "[0-9]{3}")): "falcon",
    PreTokenizer((_GPT2_WORDS,)): "gpt-2 olmo mpt phi-2 gigachat jais trillion a.x-4.0 mellum exaone4 granite-docling",
    PreTokenizer((_DIGIT, _GPT2_WORDS)): "refact smollm starcoder command-r codeshell exaone minerva-7b mellum2",
    _GPT4: "dbrx smaug-bpe chatglm-bpe",
    replace(_GPT4, ignore_merges=True): "glm4 glm5",
    replace(_GPT4, ignore_merges=True, add_bos=True): "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2",
    PreTokenizer((_gpt4_words(_DIGIT),)): (
        "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan kormo solar-open grok-2 bailingmoe bailingmoe2 llada-moe"
    ),
    PreTokenizer((_gpt4_words(_DIGIT, letters=r"\p{L}\p{M}"),)): "qwen35",
    PreTokenizer((_THREE_DIGITS, _gpt4_words(r"\p{N}+")), ignore_merges=True): "minicpm5",
    PreTokenizer((rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}|{_SIGNS}|{_SPACES}",)): "seed-coder",
    PreTokenizer((_GPT4O,)): "gpt-4o minimax-m2 llama4 kanana2 talkie",
    PreTokenizer((_TEKKEN,), ignore_merges=True, add_bos=True): "tekken pixtral",
    PreTokenizer((_KIMI,), ignore_merges=True): "kimi-k2",
    PreTokenizer((*_DEEPSEEK_LLM, r"\p{N}+")): "deepseek-llm",
    PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT)): "deepseek-coder",
    PreTokenizer(_DEEPSEEK_V3): "deepseek-v3 hunyuan-dense hy_v4 joyai-llm",
}
PRE_TOKENIZERS = {name: pre_tokenizer for pre_tokenizer, names in _NAMES.items() for name in names.split()}


def byte_level_text(content: bytes) -> str:
    return content.decode("latin-1").translate(_SHIFTED)


def placeholder(index: int) -> str:
    """llama.cpp's name for an id that only pads the embedding. It decodes to nothing."""
    return f"[PAD{index}]"


@dataclass
class TokenTable:
    tokens: list[str]  # by id, all different
    types: list[int]  # GGUF's token types

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    @cached_property
    def added_tokens(self) -> list[AddedToken]:
        """Those that are matched in the text before it is split."""
        return [
            AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)
            for token, kind in zip(self.tokens, self.types, strict=True)
            if kind in _ADDED_TYPES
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
        # Added tokens are plain text, but the decoder would take DeepSeek's "ü" for the byte that is spelt so.
        alphabet = set(pre_tokenizers.ByteLevel.alphabet())
        respell = [
            decoders.Replace(Regex(rf"\A{re.escape(text)}\z"), byte_level_text(text.encode()))
            for text in (token.content for token in self.added_tokens)
            if not text.isascii() and alphabet.issuperset(text)
        ]
        return self._finish(backend, [*respell, decoders.ByteLevel()])

    def sentencepiece(self, merges: list[Merge], unknown: str | None, add_space_prefix: bool) -> Tokenizer:
        backend = Tokenizer(models.BPE(self.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        # A normalizer sees each stretch between added tokens by itself, so each gets the prefix.
        prefix = [normalizers.Prepend(_SPACE)] if add_space_prefix else []
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        return self._finish(backend, [*steps, decoders.Strip(" ", left=1)] if add_space_prefix else steps)

    def _finish(self, backend: Tokenizer, steps: list[decoders.Decoder]) -> Tokenizer:
        backend.decoder = decoders.Sequence([decoders.Replace(Regex(_PLACEHOLDER), ""), *steps])
        backend.add_tokens(self.added_tokens)
        return backend
