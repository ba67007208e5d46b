"""Rule files: finding, parsing and checking them. Their schema is in docs/rules.md."""

import os
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from ktransformers.errors import KTransformersError, nearest, unknown_name
from ktransformers.kernels import devices
from ktransformers.operators.base_operator import BaseInjectedModule
from ktransformers.optimize.classes import INJECTED_ARGUMENTS, Keywords, import_class, keywords_of
from ktransformers.optimize.layers import LayerSet, layer_index
from ktransformers.optimize.yaml_lines import Located, read_yaml
from ktransformers.weights.files import Source, looks_like_hub_id

SHIPPED = Path(__file__).parent.parent / "optimize_rules"
DEFAULT = SHIPPED / "default.yaml"
DEVICE_KWARGS = ("generate_device", "prefill_device", "out_device", "device")
_OUR_KWARGS = (*DEVICE_KWARGS, "transfer_map")  # any rule may have them

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Rule:
    number: int
    line: int
    where: str  # file:line
    name: re.Pattern[str] | None
    module_class: type | None
    layers: LayerSet | None
    operator: type[BaseInjectedModule] | None  # None keeps the module
    kwargs: dict[str, Any]  # without the devices
    devices: dict[str, tuple[str, str]]  # by kwarg: the name, and file:line
    transfer_map: dict[int, str]  # the device from each of these layers on
    recursive: bool

    def matches(self, key: str, module: nn.Module) -> bool:
        return (
            (self.name is None or self.name.search(key) is not None)
            and (self.layers is None or layer_index(key) in self.layers)
            and (self.module_class is None or isinstance(module, self.module_class))
        )


@dataclass(frozen=True)
class RuleFile:
    path: Path
    rules: list[Rule]
    weights: Source | None


def load_rules(source: Source | None) -> RuleFile:
    path = _find(source)
    content, weights = read_yaml(path), None
    if isinstance(content, Located):
        if "match" in content:
            raise content.error("match", "rules form a list: start each with '- match:'.")
        top = content.restricted_to(("weights", "rules"), "key")
        weights = _parse(top, "weights", lambda value: _weights_source(_text(value), path.parent))
        if "rules" not in top and weights is not None:
            return RuleFile(DEFAULT, load_rules(DEFAULT).rules, weights)
        content = top.get("rules")
    if not isinstance(content, list):
        raise KTransformersError(f"{path}:1: expected a list of rules, each with `match` and `replace`.")
    return RuleFile(path, [_rule(entry, number, path) for number, entry in enumerate(content, 1)], weights)


def _find(source: Source | None) -> Path:
    if source is None:
        return DEFAULT
    if not isinstance(source, str | os.PathLike):
        raise KTransformersError(f"the rule file must be a path or a name, not a {type(source).__name__}.")
    path = Path(os.path.expanduser(source))
    if len(path.parts) != 1 or (os.path.exists(path) and not os.path.isdir(path)):
        return path
    shipped = {file.name: file for file in SHIPPED.glob("*.yaml")}
    for name, file in shipped.items():
        if path.name.lower() in (name.lower(), file.stem.lower()):
            return file
    raise KTransformersError(
        f"{path} is not a file here, and is an {unknown_name('shipped rule file', path.name, shipped)}"
    )


def _weights_source(text: str, folder: Path) -> Source:
    """Relative to the rule file, unless there is no such path and it can be a hub id."""
    beside = folder / os.path.expanduser(text)
    return text if looks_like_hub_id(text) and not os.path.exists(beside) else beside


def _rule(entry: object, number: int, path: Path) -> Rule:
    if not isinstance(entry, Located):
        raise KTransformersError(f"{path}: rule {number} is {reprlib.repr(entry)}, not a `match` with a `replace`.")
    entry = entry.restricted_to(("match", "replace", "recursive"), "key in a rule")
    for required in ("match", "replace"):
        if required not in entry:
            raise entry.error(None, f"the rule has no `{required}`.")
    match = _mapping(entry, "match").restricted_to(("name", "class", "layers"), "key under `match`")
    replace = _mapping(entry, "replace").restricted_to(("class", "kwargs"), "key under `replace`")
    if not match:
        raise entry.error("match", "`match` needs a `name`, a `class` or `layers`.")

    operator = _parse(replace, "class", lambda value: _operator(_text(value), path.parent))
    kwargs = _checked_kwargs(_mapping(replace, "kwargs"), operator)
    return Rule(
        number=number,
        line=entry.line,
        where=entry.where(),
        name=_parse(match, "name", _regex),
        module_class=_parse(match, "class", lambda value: _module_class(_text(value), path.parent)),
        layers=_parse(match, "layers", LayerSet.parse),
        operator=operator,
        kwargs={name: value for name, value in kwargs.items() if name not in _OUR_KWARGS},
        devices={
            name: (device, kwargs.where(name))
            for name in DEVICE_KWARGS
            if (device := _parse(kwargs, name, lambda value: devices.normalize_name(_text(value))))
        },
        transfer_map=_parse(kwargs, "transfer_map", _transfer_map) or {},
        recursive=_parse(entry, "recursive", _boolean) is not False,
    )


def _parse(mapping: Located, key: str, parse: Callable[[Any], T]) -> T | None:
    """Parses a value if it is there, and puts the file and line before any complaint."""
    try:
        return parse(mapping[key]) if key in mapping else None
    except KTransformersError as error:
        raise mapping.error(key, f"{key}: {error}") from error.__cause__


def _mapping(parent: Located, key: str) -> Located:
    value = parent.get(key)
    if value is None:
        value = Located()
        value.path, value.line, value.lines = parent.path, parent.lines.get(key, parent.line), {}
    if not isinstance(value, Located):
        raise parent.error(key, f"`{key}` must hold indented `key: value` lines, not {reprlib.repr(value)}.")
    return value


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise KTransformersError(f"expected text, not {reprlib.repr(value)}.")
    return value.strip()


def _boolean(value: object) -> bool:
    if not isinstance(value, bool | str) or str(value).lower() not in ("true", "false"):
        raise KTransformersError(f"expected true or false, not {reprlib.repr(value)}.")
    return str(value).lower() == "true"


def _transfer_map(value: object) -> dict[int, str]:
    if not isinstance(value, dict) or not all(re.fullmatch(r"\d{1,9}", str(layer)) for layer in value):
        raise KTransformersError(
            f'expected layers with their devices, such as {{30: "cuda:1"}}, not {reprlib.repr(value)}.'
        )
    return {int(layer): devices.normalize_name(_text(device)) for layer, device in value.items()}


def _regex(value: object) -> re.Pattern[str]:
    try:
        return re.compile("" if value == "" else _text(value))
    except (re.error, OverflowError, RecursionError) as error:
        raise KTransformersError(f"{value!r} is not a valid regular expression: {error}.") from error


def _module_class(path: str, folder: Path) -> type:
    found = import_class(path, folder)
    try:
        isinstance(nn.Identity(), found)
    except TypeError:
        raise KTransformersError(f"{path} is no class that a module can be an instance of.") from None
    return found


def _operator(path: str, folder: Path) -> type[BaseInjectedModule] | None:
    if path.lower() == "default":
        return None
    operator = import_class(path, folder)
    if not issubclass(operator, BaseInjectedModule):
        raise KTransformersError(f"{path} is no operator: it does not subclass BaseInjectedModule.")
    return operator


def _checked_kwargs(kwargs: Located, operator: type[BaseInjectedModule] | None) -> Located:
    keywords = keywords_of(operator) if operator else Keywords({}, [], is_open=False)
    known, owner = {*keywords.choices, *_OUR_KWARGS}, operator.__name__ if operator else "`class: default`"
    kwargs = kwargs.respelled(known)
    for name, value in kwargs.items():
        if name not in known:
            passes_through = keywords.is_open and isinstance(name, str) and name not in INJECTED_ARGUMENTS
            if not passes_through or nearest(name, known, cutoff=0.85):
                raise kwargs.error(name, unknown_name(f"kwarg of {owner}", name, known))
        elif choices := keywords.choices.get(name):
            # KTransformers' files write "None" for no op, so values are compared as text.
            by_text = {str(choice).lower(): choice for choice in choices}
            text = reprlib.repr(value) if isinstance(value, list | dict) else str(value)
            if text.lower() not in by_text:
                raise kwargs.error(name, unknown_name(name, text, [str(c) for c in choices if c is not None]))
            kwargs[name] = by_text[text.lower()]
    for name in keywords.required:
        if name not in kwargs and name not in DEVICE_KWARGS:
            raise kwargs.error(None, f"{owner} needs the kwarg {name!r}.")
    return kwargs
