"""The headers of a safetensors checkpoint."""

import json
from dataclasses import dataclass
from typing import Any

from ktransformers.errors import KTransformersError
from ktransformers.weights.files import ModelFile
from ktransformers.weights.tensor import FileTensor
from ktransformers.weights.types import TYPES

ROUTED_EXPERTS = ".experts."  # in a tensor's name

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class SafetensorsModel:
    files: list[ModelFile]
    tensors: dict[str, FileTensor]

    def quantization_config(self) -> dict[str, Any] | None:
        """From the config.json beside the weights, or else from the file that older quantizers wrote."""
        repository = self.files[0].repository
        config = repository.read_json("config.json")
        for holder in (each for each in (config, config.get("text_config")) if isinstance(each, dict)):
            if found := holder.get("quantization_config") or holder.get("compression_config"):
                if not isinstance(found, dict):
                    file = repository.find("config.json")
                    raise KTransformersError(f"{file}: quantization_config is not a JSON object.")
                return found
        for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
            if file := repository.find(name):
                return {"quant_method": method} | file.read_json()
        return None

    def __str__(self) -> str:
        return str(self.files[0] if len(self.files) == 1 else self.files[0].repository)


def read_safetensors(files: list[ModelFile]) -> SafetensorsModel:
    tensors: dict[str, FileTensor] = {}
    for file in files:
        for tensor in _read_header(file):
            if (earlier := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise KTransformersError(f"{tensor.name} is in both {earlier.file} and {file}.")
    return SafetensorsModel(files, tensors)


def indexed_shards(index: ModelFile, experts: bool) -> list[ModelFile]:
    """The files that a model.safetensors.index.json names. Without `experts`, not those that hold only them."""
    weight_map = index.read_json().get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise KTransformersError(f"{index} has no weight_map.")
    shards = []
    for name in sorted({str(shard) for tensor, shard in weight_map.items() if experts or ROUTED_EXPERTS not in tensor}):
        if (shard := index.repository.find(name)) is None:
            raise KTransformersError(f"the shard {name} is missing from {index.repository}.")
        shards.append(shard)
    if not shards:
        raise KTransformersError(f"{index} names only experts.")
    return shards


def _read_header(file: ModelFile) -> list[FileTensor]:
    with file.open() as (stream, size):
        length = int.from_bytes(stream.read(8), "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise KTransformersError(
                f"{file} is truncated or not a safetensors file: it has {size:,} bytes, "
                f"and claims a header of {length:,}."
            )
        text = stream.read(length)
    try:
        entries = json.loads(text).items()
        tensors = [_tensor(name, entry, file, 8 + length) for name, entry in entries if name != "__metadata__"]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise KTransformersError(f"{file} has a corrupt safetensors header: {error}") from error
    for tensor in tensors:
        tensor.check_inside(size)
    return tensors


def _tensor(name: str, entry: dict[str, Any], file: ModelFile, data_start: int) -> FileTensor:
    if entry["dtype"] not in TYPES:
        raise KTransformersError(f"{file}: {name} has the type {entry['dtype']}, which cannot be read.")
    begin, end = entry["data_offsets"]
    if not all(isinstance(number, int) and number >= 0 for number in (begin, end, *entry["shape"])):
        raise ValueError(f"{name} has a size or an offset that is no natural number")
    tensor = FileTensor(name, TYPES[entry["dtype"]], tuple(entry["shape"]), file, data_start + begin)
    if tensor.nbytes != end - begin:
        raise ValueError(f"{name} takes {end - begin} bytes, but its shape needs {tensor.nbytes}")
    return tensor
