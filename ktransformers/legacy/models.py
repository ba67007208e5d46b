"""KTransformers' own copies of modeling files. Here their classes stand for the stock ones, in rules and in scripts."""

import copy
import re
import sys
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

from transformers import PreTrainedConfig

from ktransformers.families import stock_config_dict

# By the name in `modeling_<name>` and `configuration_<name>`: the model type.
_MODEL_TYPES = {"deepseek": "deepseek_v2"} | {
    name: name for name in ("deepseek_v3", "glm4_moe", "llama", "mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next")
}

# The stock module of each of theirs.
MODULES = {
    f"ktransformers.models.{kind}_{name}": f"transformers.models.{model_type}.{kind}_{model_type}"
    for name, model_type in _MODEL_TYPES.items()
    for kind in ("modeling", "configuration")
}

# By model type, the classes that have another name today.
_RENAMED = {
    "deepseek_v2": {"DeepseekV2MoE": "DeepseekV2Moe", "MoEGate": "DeepseekV2TopkRouter"},
    "deepseek_v3": {"MoEGate": "DeepseekV3TopkRouter"},
}
# Kinds of scaling and of attention had a class each. Now they are settings of one.
_MERGED = {
    r"(Yarn|LinearScaling|DynamicNTKScaling)RotaryEmbedding$": "RotaryEmbedding",
    r"(FlashAttention2|SdpaAttention)$": "Attention",
}


def stock_class(path: str) -> str | None:
    """The stock class's path, if this one is in such a copy."""
    module, _, name = path.rpartition(".")
    if module not in MODULES:
        return None
    for pattern, merged in _MERGED.items():
        name = re.sub(pattern, merged, name)
    model_type = MODULES[module].split(".")[2]
    return f"{MODULES[module]}.{_RENAMED.get(model_type, {}).get(name, name)}"


def register_modules() -> dict[str, ModuleType]:
    """Makes their modules importable, and returns them by their last names."""
    for path in MODULES:
        sys.modules[path] = ModuleType(path)
        vars(sys.modules[path])["__getattr__"] = partial(_stock_member, path)
    return {path.rpartition(".")[2]: sys.modules[path] for path in MODULES}


@cache
def _stock_member(module: str, name: str) -> Any:
    if name.startswith("__"):  # `inspect` asks every module for its file, which must not import every model
        raise AttributeError(name)
    stock_module, _, member = str(stock_class(f"{module}.{name}")).rpartition(".")
    found = getattr(import_module(stock_module), member)
    return _taking_their_configs(found) if name.endswith("ForCausalLM") else found


def _taking_their_configs(stock: Any) -> type:
    def construct(self: Any, config: PreTrainedConfig) -> None:
        stock.__init__(self, _stock_config(config, stock.config_class))

    # transformers reads a model's module to learn what it supports.
    return type(stock.__name__, (stock,), {"__init__": construct, "__module__": stock.__module__})


def _stock_config(config: PreTrainedConfig, kind: type[PreTrainedConfig]) -> PreTrainedConfig:
    """Their scripts read configs with the maker's code, and ask for flash attention, which native layers cannot run."""
    if not isinstance(config, kind):
        return kind.from_dict(stock_config_dict(config.to_dict()), name_or_path=config.name_or_path)
    if "flash" in str(config._attn_implementation):
        config = copy.deepcopy(config)
        config._attn_implementation = None
    return config
