"""The header of a GGUF file or of a split set: its metadata and where its tensors lie."""

import re
import struct
from dataclasses import dataclass
from typing import IO, Any

import gguf

from ktransformers.errors import KTransformersError
from ktransformers.weights.files import ModelFile
from ktransformers.weights.tensor import FileTensor
from ktransformers.weights.types import TYPES

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)

_STRING, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # struct codes
_MAX_DIMENSIONS = 4
_MAX_NESTING = 8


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

    def __str__(self) -> str:
        return str(self.files[0])


def read_gguf(file: ModelFile) -> GGUFModel:
    """Reads a lone file, or the whole set that a shard belongs to."""
    given = _read_one(file)
    count = given.metadata.get("split.count", 1)
    if count in (0, 1):
        return given
    name = SHARD_NAME.fullmatch(file.name)
    if name is None or int(name["count"]) != count:
        raise KTransformersError(f"{file} is one of {count} shards, but is not named like *-00001-of-0000N.gguf.")

    shards = []
    for index in range(count):
        shard_name = f"{name['stem']}-{index + 1:05}-of-{name['count']}{name['suffix']}"
        if (sibling := file.repository.find(shard_name)) is None:
            raise KTransformersError(f"the shard {shard_name} is missing from {file.repository}.")
        shard = given if sibling.name == file.name else _read_one(sibling)
        expected = {"split.no": index} | {key: given.require(key) for key in ("split.count", "split.tensors.count")}
        for key, value in expected.items():
            if shard.require(key) != value:
                raise KTransformersError(
                    f"{shard} is from another set: its {key} is {shard.require(key)}, not {value}."
                )
        shards.append(shard)

    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    if not len(tensors) == sum(len(shard.tensors) for shard in shards) == given.require("split.tensors.count"):
        raise KTransformersError(
            f"the shards of {shards[0]} are from different sets: they hold {len(tensors)} distinct tensors, "
            f"and should hold {given.require('split.tensors.count')}."
        )
    return GGUFModel([shard.files[0] for shard in shards], shards[0].metadata, tensors)


def _read_one(file: ModelFile) -> GGUFModel:
    with file.open() as (stream, size):
        header = _Header(file, stream, size)
        if header.take(4) != b"GGUF":
            raise KTransformersError(f"{file} is not a GGUF file: it does not start with 'GGUF'.")
        if (version := header.scalar("I")) not in (2, 3):
            problem = "big-endian" if version >> 24 in (2, 3) else f"of GGUF version {version}"
            raise KTransformersError(f"{file} is {problem}; only little-endian versions 2 and 3 can be read.")
        tensor_count, key_count = header.count("tensors", 24), header.count("metadata keys", 13)
        metadata = {header.string(): header.value(header.scalar("I")) for _ in range(key_count)}
        listed = [header.tensor() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment <= 0:
        raise header.corrupt(f"its alignment is {alignment!r}")
    tensors: dict[str, FileTensor] = {}
    for tensor in listed:
        tensor.offset += header.position + -header.position % alignment
        tensor.check_inside(size)
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise header.corrupt(f"it lists {tensor.name} twice")
    return GGUFModel([file], metadata, tensors)


class _Header:
    """Checks every count against the size of the file before it allocates or loops."""

    def __init__(self, file: ModelFile, stream: IO[bytes], size: int) -> None:
        self.file = file
        self.stream = stream
        self.size = size
        self.position = 0

    def corrupt(self, reason: str) -> KTransformersError:
        return KTransformersError(f"{self.file} is truncated or corrupt: {reason}.")

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > self.size:
            raise self.corrupt(f"its header runs past its {self.size:,} bytes")
        return self.stream.read(count)

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, what: str, least_bytes_each: int) -> int:
        count = self.scalar("Q")
        if count * least_bytes_each > self.size - self.position:
            raise self.corrupt(f"it claims {count:,} {what}, more than its {self.size:,} bytes can hold")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise self.corrupt(f"a metadata value has the unknown type {kind}")
        if depth == _MAX_NESTING:
            raise self.corrupt(f"its arrays nest more than {_MAX_NESTING} deep")
        item_kind = self.scalar("I")
        item_bytes = struct.calcsize(_SCALARS.get(item_kind, "Q"))  # a string starts with its length
        count = self.count("array items", item_bytes)
        if item_kind in _SCALARS:
            return list(struct.unpack(f"<{count}{_SCALARS[item_kind]}", self.take(count * item_bytes)))
        return [self.value(item_kind, depth + 1) for _ in range(count)]

    def tensor(self) -> FileTensor:
        name, dimensions = self.string(), self.scalar("I")
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise self.corrupt(f"{name} has {dimensions} dimensions")
        shape = tuple(reversed([self.scalar("Q") for _ in range(dimensions)]))
        type_id = self.scalar("I")
        try:
            kind = TYPES[gguf.GGMLQuantizationType(type_id).name]
        except ValueError:
            raise KTransformersError(
                f"{self.file}: {name} has the type number {type_id}, which is no standard GGUF type."
            ) from None
        if shape[-1] % kind.block_columns:
            raise self.corrupt(f"{name} is {shape[-1]} wide, which is no whole number of {kind.name} blocks")
        return FileTensor(name, kind, shape, self.file, self.scalar("Q"))
