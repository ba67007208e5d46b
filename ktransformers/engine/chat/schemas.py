"""What a JSON schema says of one value. Dialects that write strings without quotes need to know."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

KINDS = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_KIND_OF_TYPE = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_MAX_STEPS = 2000  # a schema can refer to itself, and unions multiply


def kind_of(value: object) -> str:
    return _KIND_OF_TYPE.get(type(value), "null")


def branches(schema: object, root: Schema) -> list[list[Schema]]:
    """A value fits the schema if it fits all the parts of some branch. No part refers to or combines others."""
    found = []
    paths: list[tuple[list[Any], list[Schema]]] = [([schema], [])]  # what is left to expand, and the parts so far
    for _ in range(_MAX_STEPS):
        if not paths:
            break
        todo, parts = paths.pop()
        if not todo:
            found.append(parts)
            continue
        first, *rest = todo
        if not isinstance(first, Mapping):
            paths += [] if first is False else [(rest, parts)]
        elif key := next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in first), None):
            rest.append({name: value for name, value in first.items() if name != key})
            listed = first[key] if isinstance(first[key], list) else [_resolved(first[key], root)]
            choices = [[choice] for choice in listed] if key in ("anyOf", "oneOf") else [listed]
            paths += [(choice + rest, parts) for choice in reversed(choices)]
        else:
            paths.append((rest, [*parts, first]))
    return found


def kinds_of(branch: list[Schema]) -> frozenset[str]:
    kinds = KINDS
    for part in branch:
        stated = part.get("type")
        if named := KINDS.intersection(map(str, stated if isinstance(stated, list) else [stated])):
            kinds &= named | {"integer"} if "number" in named else named
        if (values := values_of(part)) is not None:
            kinds &= set(map(kind_of, values))
    return kinds


def values_of(part: Schema) -> list[Any] | None:
    """None unless it lists them."""
    values = [part["const"]] if "const" in part else part.get("enum")
    return values if isinstance(values, list) else None


def parameter_kinds(parameters: Schema, key: str) -> frozenset[str]:
    """Every kind, where the schema does not say. It may be any JSON at all, as only a constraint checks it."""
    stated = [
        part["properties"][key]
        for branch in branches(parameters, parameters)
        for part in branch
        if isinstance(part.get("properties"), Mapping) and key in part["properties"]
    ]
    found = branches({"anyOf": stated or [parameters.get("additionalProperties")]}, parameters)
    return frozenset[str]().union(*map(kinds_of, found)) or KINDS


def _resolved(reference: object, root: Schema) -> object:
    """False, which nothing fits, unless it points into `root`."""
    target: Any = root
    start, *steps = unquote(str(reference)).split("/")
    try:
        for step in steps:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return False
    return start == "#" and target
