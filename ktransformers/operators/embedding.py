"""An embedding that stays quantized, or stays on disk."""

from dataclasses import replace
from typing import Any, Literal, NoReturn

import torch
from torch import nn
from torch.nn import functional

from ktransformers.errors import KTransformersError
from ktransformers.kernels.devices import CPU
from ktransformers.operators._packing import PackedWeight, PackingOperator, ReadOnly
from ktransformers.operators.base_operator import OperatorPlan, PlanRequest
from ktransformers.weights.disk_table import TABLE_MODULE, DiskTable, TableTensor
from ktransformers.weights.loader import Checkpoint
from ktransformers.weights.tensor import LazyTensor

__all__ = ["KTransformersEmbedding"]

_Op = Literal["KEmbeddingCPU", "KEmbeddingTorch"] | None


class DiskWeight(ReadOnly):
    """Looks like the fp32 weights. Only `embedding` can use them: as a whole, they might fit in no memory."""

    table: DiskTable

    def __new__(cls, table: DiskTable) -> Any:
        like = torch.empty(table.native.rows, table.native.columns, dtype=torch.float32, device="meta")
        weight = super().__new__(cls, like, _refuse_to_load)
        weight.table = table
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.embedding and isinstance(args[1], cls) and (kwargs or {}).get("max_norm") is None:
            return args[1].table.read(args[0])
        return super().__torch_function__(func, types, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DiskWeight({list(self.shape)})"


def _refuse_to_load() -> NoReturn:
    raise KTransformersError("an n-gram table stays on disk. Call its module with the numbers of the rows to read.")


class KTransformersEmbedding(PackingOperator):
    """Replaces `nn.Embedding`, and dequantizes only the rows that are looked up. A tied head shares its memory.

    An n-gram embedding's table stays in its files, and the CPU reads it, whatever device the rule names.
    """

    _replaces = nn.Embedding
    _replaces_in_words = "torch.nn.Embedding"
    _native_op = "KEmbeddingCPU"
    _torch_op = "KEmbeddingTorch"
    _prefers_cpu = True

    def __init__(self, *args: Any, generate_op: _Op = None, **kwargs: Any) -> None:
        super().__init__(*args, generate_op=generate_op, **kwargs)

    @classmethod
    def _plan(cls, request: PlanRequest) -> OperatorPlan:
        return super()._plan(replace(request, device=CPU) if request.key.endswith(TABLE_MODULE) else request)

    @classmethod
    def _matrices(cls, key: str, module: nn.Module, checkpoint: Checkpoint) -> dict[str, list[LazyTensor]]:
        tensor = checkpoint.tensors[f"{key}.weight"]
        return {"weight": [tensor if isinstance(tensor, TableTensor) else checkpoint.for_kernel(tensor)]}

    def _pack(self, matrices: dict[str, list[LazyTensor]]) -> None:
        [tensor], loader = matrices["weight"], self.gguf_loader
        del self.orig_module.weight
        if isinstance(tensor, TableTensor):
            self.orig_module.weight = DiskWeight(DiskTable.open(loader.checkpoint.cpu, tensor))
            return
        self.orig_module.weight = PackedWeight(loader.packed(tensor))
        if self.key.endswith(TABLE_MODULE):  # native layers read it as they would one on disk
            self.orig_module.weight.table = DiskTable.in_memory(loader.packed(tensor))
