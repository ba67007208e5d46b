"""Finds every model with experts in the installed transformers, by its source and whatever its mapping."""

import re
from functools import cache
from pathlib import Path

import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

IS_OLDEST = transformers.__version__.startswith("5.17.")

_ROOT = Path(transformers.__file__).parent / "models"
_COMMON_INTERFACE = "@use_experts_implementation"
_EXPERTS = re.compile(r"\nclass \w*(Expert|Moe(Block|MLP|Layer)|MoE|SparseMLP)")

# What `load` must say of those that are no decoder-only text generators.
REFUSED = {
    "diffusion_gemma": "does not generate text token by token",
    "nllb-moe": "has an encoder and a decoder",
    "openai_privacy_filter": "does not generate text token by token",
    "pi05": "does not generate text token by token",
    "switch_transformers": "has an encoder and a decoder",
    "vitpose_backbone": "does not generate text token by token",
}


@cache
def _files(folder, kind):
    return "".join(file.read_text() for file in (_ROOT / folder).glob(f"{kind}_*.py"))


def _source(model_type, kind):
    return _files(model_type_to_module_name(model_type), kind)


def _parts(config):
    """The types of its towers, its text model and their own parts."""
    for name, kind in config.sub_configs.items():
        part = getattr(config, name)
        yield from [getattr(kind, "model_type", None)] if part is None else [part.model_type, *_parts(part)]


def _has_experts(source):
    return _COMMON_INTERFACE in source or _EXPERTS.search(source)


_OWN = {name for name in CONFIG_MAPPING_NAMES if _has_experts(_source(name, "modeling"))}
_AROUND_OTHERS = {
    name
    for name in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    if not _OWN.isdisjoint(re.findall(r'"(\w+)"', _source(name, "configuration")))
}
_DEFAULTS = {name: CONFIG_MAPPING[name]() for name in sorted(_OWN | _AROUND_OTHERS) if CONFIG_MAPPING[name].sub_configs}
_PARTS = {part for config in _DEFAULTS.values() for part in _parts(config)}

# Each multimodal type, with the type of its text model. Mistral publishes Mistral-4 in the type of a dense model.
MULTIMODAL = {"mistral3": "mistral4"} | {
    name: config.get_text_config().model_type
    for name, config in _DEFAULTS.items()
    if config.get_text_config() is not config and name not in REFUSED
}
TEXT_TYPES = sorted(_OWN - _PARTS - MULTIMODAL.keys() - REFUSED.keys() | set(MULTIMODAL.values()))
OTHER_INTERFACES = {name for name in TEXT_TYPES if _COMMON_INTERFACE not in _source(name, "modeling")}
STOCK_EXPERTS = OTHER_INTERFACES - {"llama4_text", "step3p5"}  # they load, but our kernels do not run their experts
