"""An embedding that stays quantized."""

from typing import Any, Literal

from torch import nn

from ktransformers.operators._packing import PackedWeight, PackingOperator
from ktransformers.weights.loader import Checkpoint
from ktransformers.weights.tensor import LazyTensor

__all__ = ["KTransformersEmbedding"]

_Op = Literal["KEmbeddingCPU", "KEmbeddingTorch"] | None


class KTransformersEmbedding(PackingOperator):
    """Replaces `nn.Embedding`, and dequantizes only the rows that are looked up. A tied head shares its memory."""

    _replaces = nn.Embedding
    _replaces_in_words = "torch.nn.Embedding"
    _native_op = "KEmbeddingCPU"
    _torch_op = "KEmbeddingTorch"
    _prefers_cpu = True

    def __init__(self, *args: Any, generate_op: _Op = None, **kwargs: Any) -> None:
        super().__init__(*args, generate_op=generate_op, **kwargs)

    @classmethod
    def _matrices(cls, key: str, module: nn.Module, checkpoint: Checkpoint) -> dict[str, list[LazyTensor]]:
        return {"weight": [checkpoint.for_kernel(checkpoint.tensors[f"{key}.weight"])]}

    def _pack(self, matrices: dict[str, list[LazyTensor]]) -> None:
        del self.orig_module.weight
        self.orig_module.weight = PackedWeight(self.gguf_loader.packed(*matrices["weight"]))
