"""GLM-5.3-Flash: bounded KDA in most layers and sparse MLA without RoPE in the others, on several residual streams."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from transformers import PreTrainedConfig, PreTrainedModel

from ktransformers.families import streams
from ktransformers.families.base import Shape, StockModule, Values, refuse_other_values
from ktransformers.families.deepseek import TRAILING_MTP_LAYER, deepseek_v3_moe
from ktransformers.families.indexer import (
    INDEXER_NAMES,
    TYPES_KEY,
    LightningIndexer,
    indexer_types,
    indexer_values,
    sparse_attention,
    unused_indexers,
)
from ktransformers.families.kimi_linear import KDAFamily, kda
from ktransformers.families.layers import Attention, BareLinear, LayerBuilder, Moe, index_cache_spec
from ktransformers.families.metadata import Metadata
from ktransformers.families.routing import SIGMOID, grouped_experts
from ktransformers.runtime.experts.backend import Gating, mlp_gating
from ktransformers.runtime.kv_cache.spec import CacheSpec
from ktransformers.runtime.program import Compressor, Selection, Slice, Unsupported
from ktransformers.weights.gguf_file import GGUFModel
from ktransformers.weights.tensor import LazyTensor

_POOL_BIAS, _POOL_GATE = "indexer_compressor_ape.weight", "indexer_compressor_gate.weight"
_EARLY_NAMES = {_POOL_BIAS: "indexer.kpool_ape.weight", _POOL_GATE: "indexer.kpool_gate.weight"}
_KEY_NORM_EPSILON = 1e-6

# Keys of the maker's config.json that transformers overlooks, with the values that it has built in.
_BUILT_IN = {"index_kpool_compress": True, "mhc": True, "mla_use_nope": True, "scoring_func": "sigmoid"}


@dataclass(frozen=True)
class PooledIndexer(LightningIndexer):
    """An entry is a pool of `index_kpool` tokens, whose keys are weighted by a gate."""

    module: Any

    def cache_spec(self) -> CacheSpec:
        return index_cache_spec(self.module.head_dim, self.module.index_kpool, tail_width=2 * self.module.head_dim)

    def cache_keys(self, build: LayerBuilder, x: Slice) -> None:
        [gates] = build.linears(x, pool_gates=BareLinear(self.module.index_kpool_compress_gate))
        pooling = Compressor(self.module.index_kpool_compress_ape)
        build.program.compress(self._keys(build, x), gates, pooling, build.index_tail, build.index_cache)

    def select(self, build: LayerBuilder, x: Slice, query_input: Slice) -> Selection:
        pool = self.module.index_kpool
        entries = self._best_entries(build, x, query_input, self.module.index_topk // pool)
        return Selection(entries, pool, keeps_tail=self.module.index_kpool_always_select_tail)


class Glm5Next(KDAFamily):
    model_type = "glm5_next_text"
    architecture = "glm5-next"
    other_architectures = ("glm5next",)  # in unsloth's and ik_llama.cpp's files
    collapse = "hc_head"
    has_sparse_attention = returns_selection = True
    names: ClassVar = {
        **KDAFamily.names,
        **INDEXER_NAMES,
        **streams.HYPER_CONNECTION_NAMES,
        "self_attn.indexer.index_kpool_compress_ape": _POOL_BIAS,
        "self_attn.indexer.index_kpool_compress_gate": _POOL_GATE,
    }
    mtp_names = TRAILING_MTP_LAYER
    mtp_layer_types: ClassVar = {"indexer_types": "full", "mlp_layer_types": "sparse"}

    @classmethod
    def stream_count(cls, config: PreTrainedConfig) -> int:
        return config.hc_mult

    @classmethod
    def attention(cls, layer: StockModule) -> Attention:
        module = layer.self_attn
        if layer.block_type == "linear_attention":
            return kda(module, module.forget_gate.safe_gate_lower_bound)
        return sparse_attention(module, None, PooledIndexer(module.indexer, pairing=None))

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        return replace(deepseek_v3_moe(block), shared_gating=_clamped_gating(block.shared_experts))

    @classmethod
    def compose_mlp(cls, build: LayerBuilder, block: StockModule, x: Slice) -> list[Slice]:
        if hasattr(block, "experts"):
            return build.moe(cls.moe(block), x)
        return [build.mlp(block, x, gating=_clamped_gating(block))]

    @classmethod
    def mtp_layer(cls, decoder: PreTrainedModel, index: int) -> StockModule:
        """It has one residual stream."""
        layer = super().mtp_layer(decoder, index)
        layer.attn_hc = layer.ffn_hc = None
        return layer

    @classmethod
    def compose_layer(cls, build: LayerBuilder, layer: StockModule) -> None:
        if layer.attn_hc is None:
            super().compose_layer(build, layer)
            return
        residual = streams.hyper_connection(build, layer.attn_hc, layer.input_layernorm)
        residual.add(build.attention(cls.attention(layer), residual.input))
        residual = streams.hyper_connection(build, layer.ffn_hc, layer.post_attention_layernorm)
        residual.add(*cls.compose_mlp(build, layer.mlp, residual.input))

    @classmethod
    def compose_collapse(cls, build: LayerBuilder, module: StockModule, config: PreTrainedConfig) -> Slice:
        return streams.collapse_by_mean(build, config.hc_mult)

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        values = super().config_values(metadata) | grouped_experts(metadata, SIGMOID, normalizes=False)
        values["indexer_types"] = indexer_types(metadata, [True] * metadata.layers)
        if _unfed_layer(values) is not None:
            raise metadata.inexpressible(TYPES_KEY)
        return values | {
            "linear_lower_bound": _lower_bound(metadata),
            "swiglu_limit": _swiglu_limit(metadata),
            **streams.hyper_connection_values(metadata),
        }

    @classmethod
    def rotated_width(cls, metadata: Metadata) -> int:
        metadata.expect("rope.dimension_count", 0)
        return 0

    @classmethod
    def attention_values(cls, metadata: Metadata) -> Values:
        values = super().attention_values(metadata) | indexer_values(metadata)
        if metadata.number(key := "attention.layer_norm_epsilon", _KEY_NORM_EPSILON) != _KEY_NORM_EPSILON:
            raise metadata.inexpressible(key)
        # Early files have other keys for it, or none. The pool's bias has a row for each of its tokens.
        ends = (_POOL_BIAS, _EARLY_NAMES[_POOL_BIAS])
        stored = next((tensor.rows for name, tensor in metadata.file.tensors.items() if name.endswith(ends)), None)
        pool = metadata.count("attention.indexer.kpool", stored)
        if values["index_topk"] % pool:
            raise metadata.invalid("attention.indexer.top_k", f"a multiple of the {pool} tokens of a pool")
        keeps_tail = metadata.flag("attention.indexer.kpool_select_tail", True)
        return values | {"index_kpool": pool, "index_kpool_always_select_tail": keeps_tail}

    @classmethod
    def mend_config(cls, values: Values) -> Values:
        refuse_other_values(values, _BUILT_IN)
        if (layer := _unfed_layer(values)) is not None:
            raise ValueError(f'indexer_types calls layer {layer} "shared", but the layer before it has no indexer.')
        return values

    def __init__(self, file: GGUFModel, config: PreTrainedConfig, shapes: Mapping[str, Shape]) -> None:
        super().__init__(file, config, shapes)
        self.unused -= unused_indexers(config, self.unused)

    def read(self, block: str, name: str) -> LazyTensor:
        early = _EARLY_NAMES.get(name, name)
        return super().read(block, early if block + early in self.file.tensors else name)


def _clamped_gating(mlp: StockModule) -> Gating:
    if (gating := mlp_gating(mlp.act_fn, has_gate=True)) is None:
        raise Unsupported("has an activation without a kernel", mlp)
    return replace(gating, gate_limit=mlp.swiglu_limit, up_limit=mlp.swiglu_limit)


def _unfed_layer(values: Values) -> int | None:
    """The first that shares a selection and gets none. The stock model passes one on only to the very next layer."""
    layers = zip(values.get("layer_types") or (), values.get("indexer_types") or (), strict=False)
    kinds = [None, *(None if kind == "linear_attention" else indexer for kind, indexer in layers)]
    return next((layer for layer, kind in enumerate(kinds[1:]) if kind == "shared" and kinds[layer] != "full"), None)


def _lower_bound(metadata: Metadata) -> float | None:
    """Without one, the decay is Kimi-Linear's."""
    key = "kda.gate_lower_bound"
    bound = metadata.file.metadata.get(f"{metadata.file.architecture}.{key}", 0)
    if type(bound) not in (int, float) or not -math.inf < bound <= 0:
        raise metadata.invalid(key, "a negative number")
    return float(bound) or None


def _swiglu_limit(metadata: Metadata) -> float:
    """The stock model has one for all its MLPs."""
    limit = metadata.number("swiglu_clamp_exp", math.inf)
    if (key := "swiglu_clamp_shexp") in metadata and metadata.number(key, math.inf) != limit:
        raise metadata.inexpressible(key)
    return limit
