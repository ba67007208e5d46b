"""MLA's `kv_b_proj`, taken apart into each head's W_k [nope, rank] and W_v [value, rank]."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from ktransformers.operators._packed_weight import ReadOnly
from ktransformers.weights import views
from ktransformers.weights.checkpoint import Checkpoint
from ktransformers.weights.loader import WeightLoader
from ktransformers.weights.packed import pack_by_rows
from ktransformers.weights.tensor import LazyTensor


class UpProjection(Protocol):
    def absorb(self, query: torch.Tensor) -> torch.Tensor:
        """query @ W_k, from [batch, heads, tokens, nope] to [batch, heads, tokens, rank]."""

    def release(self, latent: torch.Tensor) -> torch.Tensor:
        """latent @ W_v.T, from [batch, heads, tokens, rank] to [batch, heads, tokens, value]."""

    def dense(self, heads: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """W_k and W_v of some heads."""


class DenseUpProjection:
    """Views of the stock weight."""

    def __init__(self, weight: torch.Tensor, heads: int, nope: int) -> None:
        self.keys, self.values = weight.unflatten(0, (heads, -1)).tensor_split([nope], dim=1)

    def absorb(self, query: torch.Tensor) -> torch.Tensor:
        return _by_head(lambda rows: rows @ self.keys, query)

    def release(self, latent: torch.Tensor) -> torch.Tensor:
        return _by_head(lambda rows: rows @ self.values.mT, latent)

    def dense(self, heads: slice) -> tuple[torch.Tensor, torch.Tensor]:
        return self.keys[heads], self.values[heads]


class PackedUpProjection:
    """In the file's own types, and with W_k the way round that the file has it: blocks cannot be transposed."""

    def __init__(self, key: str, attention: Any, loader: WeightLoader) -> None:
        keys, values, self.keys_are_transposed = split_by_head(key, attention, loader.checkpoint)
        [self.keys], [self.values] = (
            pack_by_rows(loader.checkpoint.cpu, part, [0, part.shape[1]], loader.progress) for part in (keys, values)
        )
        self.heads = attention.num_heads
        like = torch.empty(attention.kv_b_proj.weight.shape, dtype=torch.float32, device="meta")
        self.weight = ReadOnly(like, self._stock_weight)  # for stock code

    def absorb(self, query: torch.Tensor) -> torch.Tensor:
        return _by_head(self.keys.linear_each if self.keys_are_transposed else self.keys.transposed_linear_each, query)

    def release(self, latent: torch.Tensor) -> torch.Tensor:
        return _by_head(self.values.linear_each, latent)

    def dense(self, heads: slice) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = (
            torch.stack([matrix.dequantize(index=head) for head in range(self.heads)[heads]])
            for matrix in (self.keys, self.values)
        )
        return keys.mT if self.keys_are_transposed else keys, values

    def _stock_weight(self) -> torch.Tensor:
        return torch.cat(self.dense(slice(None)), dim=1).flatten(0, 1)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedUpProjection":
        return self  # never changed after loading


def split_by_head(key: str, attention: Any, checkpoint: Checkpoint) -> tuple[LazyTensor, LazyTensor, bool]:
    """All heads' W_k and W_v as the kernels will hold them, and whether each W_k is transposed."""
    tensor = checkpoint.tensors[f"{key}.kv_b_proj.weight"]
    heads, nope, value = attention.num_heads, attention.qk_nope_head_dim, attention.v_head_dim

    def rows_of_each_head(first: int, count: int) -> LazyTensor:
        shape = (heads, count, tensor.columns)
        return views.Selected(tensor, shape, lambda row: row // count * (nope + value) + first + row % count)

    keys, values = rows_of_each_head(0, nope), rows_of_each_head(nope, value)
    joined = tensor.source if isinstance(tensor, views.Reshaped) else None
    if isinstance(joined, views.Joined) and [part.shape for part in joined.parts] == [keys.shape, values.shape]:
        keys, values = joined.parts  # the file has them apart, each in its own type
    transposed = isinstance(keys, views.Transposed)
    keys = views.transpose(keys) if transposed else keys
    return checkpoint.for_kernel(keys), checkpoint.for_kernel(values), transposed


def _by_head(product: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """Applies a product that takes [heads, rows, _] to [batch, heads, tokens, _]."""
    batch, _, tokens, _ = x.shape
    return product(x.transpose(0, 1).flatten(1, 2)).unflatten(1, (batch, tokens)).transpose(0, 1)
