"""One small file for each model family, holding all that is special about it. A file here registers itself."""

import pkgutil
from functools import cache
from importlib import import_module

from ktransformers.families.base import Family


@cache
def all_families() -> dict[str, type[Family]]:
    """By transformers' `model_type`."""
    families = {}
    for module in pkgutil.iter_modules(__path__):
        for member in vars(import_module(f"{__name__}.{module.name}")).values():
            if isinstance(member, type) and issubclass(member, Family) and "model_type" in vars(member):
                families[member.model_type] = member
    return families
