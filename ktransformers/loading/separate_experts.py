"""Quantizers save a linear layer for each expert, and for some models transformers has no rule to fuse those."""

import re
from collections.abc import Mapping

from ktransformers.errors import KTransformersError
from ktransformers.loading.conversion_mapping import KeyMapping
from ktransformers.operators.experts import StockExperts, common_interface
from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor

_WEIGHT = re.compile(r"(?P<module>.*\.experts)\.(?P<expert>\d+)\.(gate|up|down)_proj\.weight")


def fuse_separate_experts(stored: Mapping[str, LazyTensor], mapping: KeyMapping) -> dict[str, LazyTensor]:
    """Those become a `weight` of [experts, outputs, inputs] below the name of each of the module's parameters."""
    counts: dict[str, int] = {}
    for parts in filter(None, map(_WEIGHT.fullmatch, stored)):
        counts[parts["module"]] = max(counts.get(parts["module"], 0), int(parts["expert"]) + 1)
    tensors = dict(stored)

    def take_stack(module: str, projection: str) -> LazyTensor:
        names = (f"{module}.{expert}.{projection}_proj.weight" for expert in range(counts[module]))
        try:
            return views.stack([tensors.pop(name) for name in names])
        except KeyError as error:
            raise KTransformersError(f"a tensor is missing: {error.args[0]}.") from None

    for module in counts:
        if _lacks_a_rule(module, mapping):
            gate, up, down = (take_stack(module, projection) for projection in ("gate", "up", "down"))
            tensors[f"{module}.gate_up_proj.weight"] = views.Joined([gate, up], dim=1)
            tensors[f"{module}.down_proj.weight"] = down
    return tensors


def _lacks_a_rule(module: str, mapping: KeyMapping) -> bool:
    """False also where the model's rows are not all the gates and then all the ups."""
    fused, _ = mapping.rename(f"{module}.gate_up_proj")
    if fused not in mapping.state or mapping.rename(f"{module}.0.down_proj.weight")[0] in mapping.state:
        return False
    experts = mapping.model.get_submodule(fused.rpartition(".")[0])
    return isinstance(experts, StockExperts) and common_interface(experts).is_concatenated
