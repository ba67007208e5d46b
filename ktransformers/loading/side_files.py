"""Files that a user has put beside a GGUF. They apply unless they seem to be another model's, and then we say so."""

import re
from collections.abc import Callable, Collection
from typing import TypeVar

from gguf import TokenType

from ktransformers.errors import KTransformersError, warn, warn_ignored
from ktransformers.loading.config import is_config_of
from ktransformers.loading.tokenizer_gguf import TEMPLATE, TOKENS, read_vocabulary
from ktransformers.weights.files import Folder, ModelFile
from ktransformers.weights.gguf_file import GGUFModel, gguf_models, model_name

_MARKER = re.compile(r"<[|\uff5c][^<>\s]+[|\uff5c]>")

_Content = TypeVar("_Content")


def read_beside(
    gguf: GGUFModel, file: ModelFile, read: Callable[[ModelFile], _Content], mismatch: Callable[[_Content], str | None]
) -> _Content | None:
    """None, with a warning, if the file does not apply. `mismatch` says why its content cannot be this model's."""
    config = file.repository.find("config.json")
    is_own = is_config_of(config, gguf) if config else None
    if is_own:
        return read(file)
    reason = "the config.json there is another model's" if is_own is False else _other_model(gguf, file)
    if not reason:
        try:
            content = read(file)
        except KTransformersError as error:
            warn_ignored(error)
            return None
        if not (reason := mismatch(content)):
            return content
    warn_not_applied(file, gguf, reason, "put the two into a folder of their own, with the model's config.json")
    return None


def warn_not_applied(file: ModelFile, gguf: GGUFModel, reason: str, advice: str) -> None:
    warn(f"{file} is not applied to {gguf.files[0].name}, because {reason}. To apply it, {advice}.")


def template_mismatch(gguf: GGUFModel, template: str) -> str | None:
    # Some models have been trained on role markers that are plain text. Then their own template has them too.
    own_template, markers = str(gguf.metadata.get(TEMPLATE, "")), _MARKER.findall(template)
    if not (markers and own_template and TOKENS in gguf.metadata):
        return None
    tokens = set(gguf.array(TOKENS, str))
    is_known = any(marker in tokens or marker in own_template for marker in markers)
    return None if is_known else f"the model has no token {markers[0]:.40}"


def stop_token_mismatch(gguf: GGUFModel, tokens: Collection[int]) -> str | None:
    if TOKENS not in gguf.metadata:
        return None
    types = read_vocabulary(gguf).types
    plain = (token for token in tokens if not 0 <= token < len(types) or types[token] == TokenType.NORMAL)
    return next((f"its eos_token_id {token} is no special token of the model" for token in plain), None)


def _other_model(gguf: GGUFModel, file: ModelFile) -> str | None:
    """A hub repository is about one model, but a folder may hold all of a user's downloads."""
    own = model_name(gguf.files[0].name)
    names = gguf_models(file.repository.names) if isinstance(file.repository, Folder) else []
    return next((f"it may be meant for {name}" for name in names if model_name(name) != own), None)
