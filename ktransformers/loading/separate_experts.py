"""Llama 4's quantized checkpoints have a linear layer for each expert, and transformers has no rule to fuse those."""

import re
from collections.abc import Mapping

from ktransformers.errors import KTransformersError
from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor

_WEIGHT = re.compile(r"(?P<module>.*\.feed_forward\.experts)\.(?P<expert>\d+)\.(gate|up|down)_proj\.weight")


def fuse_llama4_experts(stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The tensors under the names and in the shapes that a float checkpoint gives them."""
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
        gate, up, down = (take_stack(module, projection) for projection in ("gate", "up", "down"))
        tensors[f"{module}.gate_up_proj"] = views.transpose(views.Joined([gate, up], dim=1))
        tensors[f"{module}.down_proj"] = views.transpose(down)
    return tensors
