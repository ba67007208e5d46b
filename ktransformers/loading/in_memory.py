"""Finds the weights that a model holds, and tells them from the random ones of a model built from its config."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from accelerate.utils import has_offloaded_params
from torch import nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel

from ktransformers.errors import KTransformersError, warn
from ktransformers.operators.experts import StockExperts
from ktransformers.weights.loader import join_key, own_tensors
from ktransformers.weights.tensor import InMemoryModel, InMemoryTensor
from ktransformers.weights.types import TYPES

_DTYPES = {kind.dtype for kind in TYPES.values()}


def in_memory_weights(model: PreTrainedModel) -> InMemoryModel | None:
    """None if the model is waiting for the weights that its `name_or_path` names."""
    values = _values(model)
    if not any(name in values for name, _ in model.named_parameters(remove_duplicate=False)):
        return None
    if model.name_or_path and not was_loaded(model) and not _is_trained(model):
        warn(
            f"the model's weights look untrained, so those of {model.name_or_path} take their place. To save that "
            'memory, build the model under torch.device("meta"). To keep them, set model.name_or_path = "".'
        )
        return None

    _refuse_wrapped_weights(model)
    tensors, distinct = {}, dict[Hashable, InMemoryTensor]()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in values:
            tensors[name] = distinct.setdefault(_identity(tensor), InMemoryTensor(name, tensor, values[name]))
    return InMemoryModel(tensors)


def _values(model: PreTrainedModel) -> dict[str, Callable[[], torch.Tensor]]:
    """By name, what gets each tensor that has values: in the module, or wherever accelerate has offloaded it to."""
    values: dict[str, Callable[[], torch.Tensor]] = {}
    for key, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in own_tensors(module).items():
            if not tensor.is_meta:
                values[join_key(key, attribute)] = tensor.detach
        if has_offloaded_params(module):
            store = module._hf_hook.weights_map
            for name, tensor in module.state_dict(keep_vars=True).items():
                if tensor.is_meta and (module._hf_hook.place_submodules or "." not in name):
                    values[join_key(key, name)] = partial(store.__getitem__, name)
    return values


def _identity(tensor: torch.Tensor) -> Hashable:
    """Tied weights may be two parameters over the same memory."""
    if tensor.is_meta:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def was_loaded(model: PreTrainedModel) -> bool:
    """`from_pretrained` leaves both marks. Copying the model removes the first, and dequantizing it the second."""
    is_marked = any(getattr(parameter, "_is_hf_initialized", False) for parameter in model.parameters())
    return is_marked or hasattr(model, "_weight_conversions")


def _is_trained(model: PreTrainedModel) -> bool:
    """A norm's weights all start at one value, and no training leaves them so."""
    norms = [
        weight
        for module in model.modules()
        if "Norm" in type(module).__name__ and (weight := module._parameters.get("weight")) is not None
    ]
    if any(weight.is_meta for weight in norms):
        return True  # it was not built whole, so someone has put its other weights there
    verdicts = {bool(weight.isfinite().all() and weight.min() != weight.max()) for weight in norms}
    if len(verdicts) != 1:
        raise KTransformersError(
            "cannot tell whether the model's weights are its real ones, or random. To load the files in their place, "
            'pass gguf_path=model.name_or_path. To keep them, set model.name_or_path = "".'
        )
    return verdicts.pop()


def _refuse_wrapped_weights(model: PreTrainedModel) -> None:
    if getattr(model, "hf_quantizer", None) is not None:
        raise KTransformersError(
            "transformers has quantized the model's weights, and they cannot be packed from memory. Load its files "
            "with ktransformers.load(). To keep changes of your own, make them in the float model."
        )
    for key, module in model.named_modules():
        if isinstance(module._modules.get("base_layer"), StockExperts):  # PEFT adds to their weights in each forward
            raise KTransformersError(f"{key} has an adapter that is not merged. Call merge_and_unload() first.")
        if parametrize.is_parametrized(module) or isinstance(vars(module).get("weight"), torch.Tensor):
            raise KTransformersError(
                f"the weights of {key} are computed from others. Make them plain first, with torch's "
                "remove_parametrizations() or prune.remove()."
            )
        for attribute, tensor in own_tensors(module).items():
            if tensor.dtype not in _DTYPES or type(tensor) not in (nn.Parameter, torch.Tensor):
                raise KTransformersError(
                    f"{join_key(key, attribute)} is a {type(tensor).__name__} of {tensor.dtype}, which cannot be "
                    "packed from memory. Give the model plain float weights, or pass gguf_path."
                )
