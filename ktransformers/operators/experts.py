"""The routed experts of a MoE layer."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

import torch

from ktransformers.operators._cpu_experts import CpuExperts, pack_slices
from ktransformers.operators._packing_operator import PackingOperator
from ktransformers.weights import views
from ktransformers.weights.checkpoint import Checkpoint
from ktransformers.weights.rearranged import Interleaved
from ktransformers.weights.tensor import LazyTensor

__all__ = ["KTransformersExperts", "StockExperts"]

_Op = Literal["KExpertsCPU", "KExpertsTorch"] | None
_Pending = Callable[[], torch.Tensor]


@runtime_checkable
class StockExperts(Protocol):
    """As a rule's `match.class`, this matches any module on transformers' common experts interface."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    is_concatenated: bool


class KTransformersExperts(PackingOperator):
    """Replaces any `StockExperts`; the router stays stock. `prefill_op` is accepted, and `generate_op` serves both."""

    _replaces = StockExperts
    _replaces_in_words = "modules on transformers' common experts interface, such as `mlp.experts`"
    _native_op = "KExpertsCPU"
    _torch_op = "KExpertsTorch"
    _prefers_cpu = True
    _slices: ClassVar[int] = 1  # of the intermediate dimension

    def __init__(self, *args: Any, generate_op: _Op = None, prefill_op: _Op = None, **kwargs: Any) -> None:
        super().__init__(*args, generate_op=generate_op, **kwargs)
        self._cpu_experts: CpuExperts | None = None

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        return self._wait(self._submit(hidden_states, top_k_index, top_k_weights))

    def _submit(self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> _Pending:
        """Hands over a batch. Until `_wait` returns, the caller may do other work but must not change the inputs."""
        experts = self._cpu_experts or self.orig_module
        return lambda: experts(hidden, ids, weights)  # on the waiting thread, as nothing else has use for the cores

    def _wait(self, pending: _Pending) -> torch.Tensor:
        return pending()

    @classmethod
    def _matrices(cls, key: str, module: Any, checkpoint: Checkpoint) -> dict[str, list[LazyTensor]]:
        matrices = {}
        for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
            tensor = checkpoint.tensors[f"{key}.{name}"]
            tensor = views.transpose(tensor) if module.is_transposed else tensor
            fused = name == "gate_up_proj"
            parts = views.split_in_two(tensor, interleaved=not module.is_concatenated) if fused else (tensor,)
            if isinstance(tensor, Interleaved):
                parts = tensor.parts  # each in its own type, and read once
            if name == "down_proj" and tensor.is_reordered and module.has_bias:
                parts = (views.Widened(tensor),)  # the biases of gate and up would not follow its order
            matrices[name] = [checkpoint.for_kernel(part) for part in parts]
        return matrices

    def _pack(self, matrices: dict[str, list[LazyTensor]]) -> None:
        loader = self.gguf_loader
        inputs, [down] = matrices.get("gate_up_proj") or matrices["up_proj"], matrices["down_proj"]
        slices = pack_slices(loader.checkpoint.cpu, inputs, down, self._slices, loader.progress)
        for name in matrices:
            delattr(self.orig_module, name)
        loader.fill(self.orig_module, self.key)  # the biases
        self._cpu_experts = CpuExperts(self.orig_module, slices, down.shape[0], self.generate_op == self._native_op)
