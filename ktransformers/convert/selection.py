"""Which stored tensors are rounded, and under what names, so that stock transformers loads them if it can."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ktransformers.errors import KTransformersError
from ktransformers.operators.experts import StockExperts
from ktransformers.operators.linear import ROUTER_NAMES
from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor

_TEXT = "language_model."  # the text part of a multimodal checkpoint


@dataclass(frozen=True)
class Weight:
    name: str  # in the output
    tensor: LazyTensor
    stored_name: str
    is_expert: bool = False
    is_linear: bool = False  # one that may be rounded


class StockLoader:
    """Where `from_pretrained` puts stored tensors in a model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self._state = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]

    def weights(self, stored: Mapping[str, LazyTensor], loaded: Mapping[str, LazyTensor]) -> list[Weight]:
        """The tensors to write, given them as the files and as the model have them."""
        weights = (weight for name, tensor in stored.items() for weight in self._weights_in(name, tensor, loaded))
        return list({weight.name: weight for weight in weights}.values())

    def float_linears(self, rounded: Collection[str]) -> set[str]:
        """The model's linear layers that get none of the rounded tensors."""
        targets = {self._target(name)[0] for name in rounded}
        linears = (key for key, module in self.model.named_modules() if isinstance(module, nn.Linear))
        return {key for key in linears if f"{key}.weight" not in targets}

    def _weights_in(self, name: str, tensor: LazyTensor, loaded: Mapping[str, LazyTensor]) -> list[Weight]:
        target, pattern = self._target(name)
        if target not in self._state:  # an MTP layer or a vision tower, say
            return [Weight(name, tensor, name)]
        key, _, attribute = target.rpartition(".")
        module = self.model.get_submodule(key)
        if (isinstance(module, StockExperts) or key.endswith(".experts")) and self._state[target].ndim == 3:
            if pattern is not None and "*" in pattern:
                return [Weight(name, tensor, name, is_expert=True)]
            if pattern is None and (parts := self._split(name, tensor, target)):
                return parts
            if isinstance(module, StockExperts):
                matrices = views.transpose(loaded[target]) if module.is_transposed else loaded[target]
                fused_name = _fused_name(name, target, is_renamed_only=pattern is None, module=module)
                return [Weight(fused_name, matrices, name, is_expert=True)]
            raise KTransformersError(
                f"the experts of a {self.model.config.model_type} model are not on transformers' common interface, "
                f"so our kernels could not run {target} quantized."
            )
        if pattern is not None and name.endswith(".weight") and loaded[target].rows > tensor.rows:
            # Beside quantized weights, transformers 5.27 fails to join float ones. So they are written joined.
            joined, matched = rename_source_key(name, [], self._converters)
            return [Weight(joined if matched else target, loaded[target], name)]
        is_linear = (
            attribute == "weight"
            and pattern is None
            and self._may_round(key, module)
            and self._rename(f"{name}_packed")[0].endswith("_packed")  # a renaming may fit only the whole name
        )
        return [Weight(name, tensor, name, is_linear=is_linear)]

    def _may_round(self, key: str, module: nn.Module) -> bool:
        in_fp32 = [*(self.model._keep_in_fp32_modules or ()), *(self.model._keep_in_fp32_modules_strict or ())]
        return (
            type(module) is nn.Linear
            and module is not self.model.get_output_embeddings()
            and ROUTER_NAMES.isdisjoint(key.split(".")[-2:])
            and not any(re.search(rf"(^|\.){pattern}($|\.)", f"{key}.weight") for pattern in in_fp32)
        )

    def _split(self, name: str, fused: LazyTensor, target: str) -> list[Weight]:
        """transformers reads quantized experts only from a tensor for each, and only if it has a rule to fuse those."""
        stem = name.removesuffix(".weight").rpartition(".")[0]
        for converter in self._converters:
            endings = [pattern.partition("*.")[2] for pattern in converter.source_patterns]
            if all(endings) and all(self._target(f"{stem}.0.{ending}")[0] == target for ending in endings):
                rows = fused.shape[1] // len(endings)
                names = [f"{stem}.{expert}.{ending}" for expert in range(fused.shape[0]) for ending in endings]
                return [
                    Weight(part, _rows_of(fused, index * rows, rows), name, is_expert=True)
                    for index, part in enumerate(names)
                ]
        return []

    def _target(self, name: str) -> tuple[str, str | None]:
        """The model's name for a stored tensor, and the pattern of the converter that it goes through, if any."""
        for candidate in (name, name.removeprefix(_TEXT)):
            if (result := self._rename(candidate))[0] in self._state:
                return result
        return name, None

    def _rename(self, name: str) -> tuple[str, str | None]:
        return rename_source_key(name, self._renamings, self._converters, self.model.base_model_prefix, self._state)


def _fused_name(name: str, target: str, is_renamed_only: bool, module: StockExperts) -> str:
    """Of [experts, outputs, inputs]. Granite stores just that as a `weight`; others get one below their parameter."""
    if is_renamed_only and not name.endswith(".weight"):
        return f"{name}.weight"
    if is_renamed_only and not module.is_transposed:
        return name
    return f"{_TEXT if name.startswith(_TEXT) else ''}{target}.weight"


def _rows_of(tensor: LazyTensor, first: int, count: int) -> LazyTensor:
    return views.Selected(tensor, (count, tensor.columns), lambda row: first + row)
