"""The checkpoint's stop tokens and sampling defaults, which a model built from its config alone lacks."""

from contextlib import suppress
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from ktransformers.errors import KTransformersError, first_line
from ktransformers.loading.in_memory import was_loaded
from ktransformers.loading.side_files import read_beside, stop_token_mismatch, warn_not_applied
from ktransformers.loading.tokenizer_folder import chat_template_in
from ktransformers.loading.tokenizer_gguf import TEMPLATE, TOKENS, known_stop_tokens, stop_tokens, token_id
from ktransformers.weights.files import ModelFile, Repository
from ktransformers.weights.gguf_file import GGUFModel
from ktransformers.weights.sources import ModelSource, StoredModel, origin_of
from ktransformers.weights.tensor import InMemoryModel

_FILE = "generation_config.json"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_GGUF_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_generation_config(model: PreTrainedModel, stored: StoredModel) -> GenerationConfig | None:
    """What the user has set on the model wins, then generation_config.json, then a GGUF's metadata."""
    if not model.can_generate():
        return None
    current = model.generation_config.to_diff_dict()
    untouched = GenerationConfig.from_model_config(model.config).to_diff_dict()
    chosen = {name: value for name, value in current.items() if untouched.get(name) != value}

    origin = _origin(model)
    from_json = _from_json(origin, stored)
    if chosen.get("eos_token_id") == from_json.get("eos_token_id"):  # `from_pretrained` has read it, and not the user
        chosen.pop("eos_token_id", None)
    if isinstance(stored, InMemoryModel) and was_loaded(model):
        from_json = {}  # it has its own, and the file may be another revision's
    values = current | from_json
    if isinstance(stored, GGUFModel):
        values = _for_generate(gguf_sampling(stored)) | _gguf_suppressed(stored, model) | values
        # A config.json names one stop token of several, and so does a generation_config.json derived from it.
        has_own_list = from_json.get("eos_token_id") is not None and not from_json.get("_from_model_config")
        more = _gguf_end_of_turn_ids(stored) if has_own_list else stop_tokens(stored)
    else:
        folders = [each.repository for each in (*stored.files[:1], origin) if each]
        more = next(filter(None, map(_folder_end_of_turn_ids, folders)), [])
    named = _eos_token_ids(values)
    if (stops := list(dict.fromkeys([*named, *more]))) != named:
        values["eos_token_id"] = stops if stops[1:] else stops[0]
    if values.get("temperature") == 0:  # other engines' way to say greedy, which transformers refuses
        values = {name: value for name, value in values.items() if name not in _SAMPLING} | {"do_sample": False}
    if isinstance(values.get("top_k"), int):
        values["top_k"] = max(values["top_k"], 0)  # likewise, they turn it off with -1
    values = values | chosen
    values.pop("_from_model_config", None)
    try:
        return GenerationConfig(**values)
    except (ValueError, TypeError) as error:
        raise KTransformersError(f"the generation defaults of {stored} are invalid: {first_line(error)}") from error


def _origin(model: PreTrainedModel) -> ModelSource | None:
    """Of its config. It may be out of reach, and the weights suffice."""
    with suppress(KTransformersError):
        if model.name_or_path and (origin := origin_of(model)).repository.names:
            return origin
    return None


def _from_json(origin: ModelSource | None, stored: StoredModel) -> dict[str, Any]:
    beside = stored.files[0].repository.find(_FILE) if stored.files else None
    at_origin = origin.repository.find(_FILE) if origin else None
    named = at_origin if origin and origin.file is None else None  # in a folder that the user has named
    if not isinstance(stored, GGUFModel):
        return _read(file) if (file := beside or named) else {}
    if named:
        if beside and beside.read_bytes() != named.read_bytes():
            warn_not_applied(beside, stored, f"{named} comes first", "put it in that file's place")
        return _read(named)
    if (file := beside or at_origin) is None:
        return {}
    return read_beside(stored, file, _read, lambda values: stop_token_mismatch(stored, _eos_token_ids(values))) or {}


def _eos_token_ids(values: dict[str, Any]) -> list[Any]:
    return as_list(values.get("eos_token_id"))


def _read(file: ModelFile) -> dict[str, Any]:
    values = file.read_json()
    if not all(type(token) is int for token in _eos_token_ids(values)):
        raise KTransformersError(f"{file}: eos_token_id is {values['eos_token_id']!r:.60}, and must be token ids.")
    if not isinstance(values.get("do_sample"), int | None):
        raise KTransformersError(f"{file}: do_sample is {values['do_sample']!r:.60}, and must be true or false.")
    return values


def _gguf_suppressed(file: GGUFModel, model: PreTrainedModel) -> dict[str, list[int]]:
    """As in llama.cpp, an id outside the vocabulary is left out."""
    key, size = "tokenizer.ggml.suppress_tokens", model.config.get_text_config().vocab_size
    ids = [token for token in file.array(key, int) if 0 <= token < size] if key in file.metadata else []
    return {"suppress_tokens": ids} if ids else {}


def _gguf_end_of_turn_ids(file: GGUFModel) -> list[int]:
    """The tokens that end a turn of a chat. A fine-tune's config often names only its base model's."""
    template = str(file.metadata.get(TEMPLATE, ""))
    eos, texts = token_id(file, "eos"), file.array(TOKENS, str) if TOKENS in file.metadata else None
    return [token for token in stop_tokens(file) if token == eos or (texts and texts[token] in template)]


def _folder_end_of_turn_ids(repository: Repository) -> list[int]:
    """From the tokenizer's files, which take a second to load as a tokenizer."""
    # `generate` needs no tokenizer, and whoever loads a broken one is told of it then.
    with suppress(KTransformersError, AttributeError, KeyError, TypeError, ValueError):
        settings = repository.read_json("tokenizer_config.json")
        eos = settings.get("eos_token") or repository.read_json("special_tokens_map.json").get("eos_token")
        ids = {entry["content"]: int(token) for token, entry in settings.get("added_tokens_decoder", {}).items()} or {
            entry["content"]: int(entry["id"])
            for entry in repository.read_json("tokenizer.json").get("added_tokens", ())
        }
        eos, template = eos["content"] if isinstance(eos, dict) else eos, chat_template_in(repository) or ""
        in_template = [text for text in known_stop_tokens(ids) if text in template]
        return [ids[text] for text in (eos, *in_template) if text in ids]
    return []


def gguf_sampling(stored: StoredModel) -> dict[str, Any]:
    """The sampling keys of a GGUF, by transformers' names. A temperature of 0 is greedy."""
    metadata = stored.metadata if isinstance(stored, GGUFModel) else {}
    values = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _GGUF_SAMPLING.items()}
    numbers = {name: max(round(value, 6), 0) for name, value in values.items() if isinstance(value, int | float)}
    return {name: value for name, value in numbers.items() if value > 0 or name in ("temperature", "top_k", "min_p")}


def _for_generate(sampling: dict[str, Any]) -> dict[str, Any]:
    """`generate` is greedy without a temperature, and then warns of its filters."""
    if "temperature" in sampling:
        return sampling | {"do_sample": True}
    return {name: value for name, value in sampling.items() if name not in _SAMPLING}


def as_list(values: Any) -> list[Any]:
    """Of a setting that holds nothing, one value or several."""
    return [] if values is None else list(values) if isinstance(values, list | tuple) else [values]
