"""The chat template of a family whose maker ships none: the file `families/MODEL_TYPE.jinja`."""

from importlib.resources import files

from ktransformers import families
from ktransformers.loading.config import own_config_file
from ktransformers.weights.gguf_file import GGUFModel
from ktransformers.weights.sources import ModelSource, StoredModel

_SUFFIX = ".jinja"
_PREVIEW = "{%- set is_preview = is_preview | default(true) -%}\n"


def family_template(source: ModelSource, weights: StoredModel | None) -> str | None:
    """The model's type comes from its config.json, or else from its GGUF. None if that family has no template."""
    config = file.read_json() if (file := own_config_file(source)) else {}
    model_types = [config.get("model_type")] if config else _model_types_of(weights)
    for template in files(families).iterdir():
        if template.name.endswith(_SUFFIX) and template.name.removesuffix(_SUFFIX) in model_types:
            return _PREVIEW * _is_v4_preview(config) + template.read_text(encoding="utf-8")
    return None


def _model_types_of(weights: StoredModel | None) -> list[str]:
    architecture = weights.metadata.get("general.architecture") if isinstance(weights, GGUFModel) else None
    return [
        name for name, family in families.all_families().items() if architecture in families.architectures_of(family)
    ]


def _is_v4_preview(config: dict[str, object]) -> bool:
    """No key names the prompt format. The releases that changed its levels of effort also brought a DSpark drafter."""
    return config.get("model_type") == "deepseek_v4" and not any(key.startswith("dspark_") for key in config)
