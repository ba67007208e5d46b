"""A GGUF file or a split set: its metadata, where its tensors lie, and what its name tells."""

import re
import reprlib
from dataclasses import dataclass
from typing import Any, TypeVar

from ktransformers.errors import KTransformersError
from ktransformers.weights.files import ModelFile
from ktransformers.weights.gguf_header import read_header
from ktransformers.weights.tensor import FileTensor

_SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
# Before GGUF had shards, uploaders cut large files at any byte. Some still do.
_PIECE_NAME = re.compile(r".*\.gguf(\.part\d+of\d+|-split-[a-z])", re.IGNORECASE)
_BEFORE, _AFTER = r"(?<![a-z0-9])", r"(?![a-z0-9_])"
_QUANTIZATION = re.compile(rf"{_BEFORE}(UD-)?([IT]?Q\d\w*|B?FP?(16|32)|(MX|NV)FP4\w*){_AFTER}", re.IGNORECASE)
# Vision projectors and draft heads, and the companion that macOS leaves beside each file that it copies.
_SIDE_FILE = re.compile(r"mmproj|^(\._|mtp-|eagle3-|dflash-|dspark-)", re.IGNORECASE)

_Item = TypeVar("_Item", str, int, float)


@dataclass(frozen=True)
class GGUFModel:
    files: list[ModelFile]
    metadata: dict[str, Any]
    tensors: dict[str, FileTensor]

    @property
    def architecture(self) -> str:
        return str(self.require("general.architecture"))

    def require(self, key: str) -> Any:
        if key not in self.metadata:
            raise KTransformersError(f"{self} lacks the required metadata key {key}.")
        return self.metadata[key]

    def array(self, key: str, kind: type[_Item], at_least: int = 0) -> list[_Item]:
        """A required array. Integers pass for floats."""
        items = self.require(key)
        if not isinstance(items, list) or (items and type(items[0]) not in (kind, int if kind is float else kind)):
            raise KTransformersError(f"{self} is corrupt: its {key} is no array of {kind.__name__}.")
        if len(items) < at_least:
            raise KTransformersError(f"{self} is corrupt: its {key} has {len(items):,} items, not {at_least:,}.")
        return items

    def __str__(self) -> str:
        return str(self.files[0])


def read_gguf(file: ModelFile) -> GGUFModel:
    """Reads a lone file, or the whole set that a shard belongs to."""
    if _PIECE_NAME.fullmatch(file.name):
        raise KTransformersError(f"{file} is a piece of a file that was cut up. Join the pieces with `cat`.")
    given = _read_one(file)
    count = given.metadata.get("split.count", 1)
    if count in (0, 1):
        return given

    own_index, files = _find_shards(file, count)
    shards = [given if index == own_index else _read_one(sibling) for index, sibling in enumerate(files)]
    for index, shard in enumerate(shards):
        expected = {"split.no": index} | {key: given.require(key) for key in ("split.count", "split.tensors.count")}
        for key, value in expected.items():
            if (found := shard.metadata.get(key, "missing")) != value:
                raise KTransformersError(f"{shard} is from another set: its {key} is {found}, not {value}.")

    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    if not len(tensors) == sum(len(shard.tensors) for shard in shards) == given.require("split.tensors.count"):
        raise KTransformersError(
            f"the shards of {shards[0]} are from different sets: they hold {len(tensors)} distinct tensors, "
            f"and should hold {given.require('split.tensors.count')}."
        )
    return GGUFModel([shard.files[0] for shard in shards], shards[0].metadata, tensors)


def _read_one(file: ModelFile) -> GGUFModel:
    model = GGUFModel([file], *read_header(file))
    for key in ("split.no", "split.count", "split.tensors.count"):
        if type(value := model.metadata.get(key, 0)) is not int or value < 0:
            raise KTransformersError(f"{file} is corrupt: its {key} is {reprlib.repr(value)}, not a whole number.")
    return model


def _find_shards(file: ModelFile, count: int) -> tuple[int, list[ModelFile]]:
    """The index of `file` in its set, and the set. That lies beside it or, for a link, beside what it leads to."""
    problem = None
    for alias in file.aliases():
        name = _SHARD_NAME.fullmatch(alias.name)
        if name is None or not 1 <= int(name["number"]) <= int(name["count"]) == count:
            continue
        names = [f"{name['stem']}-{index + 1:05}-of-{name['count']}{name['suffix']}" for index in range(count)]
        found = [alias.repository.find(sibling) for sibling in names]
        if not (missing := [sibling for sibling, shard in zip(names, found, strict=True) if shard is None]):
            return int(name["number"]) - 1, [shard for shard in found if shard]
        others = f", and so are {len(missing) - 1} more" if missing[1:] else ""
        problem = problem or f"the shard {missing[0]} is missing from {alias.repository}{others}."
    raise KTransformersError(
        problem or f"{file} is one of {count} shards, but is not named like *-00001-of-0000N.gguf."
    )


def gguf_models(names: list[str]) -> list[str]:
    """One file of each model."""
    models: dict[str, str] = {}
    for name in names:
        file_name = name.rpartition("/")[2].lower()
        is_importance_matrix = "imatrix" in file_name and not _QUANTIZATION.search(file_name)
        if file_name.endswith(".gguf") and not _SIDE_FILE.search(file_name) and not is_importance_matrix:
            shard = _SHARD_NAME.fullmatch(name)
            models.setdefault(f"{shard['stem']}-of-{shard['count']}".lower() if shard else name, name)
    # Pieces that are still to be joined count only so that the error can say so.
    return list(models.values()) or [name for name in names if _PIECE_NAME.fullmatch(name)][:1]


def with_tag(models: list[str], tag: str) -> list[str]:
    """The models that a tag such as Q4_K_M, or a file name, fits best. Q4_K is not Q4_K_M, and F16 is not BF16."""
    escaped = re.escape(tag)
    for pattern in (
        rf"^{escaped}$",
        rf"/{escaped}$",
        rf"{_BEFORE}(?<!UD-){escaped}(-\d{{5}}-of-\d{{5}})?\.gguf$",
        rf"{_BEFORE}(?<!UD-){escaped}{_AFTER}",
        rf"{_BEFORE}{escaped}{_AFTER}",
    ):
        if matches := [name for name in models if re.search(pattern, name, re.IGNORECASE)]:
            return matches
    return []


def tags(models: list[str]) -> list[str]:
    """For each model, its quantization if that selects it, or else its file name."""
    labels = [[name, *(match[0] for match in _QUANTIZATION.finditer(name))][-1] for name in models]
    return [label if with_tag(models, label) == [name] else name for name, label in zip(models, labels, strict=True)]


def model_name(name: str) -> str:
    """What all quantizations of a model, and all their shards, have in common."""
    stem = shard["stem"] if (shard := _SHARD_NAME.fullmatch(name)) else name.rpartition(".")[0]
    return re.sub(r"\bi1\b|[\W_]", "", _QUANTIZATION.sub("", stem).lower())  # i1 stands for an importance matrix
