"""The tokenizer of a Hugging Face folder. None of the folder's code is run."""

import base64
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gguf import TokenType
from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ktransformers.errors import KTransformersError, first_line
from ktransformers.loading.tokenizer_pipelines import PRE_TOKENIZERS, TokenTable, byte_level_text
from ktransformers.text import decode_text
from ktransformers.weights.files import ModelFile, Repository

VOCABULARY_FILES = ("tokenizer.json", "tiktoken.model", "tokenizer.model", "vocab.json")  # in order of preference

_SETTINGS, TEMPLATE_FILE = "tokenizer_config.json", "chat_template.jinja"
_OTHER_FILES = (_SETTINGS, TEMPLATE_FILE, "config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json")
_BYTE_LEVEL = re.compile(rb'"type":\s*"ByteLevel"')
_KIMI_CLASS = "TikTokenTokenizer"
_RESERVED_TOKENS = 256


def tokenizer_from_folder(repository: Repository, config: ModelFile | None) -> PreTrainedTokenizerBase:
    """`config` is the folder's config.json, if that is the model's own."""
    name = next(name for name in VOCABULARY_FILES if repository.find(name))
    settings = file.read_json() if (file := repository.find(_SETTINGS)) else None
    try:
        if name == "tiktoken.model" and (ranks := repository.find(name)):
            tokenizer = _from_tiktoken(ranks, settings)
            tokenizer.chat_template = chat_template_in(repository)
        else:
            loader = PreTrainedTokenizerFast if _is_taken_as_written(repository, config, settings) else AutoTokenizer
            with _loadable_folder(repository, name) as location:
                tokenizer = loader.from_pretrained(location, trust_remote_code=False)
            tokenizer.name_or_path = repository.location
        tokenizer("a", verbose=False)  # some settings fail only when they are used
    except KTransformersError:
        raise
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise KTransformersError(f"cannot load the tokenizer of {repository} ({name}): {first_line(error)}") from error
    return tokenizer


def _is_taken_as_written(repository: Repository, config: ModelFile | None, settings: dict[str, Any] | None) -> bool:
    """Whether tokenizer.json is read without the class that AutoTokenizer would choose."""
    if (file := repository.find("tokenizer.json")) is None:
        return False
    # AutoTokenizer goes by the config.json, even a stranger's, and wants remote code for an unknown one.
    if config is None or config.read_json().get("model_type") not in CONFIG_MAPPING:
        return True
    # A class puts its own pre-tokenizer in place of the file's, and makers name any class. Only its default special
    # tokens, and its repairs of SentencePiece, are worth having.
    return "eos_token" in (settings or {}) and _BYTE_LEVEL.search(file.read_bytes()) is not None


def chat_template_in(repository: Repository) -> Any:
    if file := repository.find(TEMPLATE_FILE):
        return file.read_text()
    template = repository.read_json(_SETTINGS).get("chat_template")
    return template if isinstance(template, str) else None


@contextmanager
def _loadable_folder(repository: Repository, vocabulary: str) -> Iterator[str]:
    """transformers misses a name in another letter case, and fails on a BOM or puts it into every prompt."""
    files = {name: file for name in (vocabulary, *_OTHER_FILES) if (file := repository.find(name))}
    contents = {name: file.read_bytes() for name, file in files.items()}
    for name, file in files.items():
        if name != "tokenizer.model":  # which is no text
            decode_text(contents[name], file)  # transformers' own error would not name the file
    if all(file.name == name and not contents[name].startswith(BOM_UTF8) for name, file in files.items()):
        others = [repository.file(name) for name in repository.nested_names if _is_also_read(name)]
        with repository.as_folder([*files.values(), *others]) as folder:
            yield folder
        return
    with TemporaryDirectory() as folder:
        for name, content in contents.items():
            Path(folder, name).write_bytes(content.removeprefix(BOM_UTF8))
        yield folder


def _is_also_read(name: str) -> bool:
    """By transformers, if it is there."""
    return name in (*VOCABULARY_FILES, "chat_template.json") or name.startswith("additional_chat_templates/")


def _from_tiktoken(file: ModelFile, settings: dict[str, Any] | None) -> PreTrainedTokenizerBase:
    """`settings` is the content of tokenizer_config.json."""
    if settings is None:
        raise KTransformersError(f"{file} needs the model's tokenizer_config.json beside it.")
    if (kind := settings.get("tokenizer_class", _KIMI_CLASS)) != _KIMI_CLASS:
        raise KTransformersError(
            f"{file} is for a {kind}, whose way to split text is only in its Python code, which is never run. "
            "Put a tokenizer.json beside it."
        )

    tokens = _read_ranks(file)
    types: list[int] = [TokenType.NORMAL] * len(tokens)
    added = {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    for index in range(len(tokens), len(tokens) + _RESERVED_TOKENS):
        token = added.get(index, {"content": f"<|reserved_token_{index}|>"})
        tokens.append(token["content"])
        types.append(TokenType.CONTROL if token.get("special", True) else TokenType.USER_DEFINED)
    vocabulary = TokenTable(tokens, types)
    return PreTrainedTokenizerFast(
        tokenizer_object=vocabulary.byte_level(vocabulary.merges_by_score(), PRE_TOKENIZERS["kimi-k2"]),
        **{name: _text(settings.get(name)) for name in ("bos_token", "eos_token", "unk_token", "pad_token")},
    )


def _read_ranks(file: ModelFile) -> list[str]:
    """Each line has a token in base64, and its id."""
    words = file.read_text().split()
    try:
        ranks = {int(rank): base64.b64decode(token) for token, rank in zip(words[::2], words[1::2], strict=True)}
        return [byte_level_text(ranks[rank]) for rank in range(len(ranks))]
    except (ValueError, KeyError) as error:
        raise KTransformersError(f"{file} is truncated or corrupt: it is no list of tokens and ids.") from error


def _text(token: str | dict[str, Any] | None) -> str | None:
    return token["content"] if isinstance(token, dict) else token
