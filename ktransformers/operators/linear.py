"""Linear layers on quantized weights."""

from typing import Any, Literal

import torch
from torch import nn

from ktransformers.operators._packed_weight import PackedWeight
from ktransformers.operators._packing_operator import PackingOperator
from ktransformers.weights.checkpoint import Checkpoint
from ktransformers.weights.packed import PackedMatrix, ShuffledMatrix
from ktransformers.weights.rearranged import Shuffled
from ktransformers.weights.tensor import LazyTensor

__all__ = ["KTransformersLinear"]

_Op = Literal["KLinearCPUInfer", "KLinearTorch"] | None

# Routers that are plain linear layers. They are tiny, and rounding them would change which experts run.
ROUTER_NAMES = {"gate", "router", "wg", "shared_expert_gate"}


class KTransformersLinear(PackingOperator):
    """Replaces `nn.Linear`. `prefill_op` is accepted, and `generate_op` serves prefill too."""

    _replaces = nn.Linear
    _replaces_in_words = "torch.nn.Linear"
    _native_op = "KLinearCPUInfer"
    _torch_op = "KLinearTorch"
    _prefers_cpu = False

    def __init__(self, *args: Any, generate_op: _Op = None, prefill_op: _Op = None, **kwargs: Any) -> None:
        super().__init__(*args, generate_op=generate_op, **kwargs)
        self._direct_weight: PackedWeight | None = None

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._direct_weight is None:
            return self.orig_module(x, *args, **kwargs)
        # Through the dicts: this runs hundreds of times a token, and nn.Module's __getattr__ is slow.
        bias = self.__dict__["_modules"]["orig_module"]._parameters["bias"]
        return self._direct_weight.linear(x, bias)

    @classmethod
    def _matrices(cls, key: str, module: nn.Module, checkpoint: Checkpoint) -> dict[str, list[LazyTensor]]:
        is_router = not ROUTER_NAMES.isdisjoint(key.split(".")[-2:])
        tensor = checkpoint.tensors[f"{key}.weight"]
        parts = tensor.parts if isinstance(tensor, Shuffled) and tensor.mixes_types else [tensor]
        return {"weight": [checkpoint.for_kernel(part, exact=is_router) for part in parts]}

    def _pack(self, matrices: dict[str, list[LazyTensor]]) -> None:
        parts = [self.gguf_loader.packed(part) for part in matrices["weight"]]
        tensor = self.gguf_loader.checkpoint.tensors[f"{self.key}.weight"]
        matrix: PackedMatrix | ShuffledMatrix = parts[0]
        if isinstance(tensor, Shuffled) and tensor.mixes_types:
            matrix = ShuffledMatrix(parts, torch.from_numpy(tensor.order))
        weight = PackedWeight(matrix, self.generate_op == self._native_op)
        del self.orig_module.weight
        self.orig_module.weight = weight
        if type(self.orig_module).forward is nn.Linear.forward:  # a subclass keeps its own forward
            self._direct_weight = weight
