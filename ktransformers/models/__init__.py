"""Where KTransformers keeps its copies of modeling files. Here those modules give the stock classes."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from ktransformers.legacy.classes import MODULES, stock_class


def _stock_member(module: str, name: str) -> Any:
    if name.startswith("__"):  # `inspect` asks every module for its file, which must not import every model
        raise AttributeError(name)
    home, _, member = str(stock_class(f"{module}.{name}")).rpartition(".")
    return getattr(import_module(home), member)


for _path in MODULES:
    sys.modules[_path] = globals()[_path.rpartition(".")[2]] = ModuleType(_path)
    vars(sys.modules[_path])["__getattr__"] = partial(_stock_member, _path)
