"""DeepSeek Sparse Attention (DSA): MLA that reads only the tokens that a lightning indexer selects.

In GLM's models, a layer that `indexer_types` calls "shared" has no indexer, and reads the previous selection.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from torch import nn
from transformers import PreTrainedConfig

from ktransformers.errors import KTransformersError
from ktransformers.families.base import StockModule, Values
from ktransformers.families.layers import Indexer, LatentAttention, LayerBuilder, index_cache_spec
from ktransformers.families.metadata import Metadata
from ktransformers.runtime.kv_cache.spec import CacheSpec
from ktransformers.runtime.program import Linear, Pairing, Selection, Slice

INDEXER_NAMES = {
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
}
TYPES_KEY = "attention.indexer.types"
_LARGEST_BUDGET = 1 << 20  # each token of a step takes room for all of it


class IndexerModule(Protocol):
    wq_b: Linear
    wk: Linear
    k_norm: nn.LayerNorm
    weights_proj: Linear
    head_dim: int
    qk_rope_head_dim: int
    index_topk: int


@dataclass(frozen=True)
class LightningIndexer:
    """An entry is a token. The stock module also scales all scores by a constant, which changes no selection."""

    module: IndexerModule
    pairing: Pairing | None  # of RoPE, which turns a head's first columns

    @property
    def key_norm(self) -> nn.LayerNorm:
        return self.module.k_norm

    def cache_spec(self) -> CacheSpec:
        return index_cache_spec(self.module.head_dim)

    def cache_keys(self, build: LayerBuilder, x: Slice) -> None:
        build.program.cache_rows(self._keys(build, x), None, build.index_cache)

    def select(self, build: LayerBuilder, x: Slice, query_input: Slice) -> Selection:
        return Selection(self._best_entries(build, x, query_input, self.module.index_topk))

    def _keys(self, build: LayerBuilder, x: Slice) -> Slice:
        [keys], norm = build.linears(x, index_keys=self.module.wk), self.key_norm
        build.program.layer_norm(keys, norm.weight, norm.bias, norm.eps)
        return self._rotated(build, keys)

    def _best_entries(self, build: LayerBuilder, x: Slice, query_input: Slice, count: int) -> Slice:
        self.cache_keys(build, x)
        [weights] = build.linears(x, head_weights=self.module.weights_proj)
        [queries] = build.linears(query_input, index_queries=self.module.wq_b)
        entries = build.selection_register(count)
        build.program.select(self._rotated(build, queries), weights, build.index_cache, entries)
        return entries

    def _rotated(self, build: LayerBuilder, whole: Slice) -> Slice:
        heads = whole.heads(self.module.head_dim)
        if self.pairing is not None:
            build.program.rotate(heads.columns(0, self.module.qk_rope_head_dim), self.pairing, None)
        return heads


def sparse_attention(module: StockModule, pairing: Pairing | None, indexer: Indexer) -> LatentAttention:
    """`indexer` describes the module's, if that has one."""
    if module.indexer is None:
        return LatentAttention(module, pairing, shares_selection=True)
    return LatentAttention(module, pairing, indexer)


def indexer_values(metadata: Metadata) -> Values:
    if not metadata.has_tensor("indexer.attn_k.weight"):
        raise KTransformersError(
            f"{metadata.file} lacks the tensors of its indexer, such as indexer.attn_k.weight, without which sparse "
            "attention cannot run. Use a file from a converter that keeps them."
        )
    width, rotated = metadata.count(key := "attention.indexer.key_length"), metadata.count("rope.dimension_count", 0)
    if width < rotated:
        raise metadata.invalid(key, f"at least the {rotated} columns that RoPE turns")
    return {
        "q_lora_rank": metadata.count("attention.q_lora_rank"),
        "index_n_heads": metadata.count("attention.indexer.head_count"),
        "index_head_dim": width,
        "index_topk": indexer_budget(metadata),
    }


def indexer_budget(metadata: Metadata) -> int:
    return metadata.count("attention.indexer.top_k", most=_LARGEST_BUDGET)


def indexer_types(metadata: Metadata, default: list[bool]) -> list[str]:
    """`default` says which layers have an indexer of their own, if the file does not."""
    flags = metadata.listed(TYPES_KEY, metadata.layers)
    if flags is None and TYPES_KEY in metadata:
        flags = [metadata.flag(TYPES_KEY, True)] * metadata.layers
    return ["full" if flag else "shared" for flag in (flags or default)[: metadata.layers]]


def unused_indexers(config: PreTrainedConfig, names: Iterable[str]) -> set[str]:
    """Of a GGUF's tensors. Some files give each shared layer a copy of an indexer, for readers that expected one."""
    starts = tuple(f"blk.{layer}.indexer" for layer, kind in enumerate(config.indexer_types) if kind == "shared")
    return {name for name in names if name.startswith(starts)}
