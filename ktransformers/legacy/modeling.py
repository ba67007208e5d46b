"""What scripts get when they import a class from KTransformers' copy of a modeling file."""

import copy
from functools import cache
from importlib import import_module
from typing import Any

from transformers import PreTrainedConfig

from ktransformers.families import stock_config_dict
from ktransformers.legacy.classes import stock_class


@cache
def stock_member(module: str, name: str) -> Any:
    if name.startswith("__"):  # `inspect` asks every module for its file, which must not import every model
        raise AttributeError(name)
    home, _, member = str(stock_class(f"{module}.{name}")).rpartition(".")
    found = getattr(import_module(home), member)
    return _taking_their_configs(found) if name.endswith("ForCausalLM") else found


def _taking_their_configs(stock: Any) -> type:
    def construct(self: Any, config: PreTrainedConfig) -> None:
        stock.__init__(self, _stock_config(config, stock.config_class))

    # transformers reads a model's module to learn what it supports.
    return type(stock.__name__, (stock,), {"__init__": construct, "__module__": stock.__module__})


def _stock_config(config: PreTrainedConfig, kind: type[PreTrainedConfig]) -> PreTrainedConfig:
    """Their scripts read configs with the maker's code, and ask for flash attention, which has no native steps."""
    if not isinstance(config, kind):
        return kind.from_dict(stock_config_dict(config.to_dict()), name_or_path=config.name_or_path)
    if "flash" in str(config._attn_implementation):
        config = copy.deepcopy(config)
        config._attn_implementation = None
    return config
