"""The bytes of one GGUF header. Every count is checked against the file's size and a limit before it is used."""

import reprlib
import struct
from collections import Counter
from itertools import pairwise
from typing import IO, Any

import gguf

from ktransformers.errors import KTransformersError
from ktransformers.weights.files import ModelFile
from ktransformers.weights.tensor import FileTensor
from ktransformers.weights.types import TYPES

# fmt: off
# Types that we cannot read, so that an error can name them.
# ik_llama.cpp's own. Where it uses one of llama.cpp's numbers, it means the same type, except for 36.
_IK = {
    97: "Q8_0_X4", 98: "Q8_1_X4", 99: "Q8_2_X4", 133: "Q6_0", 134: "IQ1_BN", 135: "IQ2_BN", 136: "Q8_K64",
    137: "IQ2_K", 138: "IQ3_K", 139: "IQ4_K", 140: "IQ5_K", 141: "IQ6_K", 142: "IQ2_TN", 143: "IQ1_TN",
    144: "IQ4_KS", 145: "IQ2_KS", 146: "IQ4_KSS", 147: "Q8_K16", 148: "Q8_K32", 149: "Q8_KR8", 150: "Q8_K128",
    151: "Q8_KV", 152: "IQ5_KS", 153: "IQ2_KT", 154: "IQ3_KT", 155: "IQ4_KT", 156: "IQ3_KS", 157: "IQ2_KL",
    158: "IQ1_KT", 202: "Q4_0_R8", 206: "Q5_0_R4", 208: "Q8_0_R8", 210: "Q2_K_R4", 211: "Q3_K_R4", 212: "Q4_K_R4",
    213: "Q5_K_R4", 214: "Q6_K_R4", 216: "IQ2_XXS_R4", 217: "IQ2_XS_R4", 218: "IQ3_XXS_R4", 219: "IQ1_S_R4",
    220: "IQ4_NL_R4", 221: "IQ3_S_R4", 222: "IQ2_S_R4", 223: "IQ4_XS_R8", 229: "IQ1_M_R4", 230: "BF16_R16",
    233: "Q6_0_R4", 335: "IQ2_BN_R4", 337: "IQ2_K_R4", 338: "IQ3_K_R4", 339: "IQ4_K_R4", 340: "IQ5_K_R4",
    344: "IQ4_KS_R4", 352: "IQ5_KS_R4", 353: "MXFP4_R8", 397: "Q8_K_R16", 398: "Q8_KV_R8", 399: "Q8_K_R8",
}
# fmt: on
_DROPPED = {4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8"}
_NEWER = {40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"}  # than the gguf package may be

_FOREIGN_TYPES = (
    {number: f"{name}, which only ik_llama.cpp reads" for number, name in _IK.items()}
    | {number: f"{name}, which llama.cpp has dropped" for number, name in _DROPPED.items()}
    | {number: f"{name}, which has no kernel" for number, name in _NEWER.items()}
    | {36: "I2_S of ik_llama.cpp and BitNet, or IQ4_NL_4_4, which llama.cpp has dropped"}
)

_STRING, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # struct codes
_LENGTH = struct.Struct("<Q")
_MAX_DIMENSIONS = 4
_MAX_NESTING = 8
_MAX_HEADER_BYTES = 100_000_000  # real ones reach 16 MB; in a huge file, a wrong count would fit the file's size
_MAX_NAME_BYTES = 65_535  # the format's own limit on a key
_MAX_SIZE = 2**31 - 1  # of one dimension
# In a whole header. Python's objects take far more time and memory than their bytes in the file.
_MAX_COUNTS = {"tensors": 131_072, "metadata keys": 16_384, "arrays in arrays": 16_384, "array items": 4_194_304}
_READ_BYTES = 1 << 18


def read_header(file: ModelFile) -> tuple[dict[str, Any], dict[str, FileTensor]]:
    """The metadata and the tensors."""
    with file.open() as (stream, size):
        header = _Header(file, stream, size)
        header.check_version()
        tensor_count, key_count = header.count("tensors", 24), header.count("metadata keys", 13)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := header.name()) in metadata:
                raise header.corrupt(f"it has the key {key[:80]!r} twice")
            metadata[key] = header.value(header.scalar("I"))
        listed = [header.tensor() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0:
        raise header.corrupt(f"its alignment is {reprlib.repr(alignment)}")
    tensors: dict[str, FileTensor] = {}
    for tensor in listed:
        if tensor.offset % alignment:  # one of the two is wrong, and the weights would be read from the wrong place
            raise header.corrupt(f"{tensor.name} starts at {tensor.offset:,}, which is no multiple of {alignment:,}")
        tensor.offset += header.position + -header.position % alignment
        tensor.check_inside(size)
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise header.corrupt(f"it lists {tensor.name} twice")
    listed.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    for tensor, following in pairwise(listed):
        if tensor.offset + tensor.nbytes > following.offset:
            raise header.corrupt(f"{tensor.name}, as {tensor.type.name} of its shape, runs into {following.name}")
    return metadata, tensors


class _Header:
    def __init__(self, file: ModelFile, stream: IO[bytes], size: int) -> None:
        self.file = file
        self.stream = stream
        self.limit = min(size, _MAX_HEADER_BYTES)
        self.room = f"its {size:,} bytes" if size == self.limit else f"the {self.limit:,} bytes that a header may have"
        self.content = bytearray()  # the file's start, as far as it has been read
        self.position = 0
        self.totals: Counter[str] = Counter()

    def corrupt(self, reason: str) -> KTransformersError:
        return KTransformersError(f"{self.file} is truncated or corrupt: {reason}.")

    def check_version(self) -> None:
        if self.take(4) != b"GGUF":
            raise KTransformersError(f"{self.file} is not a GGUF file: it does not start with 'GGUF'.")
        if (version := self.scalar("I")) not in (2, 3):
            problem = "big-endian" if version >> 24 in (2, 3) else f"of GGUF version {version}"
            raise KTransformersError(f"{self.file} is {problem}; only little-endian versions 2 and 3 can be read.")

    def read_to(self, end: int) -> None:
        if len(self.content) < end <= self.limit:
            self.content += self.stream.read(min(end + _READ_BYTES, self.limit) - len(self.content))
        if end > len(self.content):
            raise self.corrupt(f"its header runs past {self.room}")

    def take(self, count: int) -> bytearray:
        self.position += count
        self.read_to(self.position)
        return self.content[self.position - count : self.position]

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, what: str, least_bytes_each: int) -> int:
        count = self.scalar("Q")
        if count * least_bytes_each > self.limit - self.position:
            raise self.corrupt(f"it claims {count:,} {what}, more than {self.room} can hold")
        self.add_to_total(what, count)
        return count

    def add_to_total(self, what: str, count: int) -> None:
        self.totals[what] += count
        if self.totals[what] > _MAX_COUNTS[what]:
            raise self.corrupt(f"it claims {self.totals[what]:,} {what}, and the limit is {_MAX_COUNTS[what]:,}")

    def name(self) -> str:
        if len(name := self.take(self.scalar("Q"))) > _MAX_NAME_BYTES:
            raise self.corrupt(f"a name has {len(name):,} bytes, and the limit is {_MAX_NAME_BYTES:,}")
        return name.decode(errors="replace")

    def string(self) -> str:
        return self.take(self.scalar("Q")).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """Nearly all of a header is tokens and merges, so this loop calls no method for what is already read.

        A token that is no UTF-8 gets surrogates, which keeps it apart from the real U+FFFD.
        """
        strings, content, end, length_at = [], self.content, self.position, _LENGTH.unpack_from
        for _ in range(count):
            if (start := end + 8) > len(content):
                self.read_to(start)
            if (end := start + length_at(content, end)[0]) > len(content):
                self.read_to(end)
            strings.append(content[start:end].decode("utf-8", "surrogateescape"))
        self.position = end
        return strings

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
        if item_kind == _STRING:
            return self.strings(count)
        self.add_to_total("arrays in arrays", count)
        return [self.value(item_kind, depth + 1) for _ in range(count)]

    def tensor(self) -> FileTensor:
        name, dimensions = self.name(), self.scalar("I")
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise self.corrupt(f"{name[:80] or 'a tensor'} has {dimensions} dimensions")
        shape = tuple(reversed([self.scalar("Q") for _ in range(dimensions)]))
        if max(shape) > _MAX_SIZE:  # beside a zero, it would fit any file
            raise self.corrupt(f"{name} has a dimension of {max(shape):,}, and the limit is {_MAX_SIZE:,}")
        number = self.scalar("I")
        try:
            kind = TYPES[gguf.GGMLQuantizationType(number).name]
        except ValueError:
            described = _FOREIGN_TYPES.get(number, f"number {number}, which is no standard GGUF type")
            raise KTransformersError(
                f"{self.file}: {name} has the type {described}. Use a file with standard types, such as a Q4_K_M."
            ) from None
        if shape[-1] % kind.block_columns:
            raise self.corrupt(f"{name} is {shape[-1]} wide, which is no whole number of {kind.name} blocks")
        return FileTensor(name, kind, shape, self.file, self.scalar("Q"))
