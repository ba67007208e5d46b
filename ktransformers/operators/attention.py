"""Multi-head latent attention (MLA), on a cache of latents that is never expanded whole.

A head's key is W_k @ latent beside a rotated part that all heads share, and its value is W_v @ latent. The expanded
form computes those. The absorbed form applies W_k to the query and W_v to the result, and attends to the latents.
With an indexer, each query gathers the latents that are selected for it, and takes the absorbed form.
"""

import sys
from abc import ABC
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from transformers import Cache, DynamicCache

from ktransformers import compat
from ktransformers.kernels.cpu import needs_gradient
from ktransformers.kernels.devices import CPU
from ktransformers.operators._packing import ReadOnly
from ktransformers.operators._selection import ChunkedIndexer
from ktransformers.operators.base_operator import BaseInjectedModule, OperatorPlan, PlanRequest
from ktransformers.runtime import masks
from ktransformers.runtime.kv_cache.adapter import append_latents
from ktransformers.runtime.masks import TiledMask
from ktransformers.runtime.watch import any_hook, hooks_of
from ktransformers.weights import views
from ktransformers.weights.loader import Checkpoint, WeightLoader
from ktransformers.weights.packed import pack_by_rows
from ktransformers.weights.tensor import LazyTensor

__all__ = ["KDeepseekV2Attention", "StockMLA"]

# By model. These compute the same thing but for RoPE and an indexer; other models add a gate or a scale.
_STOCK_CLASSES = {
    "deepseek_v2": "DeepseekV2Attention",
    "deepseek_v3": "DeepseekV3Attention",
    "glm4_moe_lite": "Glm4MoeLiteAttention",
    "deepseek_v32": "DeepseekV32Attention",
    "glm_moe_dsa": "GlmMoeDsaAttention",
    "glm5_next": "Glm5NextTextAttention",
    "kimi_linear": "KimiLinearAttention",
    "axk1": "AXK1Attention",
    "youtu": "YoutuAttention",
}
_STOCK_PATHS = {f"transformers.models.{model}.modeling_{model}.{name}" for model, name in _STOCK_CLASSES.items()}

_WITHOUT_ROPE = ("kimi_linear", "glm5_next_text")  # they leave positions to their recurrent layers

_TILE_QUERIES = 256
_TILE_KEYS = 1024
_CPU_TILE_SCORES = 1 << 21  # stays in the cache
_GPU_TILE_SCORES = 1 << 25  # is worth a launch
_INDEXER_SCORES = 1 << 24  # of a chunk. Each one makes the stock indexer copy its cache.
_DEQUANTIZING_COST = 32  # of the weights, as a number of tokens that could be expanded in that time


class StockMLA(ABC):  # noqa: B024
    """As a rule's `match.class`, this matches exactly the modules that KDeepseekV2Attention can replace."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return f"{other.__module__}.{other.__qualname__}" in _STOCK_PATHS  # by name, so that no model is imported


class KDeepseekV2Attention(BaseInjectedModule):
    """Replaces any `StockMLA`. It holds `kv_b_proj` itself, by head, and leaves its other children to the rules."""

    _replaces = StockMLA
    _replaces_in_words = ", ".join(_STOCK_CLASSES.values())
    is_causal_without_mask = True

    def __init__(self, *args: Any, absorb_for_prefill: Literal[True, False] = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.absorb_for_prefill = absorb_for_prefill
        self.packed_kv_b: PackedUpProjection | None = None

    def load(self) -> None:
        if self.generate_device == "cpu" and not isinstance(self.kv_b_proj, BaseInjectedModule):
            self.packed_kv_b = PackedUpProjection(self.key, self.orig_module, self.gguf_loader)
            del self.kv_b_proj.weight
            self.kv_b_proj.weight = self.packed_kv_b.weight
        super().load()

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if args or self._needs_stock_forward(kwargs):
            return self.orig_module(hidden_states, *args, **masks.with_dense_mask(kwargs, hidden_states.device))

        stock: Any = self.orig_module
        cache = compat.cache_among(kwargs)
        narrow, query, query_rope, latent, key_rope = self._project(hidden_states)
        if stock.config.model_type not in _WITHOUT_ROPE:
            query_rope, key_rope = _rotate(stock, query_rope, key_rope, kwargs["position_embeddings"])
        weights = self.packed_kv_b or DenseUpProjection(stock.kv_b_proj.weight, stock.num_heads, stock.qk_nope_head_dim)

        if hasattr(stock, "indexer"):
            cache = DynamicCache(config=stock.config) if cache is None else cache  # the chunks need one
            indexer = ChunkedIndexer(stock, hidden_states, narrow, cache, kwargs)
            sparse = SparseAttention(stock, query, query_rope, weights)
            attended, selection = sparse.run(indexer, cache, latent, key_rope)
            shared = [selection] if hasattr(stock, "skip_topk") else []  # GLM's layers pass it on
            return stock.o_proj(attended), None, *shared

        mask = masks.tiled(kwargs.get("attention_mask"), query, cache, stock.layer_idx)
        if cache is not None:
            latent, key_rope = _add_to_cache(cache, stock.layer_idx, query, latent, key_rope)
        attention = LatentAttention(query, query_rope, latent, key_rope, mask, weights, stock.scaling)
        absorb = self.absorb_for_prefill or attention.is_cheaper_absorbed(stock.v_head_dim)
        return stock.o_proj(attention.absorbed() if absorb else attention.expanded()), None

    def extra_repr(self) -> str:
        return f"on {self.generate_device}"

    def _project(self, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """What the query comes from, and then the query, its part for RoPE, the latent and the key's part for RoPE.

        Those four are [batch, heads or 1, tokens, _].
        """
        stock: Any = self.orig_module
        if stock.q_lora_rank is None:
            query = stock.q_proj(narrow := hidden)
        else:
            query = stock.q_b_proj(narrow := stock.q_a_layernorm(stock.q_a_proj(hidden)))
        query = query.unflatten(-1, (stock.num_heads, -1)).transpose(1, 2)
        query, query_rope = query.tensor_split([stock.qk_nope_head_dim], dim=-1)
        latent, key_rope = stock.kv_a_proj_with_mqa(hidden).tensor_split([stock.kv_lora_rank], dim=-1)
        return narrow, query, query_rope, stock.kv_a_layernorm(latent)[:, None], key_rope[:, None]

    def _needs_stock_forward(self, kwargs: dict[str, Any]) -> bool:
        """Whether the call asks for something that the tiles never form, or for another kind of attention."""
        stock: Any = self.orig_module
        up = stock.kv_b_proj
        return (
            kwargs.get("output_attentions", stock.config.output_attentions)
            or not masks.is_plainly_causal(stock.config, kwargs)
            or (hasattr(stock, "indexer") and kwargs.get("cu_seq_lens_q") is not None)  # packed sequences
            or (stock.training and stock.attention_dropout > 0)
            or type(up) is not nn.Linear  # a user's operator, or an adapter
            or (self.packed_kv_b is not None and up.weight is not self.packed_kv_b.weight)
            or any_hook(hooks_of(stock) + hooks_of(up))
        )

    @classmethod
    def _plan(cls, request: PlanRequest) -> OperatorPlan:
        device, packed = super()._plan(request).device, {}
        if device == CPU:
            keys, values, _ = _split_by_head(request.key, request.module, request.checkpoint)
            packed["weight"] = [keys, values]
        return OperatorPlan(device, children={"kv_b_proj": OperatorPlan(device, "absorbed", packed)}, is_native=True)


def _add_to_cache(
    cache: Cache, layer: int, query: torch.Tensor, latent: torch.Tensor, key_rope: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """All that it then holds."""
    if needs_gradient(query, latent, key_rope):  # autograd must not keep views of what we would overwrite
        return cache.update(latent, key_rope, layer)
    return append_latents(cache, layer, latent, key_rope)


def _rotate(stock: Any, query: torch.Tensor, key: torch.Tensor, rotation: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """With the model's own functions, so that the cache holds just what the stock module would put there."""
    modeling = sys.modules[type(stock).__module__]
    if isinstance(rotation, torch.Tensor):  # DeepSeek-V2's complex numbers
        return modeling.apply_rotary_emb(query, key, rotation.to(query.device))
    if hasattr(stock, "indexer") or stock.config.rope_interleave:
        return modeling.apply_rotary_pos_emb_interleave(query, key, *rotation)
    return modeling.apply_rotary_pos_emb(query, key, *rotation)


class DenseUpProjection:
    """`kv_b_proj` as each head's W_k and W_v, in views of the stock weight."""

    def __init__(self, weight: torch.Tensor, heads: int, nope: int) -> None:
        self.keys, self.values = weight.unflatten(0, (heads, -1)).tensor_split([nope], dim=1)

    def absorb(self, query: torch.Tensor) -> torch.Tensor:
        """query @ W_k, from [batch, heads, tokens, nope] to [batch, heads, tokens, rank]."""
        return _by_head(lambda rows: rows @ self.keys, query)

    def release(self, latent: torch.Tensor) -> torch.Tensor:
        """latent @ W_v.T, from [batch, heads, tokens, rank] to [batch, heads, tokens, value]."""
        return _by_head(lambda rows: rows @ self.values.mT, latent)

    def dense(self, heads: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """W_k and W_v of some heads."""
        return self.keys[heads], self.values[heads]


class PackedUpProjection:
    """The same in the file's types, with W_k the way round that the file has it: blocks cannot be transposed."""

    def __init__(self, key: str, attention: Any, loader: WeightLoader) -> None:
        keys, values, self.keys_are_transposed = _split_by_head(key, attention, loader.checkpoint)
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


def _split_by_head(key: str, attention: Any, checkpoint: Checkpoint) -> tuple[LazyTensor, LazyTensor, bool]:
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


@dataclass(frozen=True)
class LatentAttention:
    """Both forms give [batch, queries, heads * value]."""

    query: torch.Tensor  # [batch, heads, queries, nope]
    query_rope: torch.Tensor  # [batch, heads, queries, rope]
    latent: torch.Tensor  # [batch, 1, keys, rank]
    key_rope: torch.Tensor  # [batch, 1, keys, rope]
    mask: TiledMask
    weights: DenseUpProjection | PackedUpProjection
    scaling: float

    def is_cheaper_absorbed(self, value_width: int) -> bool:
        """Counts a head's multiplications. Absorbing projects only the queries, but makes each score wider."""
        queries, keys = self.query.shape[2], self.mask.reach(self.query.shape[2])
        rank, head_width = self.latent.shape[-1], self.query.shape[-1] + value_width
        scores = queries * (keys - queries // 2)
        absorbed = queries * rank * head_width + scores * 2 * rank
        expanded = (keys + _DEQUANTIZING_COST) * rank * head_width + scores * head_width
        return queries == 1 or absorbed <= expanded

    def absorbed(self) -> torch.Tensor:
        batch, heads, length, _ = self.query.shape
        step = min(length, _TILE_QUERIES, self._fit(batch * heads * _TILE_KEYS))
        results = []
        for queries in _spans(length, step):
            query = self.weights.absorb(self.query[:, :, queries])
            average = _RunningAverage(query, self.latent.shape[-1])
            for keys in _spans(self.mask.reach(queries.stop), self._fit(batch * heads * step)):
                latent = self.latent[:, :, keys]
                average.add(self._scores(query, latent, slice(None), queries, keys), latent)
            results.append(self.weights.release(average.result().to(query.dtype)).transpose(1, 2))
        return torch.cat(results, dim=1).flatten(2)

    def expanded(self) -> torch.Tensor:
        batch, heads, length, _ = self.query.shape
        groups = _spans(heads, self._fit(batch * _TILE_QUERIES * _TILE_KEYS))
        return torch.cat([self._expanded_heads(group, length).transpose(1, 2) for group in groups], dim=2).flatten(2)

    def _expanded_heads(self, heads: slice, length: int) -> torch.Tensor:
        """Each tile of latents is expanded once, and meets every query that can see it."""
        weights = self.weights.dense(heads)
        averages = [
            (queries, _RunningAverage(self.query[:, heads, queries], weights[1].shape[-2]))
            for queries in _spans(length, _TILE_QUERIES)
        ]
        for keys in _spans(self.mask.reach(length), _TILE_KEYS):
            expanded = [self.latent[:, :, keys] @ weight.mT for weight in weights]
            for queries, average in averages:
                seen = slice(keys.start, min(keys.stop, self.mask.reach(queries.stop)))
                if seen.start < seen.stop:
                    key, value = (part[:, :, : seen.stop - seen.start] for part in expanded)
                    average.add(self._scores(self.query[:, heads, queries], key, heads, queries, seen), value)
        return torch.cat([average.result().to(self.query.dtype) for _, average in averages], dim=2)

    def _scores(
        self, query: torch.Tensor, key: torch.Tensor, heads: slice, queries: slice, keys: slice
    ) -> torch.Tensor:
        """A masked fp32 tile [batch, heads, queries, keys], from its query and key without their rotated parts."""
        scores = _product(query * self.scaling, key.mT).float()
        scores += _product(self.query_rope[:, heads, queries] * self.scaling, self.key_rope[:, :, keys].mT)
        return self.mask.apply(scores, heads, queries, keys)

    def _fit(self, scores: int) -> int:
        """How many times that many scores fit in a tile."""
        return max(1, _tile_size(self.query.device) // scores)


@dataclass(frozen=True)
class SparseAttention:
    stock: Any
    query: torch.Tensor  # as in `LatentAttention`
    query_rope: torch.Tensor
    weights: DenseUpProjection | PackedUpProjection

    def run(
        self, indexer: ChunkedIndexer, cache: Cache, latent: torch.Tensor, key_rope: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Adds the new tokens to the cache. Gives [batch, queries, heads * value], and the indexer's selection."""
        (batch, heads, length, _), config, layer = self.query.shape, self.stock.config, self.stock.layer_idx
        keys = cache.get_mask_sizes(length, layer)[0]
        step = max(1, min(_TILE_QUERIES, _INDEXER_SCORES // (batch * config.index_n_heads * keys)))
        attended, selection = self.query.new_empty((batch, length, heads, self.stock.v_head_dim)), None
        for queries in _spans(length, step):
            cached = _add_to_cache(cache, layer, self.query, latent[:, :, queries], key_rope[:, :, queries])
            indices, bias = indexer.select(queries, cached[0].shape[2])
            attended[:, queries] = self._attend(queries, *cached, indices, bias)
            if selection is None:  # some indexers give fewer columns while they have few keys
                columns = max(indices.shape[-1], min(keys, config.index_topk))
                selection = indices.new_empty((batch, length, columns))
            selection[:, queries] = _widened(indices, selection.shape[-1])
        assert selection is not None
        return attended.flatten(2), selection

    def _attend(
        self, queries: slice, latent: torch.Tensor, key_rope: torch.Tensor, indices: torch.Tensor, bias: torch.Tensor
    ) -> torch.Tensor:
        """[batch, queries, heads, value]"""
        indices = indices.clamp(0, latent.shape[2] - 1)
        if indices.shape[-1] > latent.shape[2]:  # most of the budget is unused
            bias, order = bias.topk(latent.shape[2], sorted=False)
            indices = indices.gather(-1, order)
        query = self.weights.absorb(self.query[:, :, queries]).transpose(1, 2) * self.stock.scaling
        query_rope = self.query_rope[:, :, queries].transpose(1, 2) * self.stock.scaling
        rows, result = torch.arange(len(query), device=query.device)[:, None, None], torch.empty_like(query)
        step = _tile_size(query.device) // (indices[:, 0].numel() * latent.shape[-1])
        for tile in _spans(query.shape[1], max(1, step)):
            latents, ropes = (each[rows, 0, indices[:, tile]] for each in (latent, key_rope))
            scores = (query[:, tile] @ latents.mT).float() + query_rope[:, tile] @ ropes.mT + bias[:, tile, None]
            average = _RunningAverage(query[:, tile], latent.shape[-1])
            average.add(scores, latents)
            result[:, tile] = average.result()
        return self.weights.release(result.transpose(1, 2)).transpose(1, 2)


def _widened(indices: torch.Tensor, columns: int) -> torch.Tensor:
    """Such an indexer has selected all its keys, in some order. The later keys follow, which the mask hides."""
    later = torch.arange(indices.shape[-1], columns, dtype=indices.dtype, device=indices.device)
    return torch.cat([indices, later.expand(*indices.shape[:-1], -1)], dim=-1)


class _RunningAverage:
    """softmax(scores) @ values, over keys that come a tile at a time."""

    def __init__(self, query: torch.Tensor, width: int) -> None:
        """All is allocated here. Sums made between tiles would each keep the heap from reusing a tile's room."""
        self._total = query.new_zeros((*query.shape[:-1], 1), dtype=torch.float32)
        self._weighted = self._total.new_zeros((*query.shape[:-1], width))
        # The largest score so far, to which the sums are relative. It is finite, so a fully masked row gives no NaN.
        self._peak = torch.full_like(self._total, torch.finfo(torch.float32).min)

    def add(self, scores: torch.Tensor, values: torch.Tensor) -> None:
        """Overwrites `scores`."""
        peak = scores.detach().amax(-1, keepdim=True).clamp(min=self._peak)
        weights, decay = scores.sub_(peak).exp_(), (self._peak - peak).exp()
        self._peak.copy_(peak)
        self._total.mul_(decay).add_(weights.sum(-1, keepdim=True))
        self._weighted.mul_(decay).add_(_product(weights.to(values.dtype), values))

    def result(self) -> torch.Tensor:
        return self._weighted / self._total.where(self._total > 0, 1)


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """left @ right. If all heads share `right`, they become rows of one product: broadcasting would copy it."""
    if right.shape[1] > 1:
        return left @ right
    return (left.flatten(1, 2) @ right[:, 0]).unflatten(1, left.shape[1:3])


def _tile_size(device: torch.device) -> int:
    return _CPU_TILE_SCORES if device == CPU else _GPU_TILE_SCORES


def _spans(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))
