"""The classes that rules name: importing them, and the keyword arguments that they take."""

import importlib
import inspect
import pkgutil
import sys
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from ktransformers.errors import KTransformersError, first_line, nearest
from ktransformers.operators.base_operator import BaseInjectedModule

_SHIPPED = "ktransformers.operators"
INJECTED_ARGUMENTS = ("key", "gguf_loader", "config", "orig_module")  # we pass these, not the rule


def import_class(path: str, folder: Path) -> type:
    """Imports `package.module.Class`. Users' modules may lie in `folder`, beside the rule file."""
    first, *rest = path.split(".")
    if not rest or not all(part.isidentifier() for part in (first, *rest)):
        raise _unknown_class(path, None)
    with _importing(path, folder):
        found: object = _import(first)
        if found is None:
            raise _unknown_class(path, None, f" No module {first!r} is installed, or lies beside the rule file.")
        for index, name in enumerate(rest):
            parent, prefix = found, ".".join([first, *rest[:index]])
            is_last = index == len(rest) - 1
            found = _import(f"{prefix}.{name}") if hasattr(parent, "__path__") and not is_last else None
            if (found := found or getattr(parent, name, None)) is None:
                closest = nearest(name, _members(parent, is_last))
                raise _unknown_class(path, closest and ".".join([prefix, closest, *rest[index + 1 :]]))
    if not isinstance(found, type):
        raise _unknown_class(path, None, " It names something that is not a class.")
    return found


def path_of(operator: type) -> str:
    return f"{operator.__module__}.{operator.__name__}"


def is_shipped(operator: type) -> bool:
    return operator.__module__.startswith(_SHIPPED)


@dataclass(frozen=True)
class Keywords:
    choices: dict[str, tuple[object, ...]]  # for each keyword, its `Literal` values if it has any
    required: list[str]
    is_open: bool  # a constructor that is not ours takes **kwargs, and may read anything from it


def keywords_of(operator: type[BaseInjectedModule]) -> Keywords:
    """Follows the constructors up the bases, for as long as each passes on **kwargs."""
    choices: dict[str, tuple[object, ...]] = {}
    required, is_open = [], False
    constructors = [
        base for base in operator.__mro__ if issubclass(base, BaseInjectedModule) and "__init__" in vars(base)
    ]
    for base in constructors:
        parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        for parameter in parameters:
            is_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if is_keyword and parameter.name not in INJECTED_ARGUMENTS:
                choices[parameter.name] = choices.get(parameter.name) or _literals(parameter.annotation)
                if base is constructors[0] and parameter.default is parameter.empty:
                    required.append(parameter.name)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
        is_open |= not is_shipped(base)
    return Keywords(choices, required, is_open)


def _literals(annotation: object) -> tuple[object, ...]:
    """The values of `Literal[...]` or `Literal[...] | None`."""
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    options = [option for option in typing.get_args(annotation) if option is not type(None)]
    if typing.get_origin(annotation) is typing.Union and len(options) == 1 and (values := _literals(options[0])):
        return (*values, None)
    return ()


@contextmanager
def _importing(path: str, folder: Path) -> Iterator[None]:
    sys.path.append(str(folder))
    importlib.invalidate_caches()
    try:
        yield
    except KTransformersError:
        raise
    except Exception as error:  # a module can raise anything, and a lazy one when an attribute is read
        raise KTransformersError(f"importing {path} failed: {type(error).__name__}: {first_line(error)}") from error
    finally:
        sys.path.remove(str(folder))


def _import(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        return None


def _members(parent: object, is_last: bool) -> list[str]:
    if hasattr(parent, "__path__") and not is_last:
        names = [module.name for module in pkgutil.iter_modules(parent.__path__)]
    else:
        names = list(getattr(parent, "__all__", dir(parent)))
    return [name for name in names if not name.startswith("_")]


def _unknown_class(path: str, suggestion: str | None, reason: str = "") -> KTransformersError:
    common = {"Linear": "torch.nn.Linear", "Embedding": "torch.nn.Embedding", "default": "default"}
    for module in _members(importlib.import_module(_SHIPPED), is_last=False):
        common |= {
            name: f"{_SHIPPED}.{module}.{name}" for name in importlib.import_module(f"{_SHIPPED}.{module}").__all__
        }
    name = path.rpartition(".")[2]
    suggestion = common.get(name) or suggestion or common.get(nearest(name, common) or "")
    hint = f" Did you mean {suggestion!r}?" if suggestion else " A class is written as package.module.Class."
    return KTransformersError(f"unknown class {path!r}.{reason}{hint}")
