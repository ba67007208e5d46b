"""From a model's name or path to a model that is ready to generate."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ktransformers.errors import KTransformersError, first_line, unknown_name
from ktransformers.optimize.optimize import apply_plan, plan_model
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan import Plan
from ktransformers.weights.files import Repository, Source, locate


def load(
    source: Source, *, rules: Source | None = None, **options: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Builds the stock model of `source`, optimizes it and loads its weights. Returns it with its tokenizer."""
    model, plan = plan_pretrained(source, None, rules, Options.from_keywords(options))
    tokenizer = load_tokenizer(source)
    return apply_plan(model, plan, model.config), tokenizer


def load_config(source: Source) -> PreTrainedConfig:
    """The stock config of a folder, a hub id, or a weight file with a config.json beside it."""
    repository = _repository(source)
    if (file := repository.find("config.json")) is None:
        raise KTransformersError(f"{repository} has no config.json.")
    if not isinstance(kind := file.read_json().get("model_type"), str) or kind not in CONFIG_MAPPING:
        raise KTransformersError(f"{file}: for this transformers, {unknown_name('model_type', kind, CONFIG_MAPPING)}")
    try:
        # Through a file, because transformers decodes infinities only when it reads one.
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(file.read_json()))
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the config classes validate with errors of their own
        raise KTransformersError(f"{file} is not a valid {kind} config: {' '.join(str(error).split())}") from error
    config.name_or_path = repository.location
    return config


def load_tokenizer(source: Source) -> PreTrainedTokenizerBase:
    """The stock tokenizer, from the same places as `load_config`."""
    repository = _repository(source)
    if not any(map(repository.find, ("tokenizer.json", "tokenizer.model", "vocab.json"))):
        raise KTransformersError(f"{repository} has no tokenizer.json, tokenizer.model or vocab.json.")
    try:
        return AutoTokenizer.from_pretrained(repository.location, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise KTransformersError(f"cannot load the tokenizer of {repository}: {first_line(error)}") from error


def plan_pretrained(
    source: Source, weights: Source | None, rules: Source | None, options: Options
) -> tuple[PreTrainedModel, Plan]:
    """The meta model of `source`, and its plan."""
    config = load_config(source)
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:  # a wrong value in the config can raise anything
        raise KTransformersError(
            f"cannot build a causal language model from the config of {source}: "
            f"{type(error).__name__}: {first_line(error)}"
        ) from error
    if weights is None and not isinstance(locate(source), Repository):
        weights = source
    return model, plan_model(model, rules, weights, options)


def _repository(source: Source) -> Repository:
    place = locate(source)
    return place if isinstance(place, Repository) else place.repository
