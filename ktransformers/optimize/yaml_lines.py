"""YAML whose mappings remember their lines, so that an error can point at one."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

from ktransformers.errors import KTransformersError, unknown_name
from ktransformers.text import decode_text

_MAX_BYTES = 1 << 20


class Located(dict[Any, Any]):
    path: Path
    line: int
    lines: dict[Any, int]  # of each key

    def where(self, key: object = None) -> str:
        return f"{self.path}:{self.lines.get(key, self.line)}"

    def error(self, key: object, message: object) -> KTransformersError:
        return KTransformersError(f"{self.where(key)}: {message}")

    def respelled(self, known: Collection[str]) -> "Located":
        """A copy in which keys that differ from a known one only in letter case are spelt like it."""
        by_lowercase = {name.lower(): name for name in known}
        copy = Located()
        copy.path, copy.line, copy.lines = self.path, self.line, {}
        for key, value in self.items():
            name = key if key in known else by_lowercase.get(str(key).lower(), key)
            if name in copy:
                raise self.error(key, f"{name!r} is given twice.")
            copy[name], copy.lines[name] = value, self.lines[key]
        return copy

    def restricted_to(self, known: Collection[str], kind: str) -> "Located":
        copy = self.respelled(known)
        for key in copy:
            if key not in known:
                raise copy.error(key, unknown_name(kind, key, known))
        return copy


def read_yaml(path: Path) -> Any:
    class Loader(yaml.SafeLoader):
        pass

    Loader.add_constructor("tag:yaml.org,2002:map", lambda loader, node: _construct_mapping(loader, node, path))
    text = _read_text(path)
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        hint = " Put a regular expression in 'single quotes'." if "escape" in problem else ""
        raise KTransformersError(f"{path}:{mark.line + 1 if mark else 1}: broken YAML: {problem}.{hint}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise KTransformersError(f"{path}:{line}: broken YAML: {error.reason}.") from error
    except (RecursionError, ValueError, KeyError, AttributeError) as error:  # deep nesting, or a bad date or tag
        raise KTransformersError(f"{path}: broken YAML: {error}.") from error


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            content = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        raise KTransformersError(f"cannot read the rule file {path}: {error.strerror}.") from error
    if content.startswith(b"GGUF"):
        raise KTransformersError(f"{path} holds weights, not rules. Pass it as gguf_path.")
    if len(content) > _MAX_BYTES:
        raise KTransformersError(f"{path} is over 1 MiB, which is too large for a rule file.")
    return decode_text(content).replace("\xa0", " ")  # web pages indent with no-break spaces


def _construct_mapping(loader: Any, node: Any, path: Path) -> Iterator[Located]:
    mapping = Located()
    mapping.path, mapping.line = path, node.start_mark.line + 1
    yield mapping
    # PyYAML would keep the last of two equal keys, which is what a forgotten dash between two rules gives.
    if not isinstance(node, yaml.MappingNode):
        raise KTransformersError(f"{path}:{mapping.line}: broken YAML: expected a mapping.")
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise KTransformersError(f"{path}:{key.start_mark.line + 1}: {key.value!r} is given twice.")
            seen.add(key.value)
    mapping.update(loader.construct_mapping(node))
    mapping.lines = {loader.construct_object(key): key.start_mark.line + 1 for key, _ in node.value}
