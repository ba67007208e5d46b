"""The text model of MiniMax-M3. In most layers, an indexer chooses the blocks of tokens that each KV head reads."""

from dataclasses import dataclass

import numpy as np

from ktransformers.errors import KTransformersError
from ktransformers.families.base import Family, StockModule, Values, mapped, refuse_other_values
from ktransformers.families.indexer import indexer_budget
from ktransformers.families.layers import LANES, BareLinear, GroupedAttention, LayerBuilder, Moe, Norm
from ktransformers.families.metadata import FULL, Metadata
from ktransformers.families.minimax import with_rotary_factor
from ktransformers.families.routing import SIGMOID, expert_counts, mlp_layer_types
from ktransformers.runtime import rope
from ktransformers.runtime.experts.backend import Gating, RouterConfig
from ktransformers.runtime.kv_cache.spec import CacheSpec, PagedSpec
from ktransformers.runtime.program import Selection, Slice, Unsupported
from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor

_SPARSE = "sparse_attention_config"
# Keys of the maker's config that transformers ignores, with the values that it has built in.
_BUILT_IN = {
    "attention_output_gate": False,
    "n_shared_experts": 1,
    "qk_norm_type": "per_head",
    "scoring_func": "sigmoid",
    "sparse_init_block": 0,
    "sparse_score_type": "max",
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "use_routing_bias": True,
}


@dataclass(frozen=True)
class BlockIndexer:
    module: StockModule

    @property
    def key_norm(self) -> Norm:
        return self.module.k_norm

    def cache_spec(self) -> CacheSpec:
        return CacheSpec((PagedSpec(1, self.module.head_dim, 0, name="indexer", keeps_padding=True),))

    def cache_keys(self, build: LayerBuilder, x: Slice) -> None:
        self._cache(build, *build.linears(x, index_keys=self.module.k_proj))

    def select(self, build: LayerBuilder, x: Slice, query_input: Slice) -> Selection:
        module = self.module
        if module.num_heads != module.config.num_key_value_heads:
            raise Unsupported("has not one head for each KV head", module)
        if module.head_dim < 2 * len(rope.inverse_frequencies(build.rotary, None)):
            raise Unsupported("has heads that are narrower than RoPE", module)
        queries, keys = build.linears(x, index_queries=module.q_proj, index_keys=module.k_proj)
        self._cache(build, keys)
        queries = queries.heads(module.head_dim)
        build.rotate(build.norm(module.q_norm, queries, queries))
        blocks = build.selection_register(module.topk_blocks, module.num_heads)
        build.program.select_blocks(queries, build.index_cache, module.block_size, module.local_blocks, blocks)
        return Selection(blocks, module.block_size, keeps_tail=module.local_blocks > 0)  # its own block always wins

    def _cache(self, build: LayerBuilder, keys: Slice) -> None:
        build.rotate(build.norm(self.key_norm, keys, keys))
        build.program.cache_rows(keys, None, build.index_cache)


class MiniMaxM3(Family):
    model_type = "minimax_m3_vl_text"
    architecture = "minimax-m3"
    aliases = ("minimax_m3_vl",)
    rotates_part_of_head = True
    norm_offset = 1
    has_sparse_attention = True
    names = Family.names | {
        "mlp.gate_up_proj": "ffn_gate_up",
        "mlp.shared_experts.gate_up_proj": "ffn_gate_up_shexp",
        **{f"self_attn.indexer.{part}": f"indexer.{part}" for part in ("q_proj", "k_proj", "q_norm", "k_norm")},
    }

    @classmethod
    def attention(cls, layer: StockModule) -> GroupedAttention:
        module = layer.self_attn
        indexer = None if module.indexer is None else BlockIndexer(module.indexer)
        return GroupedAttention(module, q_norm=module.q_norm, k_norm=module.k_norm, indexer=indexer)

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        config = RouterConfig(block.gate.top_k, "sigmoid", scale=block.routed_scaling_factor)
        return Moe(block.experts, block.gate, config, block.gate.e_score_correction_bias)

    @classmethod
    def compose_mlp(cls, build: LayerBuilder, block: StockModule, x: Slice) -> list[Slice]:
        if not hasattr(block, "experts"):
            return [_compose_dense(build, block, x, "update")]
        build.submit_experts(moe := cls.moe(block), x)
        shared = _compose_dense(build, block.shared_experts, x, "shared")
        return [build.wait_experts(moe), shared]

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        """The activation's constants are not in the file. llama.cpp has the config's defaults built in."""
        metadata.expect("expert_weights_norm", True)
        dense_layers = metadata.count("leading_dense_block_count", 0)
        values = super().config_values(metadata) | expert_counts(metadata, "num_local_experts", SIGMOID)
        return values | {
            **_indexer_values(metadata, values, dense_layers),
            "mlp_layer_types": mlp_layer_types(metadata),
            "intermediate_size": metadata.count("expert_feed_forward_length"),
            "dense_intermediate_size": metadata.count("feed_forward_length", None if dense_layers else 1),
            "shared_intermediate_size": _shared_width(metadata),
            "routed_scaling_factor": metadata.number("expert_weights_scale", 1.0),
            "rotary_dim": metadata.count("rope.dimension_count", values["head_dim"]),
        }

    @classmethod
    def mend_config(cls, values: Values) -> Values:
        sparse = dict(values.get(_SPARSE) or {})
        refuse_other_values(values | sparse, _BUILT_IN)
        if kinds := values.get("layer_types"):  # each version of transformers has its own word for the sparse ones
            sparse["sparse_attention_freq"] = [kind != FULL for kind in kinds]
        if sparse and not sparse.get("sparse_attention_freq"):
            raise ValueError(f"{_SPARSE} lacks sparse_attention_freq, so every layer would run as dense attention.")
        pairs = zip(sparse.get("sparse_attention_freq", ()), sparse.get("sparse_disable_index_value", ()), strict=False)
        if any(is_sparse and not has_no_values for is_sparse, has_no_values in pairs):
            raise ValueError("sparse_disable_index_value gives an indexer values, which transformers cannot express.")
        values = {key: value for key, value in values.items() if key != "layer_types"} | {_SPARSE: sparse}
        return values if "rope_parameters" in values else with_rotary_factor(values)

    def read(self, block: str, name: str) -> LazyTensor:
        if name in ("ffn_gate_up.weight", "ffn_gate_up_shexp.weight"):
            rows, columns = self.shapes[block + name]
            halves = [
                self.stored(block + name.replace("gate_up", half), (rows // 2, columns)) for half in ("gate", "up")
            ]
            return views.Shuffled(halves, np.arange(rows))
        tensor = super().read(block, name)
        return mapped(tensor, lambda weight: weight - 1) if name.endswith("norm.weight") else tensor


def _compose_dense(build: LayerBuilder, mlp: StockModule, x: Slice, name: str) -> Slice:
    """Its gate and up projections are one linear layer."""
    gating = Gating(alpha=mlp.swiglu_alpha, gate_limit=mlp.swiglu_limit, up_limit=mlp.swiglu_limit, up_offset=1.0)
    weight, width = mlp.gate_up_proj.weight, mlp.down_proj.weight.shape[1]
    if hasattr(weight, "mixed_parts") and (parts := weight.mixed_parts()):
        return build.feed_forward(x, BareLinear(parts[0]), BareLinear(parts[1]), mlp.down_proj, gating, name)
    if width % LANES:
        raise Unsupported(f"is no multiple of {LANES} wide", mlp)
    [both] = build.linears(x, gate_up=mlp.gate_up_proj)
    gate, up, out = build.register("gate", width), build.register("up", width), build.register(name, x.width)
    build.program.copy(both.columns(0, width), gate)
    build.program.copy(both.columns(width, width), up)
    build.program.activate(gate, up, gating)
    build.program.linears(gate, [(mlp.down_proj, out)])
    return out


def _shared_width(metadata: Metadata) -> int:
    """The config has a size of its own for it, which the converter leaves out."""
    gates = (tensor for name, tensor in metadata.file.tensors.items() if name.endswith(".ffn_gate_shexp.weight"))
    return next((gate.rows for gate in gates), 1)


def _indexer_values(metadata: Metadata, values: Values, dense_layers: int) -> Values:
    """In files that do not list the layers with an indexer, those are the layers with experts."""
    listed = metadata.listed("attention.indexer.types", metadata.layers)
    is_sparse = [bool(listed[layer]) if listed else layer >= dense_layers for layer in range(metadata.layers)]
    if not any(is_sparse):
        return {}
    if not metadata.has_tensor("indexer.k_proj.weight"):
        raise KTransformersError(
            f"{metadata.file} lacks the indexer's tensors, such as blk.{is_sparse.index(True)}.indexer.k_proj.weight. "
            "Early converters left them out. Without them the model would attend to all tokens, which it was not "
            "trained for, so use a file from llama.cpp's current converter."
        )
    if (heads := metadata.count(key := "attention.indexer.head_count")) != values["num_key_value_heads"]:
        raise metadata.invalid(key, f"the number of KV heads, {values['num_key_value_heads']}")
    blocks = indexer_budget(metadata)
    return {
        _SPARSE: {"sparse_attention_freq": is_sparse},
        "index_n_heads": heads,
        "index_head_dim": metadata.count("attention.indexer.key_length"),
        "index_block_size": metadata.count("attention.indexer.block_size"),
        "index_topk_blocks": blocks,
        "index_local_blocks": metadata.count("attention.indexer.local_blocks", 0, most=blocks),
    }
