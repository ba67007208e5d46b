"""Where KTransformers keeps its copies of modeling files. Here those modules give the stock classes."""

import sys
from functools import partial
from types import ModuleType

from ktransformers.legacy.classes import MODULES
from ktransformers.legacy.modeling import stock_member

for _path in MODULES:
    sys.modules[_path] = globals()[_path.rpartition(".")[2]] = ModuleType(_path)
    vars(sys.modules[_path])["__getattr__"] = partial(stock_member, _path)
