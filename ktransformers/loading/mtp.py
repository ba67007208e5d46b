"""Finds a model's MTP head, among its tensors or in a file of its own, and pairs the head's parameters with it."""

import re
from collections.abc import Mapping
from dataclasses import replace

from transformers import PreTrainedModel

from ktransformers.errors import KTransformersError
from ktransformers.families.base import Family, MissingTensor, Shape
from ktransformers.families.mtp import GGUF_NAMES, MtpHead
from ktransformers.loading.conversion_mapping import KeyMapping, convert_names
from ktransformers.loading.matching import check_architecture, check_floats, joined_weights
from ktransformers.loading.separate_experts import fuse_separate_experts
from ktransformers.weights.gguf_file import GGUFModel, read_gguf
from ktransformers.weights.safetensors_file import ROUTED_EXPERTS, SafetensorsModel, read_safetensors
from ktransformers.weights.sources import StoredModel, mtp_gguf_beside, mtp_safetensors_beside
from ktransformers.weights.tensor import LazyTensor

_WRAPPERS = re.compile(r"^((model|language_model)\.)*")

HeadFiles = GGUFModel | SafetensorsModel


def find_head(model: PreTrainedModel, family: type[Family], stored: StoredModel) -> HeadFiles | None:
    """The model's own files if they hold its head, or else a file beside them."""
    if not isinstance(stored, HeadFiles):
        return None
    if "eh_proj" in _parts_in(stored, model, family):
        return stored
    if isinstance(stored, GGUFModel) and (file := mtp_gguf_beside(stored)):
        check_architecture(model, stored := read_gguf(file))
    elif isinstance(stored, SafetensorsModel) and (file := mtp_safetensors_beside(stored)):
        stored = read_safetensors([file])
    else:
        return None
    if "eh_proj" not in _parts_in(stored, model, family):
        raise KTransformersError(f"{stored} holds no head for a model of {model.config.num_hidden_layers} layers.")
    return stored


def match_head(
    model: PreTrainedModel,
    model_tensors: Mapping[str, LazyTensor],
    head: MtpHead,
    stored: HeadFiles,
    stored_experts: HeadFiles | None = None,
) -> dict[str, LazyTensor]:
    """A tensor of the right shape for every name in the head's state dict. Some may be the model's."""
    shapes = {name: tuple(tensor.shape) for name, tensor in head.state_dict().items()}
    shared = {"embed_tokens": f"{model.base_model_prefix}.embed_tokens.weight", "lm_head": "lm_head.weight"}
    lacking = shared.keys() - _parts_in(stored, model, head.family)
    tensors = {f"{part}.weight": model_tensors[shared[part]] for part in lacking if f"{part}.weight" in shapes}
    if stored_experts:
        tensors |= _match(model, head, stored_experts, {n: shapes[n] for n in shapes if ROUTED_EXPERTS in n})
    tensors |= _match(model, head, stored, {name: shapes[name] for name in shapes if name not in tensors})
    check_floats(head, tensors)
    return tensors


def _match(model: PreTrainedModel, head: MtpHead, stored: HeadFiles, shapes: dict[str, Shape]) -> dict[str, LazyTensor]:
    if isinstance(stored, GGUFModel):
        return _from_gguf(head, stored, shapes)
    tensors = _from_safetensors(model, head, stored, any(ROUTED_EXPERTS in name for name in shapes))
    for name, shape in shapes.items():
        if name not in tensors:
            part, _, rest = name.partition(".")
            raise KTransformersError(f"{stored} lacks the tensor {_prefixes(model, head.family)[part]}{rest}.")
        if tensors[name].shape != shape:
            raise KTransformersError(
                f"{stored} holds weights for another model: {tensors[name].name} gives the shape "
                f"{list(tensors[name].shape)}, but the model needs {list(shape)}."
            )
    return {name: tensors[name] for name in shapes}


def _from_gguf(head: MtpHead, file: GGUFModel, shapes: Mapping[str, Shape]) -> dict[str, LazyTensor]:
    block = head.config.num_hidden_layers
    in_layer = f"model.layers.{block}."
    family = head.family(file, head.config, {in_layer + n: tuple(t.shape) for n, t in head.layer.state_dict().items()})
    tensors = {}
    for name, shape in shapes.items():
        part, _, rest = name.partition(".")
        if part == "layer":
            tensors[name] = family.tensor(in_layer + rest)
            continue
        place = f"blk.{block}.", f"{GGUF_NAMES[part]}.{rest}"
        if part == "norm" and "".join(place) not in file.tensors:  # llama.cpp then takes the model's
            place = "", "output_norm.weight"
        try:
            tensors[name] = family.checked(family.read(*place), shape)
        except MissingTensor as error:
            raise KTransformersError(f"{file} lacks the tensor {error}.") from None
    return tensors


def _from_safetensors(
    model: PreTrainedModel, head: MtpHead, files: SafetensorsModel, with_experts: bool
) -> dict[str, LazyTensor]:
    """The layer's tensors go through the conversion rules of the model's layer that it is built like."""
    prefixes = _prefixes(model, head.family)
    own = {name: tensor for name, tensor in files.tensors.items() if _name_in_head(name, prefixes)}
    own = {name: tensor for name, tensor in own.items() if with_experts or ROUTED_EXPERTS not in name}
    weights = joined_weights(model, replace(files, tensors=own))
    tensors = {_name_in_head(name, prefixes): tensor for name, tensor in weights.items()}

    key, mapping = f"{model.base_model_prefix}.layers.{head.built_like}.", KeyMapping(model)
    in_layer = {key + n.removeprefix("layer."): tensors.pop(n) for n in list(tensors) if n.startswith("layer.")}
    converted, _ = convert_names(fuse_separate_experts(in_layer, mapping), mapping)
    return tensors | {f"layer.{name.removeprefix(key)}": tensor for name, tensor in converted.items()}


def _parts_in(stored: HeadFiles, model: PreTrainedModel, family: type[Family]) -> set[str]:
    """The head's children that have a tensor there."""
    if isinstance(stored, GGUFModel):
        block = f"blk.{model.config.num_hidden_layers}."
        return {part for part, name in GGUF_NAMES.items() if f"{block}{name}.weight" in stored.tensors}
    prefixes = _prefixes(model, family)
    return {_name_in_head(name, prefixes).partition(".")[0] for name in stored.tensors}


def _prefixes(model: PreTrainedModel, family: type[Family]) -> dict[str, str]:
    """Of each part's names in the maker's checkpoint. The layer's comes last, as the others may lie within it."""
    names = sorted(family.mtp_names.items(), key=lambda item: item[0] == "layer")
    return {part: f"{name.format(layers=model.config.num_hidden_layers)}." for part, name in names}


def _name_in_head(name: str, prefixes: Mapping[str, str]) -> str:
    """Empty for a tensor of the model itself."""
    name = _WRAPPERS.sub("", name)
    return next(
        (f"{part}.{name.removeprefix(start)}" for part, start in prefixes.items() if name.startswith(start)), ""
    )
