"""Works out every file of the output from the source's headers, and then writes them."""

import copy
import hashlib
import json
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers

from ktransformers.convert.output import OutputFolder, Shard, index_of, make_shards
from ktransformers.convert.tensors import QuantizationScheme, Weight, WeightSelector
from ktransformers.errors import KTransformersError, choose, format_bytes, warn
from ktransformers.families import stock_config_dict
from ktransformers.loading.conversion_mapping import published_model
from ktransformers.optimize.optimize import plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.optimize.progress import progress_bar
from ktransformers.weights.disk_table import take_tables
from ktransformers.weights.files import ModelFile
from ktransformers.weights.quantized import join_parts
from ktransformers.weights.safetensors_file import SafetensorsModel
from ktransformers.weights.sources import ModelSource
from ktransformers.weights.tensor import LazyTensor

_BITS = {"w4a16": 4, "w8a16": 8}
_GROUP_SIZES = (128, 64, 32)  # those that GPU kernels take
_COPIED_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
_COPIED_PREFIXES = ("license", "licence", "notice")
_STALE = ("config.json", "hf_quant_config.json", "quantization_config.json", "quantize_config.json")
# Stock transformers would give fused experts random values. It refuses a status that it does not know, and quotes it.
_ONLY_OURS = "fused experts: load with ktransformers"


@dataclass(frozen=True)
class ConversionSummary:
    scheme: QuantizationScheme
    quantized_matrices: int
    source_bytes: int
    output_bytes: int


def convert(
    source_name: str, output: str, to: str, group_size: int | None, experts_only: bool, revision: str | None = None
) -> ConversionSummary:
    """Every mistake but a non-finite weight is found before anything is written."""
    bits = _BITS[choose("format", to, _BITS)]
    if group_size is not None and (group_size <= 0 or group_size % 32):
        raise KTransformersError(f"the group size must be a positive multiple of 32, not {group_size}.")
    source = ModelSource.of(source_name, revision)
    output_folder = _output_folder(output, source)
    if source.has_gguf:
        _open(source)  # refuses it before a config is made of its metadata
    model, plan = plan_pretrained(source, None, None, Options(speculation="off"))  # the tensors must fit the config
    config_file, stored, tensors = _open(source)

    selector = WeightSelector(model, published_model(model, stored))
    weights = selector.weights(tensors, plan.checkpoint.tensors)
    group_size, quantized = _choose(weights, group_size, experts_only, source)
    scheme = QuantizationScheme(bits, group_size)
    for weight in quantized:
        weight.scheme = scheme
    shards = make_shards(group for _, group in groupby(weights, lambda each: stored.tensors[each.stored_name].file))

    matrices = [weight.tensor.shape for weight in quantized]
    has_fused_experts = any(len(shape) == 3 for shape in matrices)
    config = _float_config(config_file.read_json(), type(model).__name__)
    float_modules = _float_modules(weights, selector, config)
    config["quantization_config"] = _quantization_config(scheme, float_modules, has_fused_experts)
    small = {name: _copy(source.repository.file(name)) for name in source.repository.nested_names if _is_copied(name)}
    if len(shards) > 1:
        small["model.safetensors.index.json"] = _as_json(index_of(shards))
    small["config.json"] = _as_json(config)  # last: without it, nothing takes the folder for a model

    if has_fused_experts:
        warn(
            f"stock transformers cannot load the quantized experts of a {model.config.model_type} model, and will "
            "refuse the result. Load it with ktransformers."
        )
    files: dict[str, Shard | bytes] = {**shards, **small}
    total = sum(map(len, files.values()))
    with progress_bar("Converting", total) as advance:
        output_folder.fill(files, _fingerprint(stored, small), advance)
    count = sum(math.prod(shape[:-2]) for shape in matrices)
    return ConversionSummary(scheme, count, sum(tensor.nbytes for tensor in stored.tensors.values()), total)


def _output_folder(output: str, source: ModelSource) -> OutputFolder:
    if not output:
        raise KTransformersError("the output folder has no name.")
    folder = Path(os.path.expanduser(output))
    with suppress(OSError):  # either may be no folder
        if folder.samefile(source.repository.location):
            raise KTransformersError(f"{folder} is the source's own folder. Name a new one for the output.")
    output_folder = OutputFolder(folder)
    output_folder.check_usable()
    return output_folder


def _open(source: ModelSource) -> tuple[ModelFile, SafetensorsModel, dict[str, LazyTensor]]:
    """The config, the files, and their weights in the files' order."""
    advice = "Quantizing twice loses accuracy: convert the BF16 or FP8 original, or load this as it is."
    if not isinstance(stored := source.weights, SafetensorsModel):
        raise KTransformersError(f"{source} is a GGUF model. {advice}")
    if (config_file := source.repository.find("config.json")) is None:
        raise KTransformersError(f"{source.repository} has no config.json.")
    tables, others = take_tables(stored.tensors)
    tensors = join_parts(others, stored.quantization_config())
    for tensor in tensors.values():
        if tensor.type.dtype is None and not tensor.type.name.startswith("FP8"):
            raise KTransformersError(f"{source} is quantized already: {tensor.name} is {tensor.type.name}. {advice}")
    tensors |= {table.name: table for table in tables.values()}  # in the place of its first shard
    return config_file, stored, {name: tensors[name] for name in stored.tensors if name in tensors}


def _choose(
    weights: list[Weight], group_size: int | None, experts_only: bool, source: ModelSource
) -> tuple[int, list[Weight]]:
    """The group size, and the weights to quantize."""
    wanted = [weight for weight in weights if weight.is_expert or (weight.is_linear and not experts_only)]
    if not wanted:
        raise KTransformersError(f"{source} has no {'experts' if experts_only else 'linear layers'} to quantize.")
    widths = {weight.tensor.columns for weight in wanted if weight.tensor.columns % _GROUP_SIZES[-1] == 0}
    fitting = next(size for size in _GROUP_SIZES if all(width % size == 0 for width in widths))
    group_size = group_size or fitting

    if indivisible := [weight for weight in wanted if weight.tensor.columns % group_size]:
        first = next((weight for weight in indivisible if weight.is_expert), indivisible[0])
        problem = f"groups of {group_size} do not divide the {first.tensor.columns} columns of {first.name}"
        advice = f" Groups of {fitting} would." if first.tensor.columns in widths else ""
        if first.is_expert or len(indivisible) == len(wanted):  # transformers takes all experts in one format
            raise KTransformersError(f"{problem}.{advice}")
        size = format_bytes(sum(weight.tensor.nbytes for weight in indivisible))
        warn(f"{problem}, so {len(indivisible)} such matrices stay float ({size}).{advice}")
    return group_size, [weight for weight in wanted if weight.tensor.columns % group_size == 0]


def _float_modules(weights: list[Weight], selector: WeightSelector, config: dict[str, Any]) -> set[str]:
    """By every name that a reader may know them by: the file's, the text model's and the multimodal model's."""
    quantized = [weight.name for weight in weights if weight.scheme]
    matrices = (weight.name for weight in weights if len(weight.tensor.shape) == 2 and not weight.scheme)
    names = {name.removesuffix(".weight") for name in matrices if name.endswith(".weight")}
    names |= selector.float_linears(quantized)
    if "text_config" in config:
        with suppress(Exception), torch.device("meta"):  # if transformers cannot build it, it will not load it either
            whole = getattr(transformers, config["architectures"][0])
            names |= WeightSelector(whole(whole.config_class.from_dict(copy.deepcopy(config)))).float_linears(quantized)
    return names


def _fingerprint(stored: SafetensorsModel, small: dict[str, bytes]) -> str:
    """Of the source and, through the new config, the options. Hashing the weights would take as long as converting."""
    digest = hashlib.sha256(b"".join(small.values()))
    digest.update(repr([(file.name, file.version()) for file in stored.files]).encode())
    return digest.hexdigest()


def _float_config(values: dict[str, Any], architecture: str) -> dict[str, Any]:
    """The source's config.json, as it would be for float weights in stock transformers."""
    if isinstance(values.get("text_config"), dict):
        values = values | {"text_config": _without_quantization(values["text_config"])}
    else:
        values = stock_config_dict(values)
    return {"architectures": [architecture]} | _without_quantization(values)


def _quantization_config(
    scheme: QuantizationScheme, float_modules: set[str], has_fused_experts: bool
) -> dict[str, Any]:
    weights = {"num_bits": scheme.bits, "type": "int", "symmetric": True, "strategy": "group"}
    weights |= {"group_size": scheme.group_size, "dynamic": False}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None, "output_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": _ONLY_OURS if has_fused_experts else "compressed",
        "config_groups": {"group_0": group | {"format": "pack-quantized"}},
        "ignore": sorted(float_modules),
    }


def _is_copied(name: str) -> bool:
    """The tokenizer, templates, generation defaults, model code and licence are."""
    name = name.lower()
    if "/" in name:
        return name.startswith("additional_chat_templates/") and name.count("/") == 1 and name.endswith(".jinja")
    if name in _STALE or name.startswith(".") or name.endswith(".index.json"):
        return False
    return name.endswith(_COPIED_SUFFIXES) or name.startswith(_COPIED_PREFIXES)


def _copy(file: ModelFile) -> bytes:
    return file.read_bytes() if file.stamp().size else b""  # an empty one, such as __init__.py, is no fault here


def _as_json(values: object) -> bytes:
    return f"{json.dumps(values, indent=2)}\n".encode()


def _without_quantization(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in ("quantization_config", "compression_config")}
