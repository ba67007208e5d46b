"""DeepSeek-V4 Flash and Pro.

All heads share one vector, which is both key and value. A query sees a window of tokens and, in most layers, entries
that a compressor has pooled from 4 or 128 tokens each. An indexer chooses among those of 4. The residual is several
streams, and the first layers look up their experts by token id.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from transformers import PreTrainedConfig

from ktransformers.errors import KTransformersError
from ktransformers.families import streams
from ktransformers.families.base import Family, Shape, StockModule, Values, refuse_other_values
from ktransformers.families.cache_range import normed_keys_fit
from ktransformers.families.indexer import indexer_budget
from ktransformers.families.layers import LayerBuilder, Moe, epsilon_of
from ktransformers.families.metadata import Metadata, rope_parameters, rope_theta, rotary_factor
from ktransformers.families.routing import SIGMOID, SQRT_SOFTPLUS, expert_counts
from ktransformers.runtime import rope
from ktransformers.runtime.experts.backend import RouterConfig, mlp_gating
from ktransformers.runtime.kv_cache.spec import CacheSpec, PagedSpec, StateSpec
from ktransformers.runtime.program import Compressor, EntryRope, Linear, Pairing, Slice, Unsupported
from ktransformers.weights import views
from ktransformers.weights.gguf_file import GGUFModel
from ktransformers.weights.tensor import FileTensor, LazyTensor
from ktransformers.weights.types import TYPES

_RATIOS = (0, 4, 128)  # of a layer's compressor: none, with an indexer, and without
_RATIOS_IN_WORDS = "0, 4 or 128 for each layer (DeepSeek-V4.1 has other ratios, and transformers lacks that model)"
_SCORING = {SIGMOID: "sigmoid", SQRT_SOFTPLUS: "sqrtsoftplus"}
_UNCOMPRESSED_LAYERS = 2  # the most that a released model starts with
_COMPRESSED_ROPE = "compress"  # the type of the RoPE tables in layers that have a compressor

# The model's names to the ends of GGUF's.
_COMPRESSOR = {"kv_proj": "kv", "gate_proj": "gate", "position_bias": "ape.weight", "kv_norm": "norm"}
# Converters that came before llama.cpp's have these in a tensor's name, or leave out a final ".weight".
_OTHER_SPELLINGS = (
    ("output_hc_", "hc_head_"),
    ("attn_kv.", "attn_kv_latent."),
    ("attn_kv.", "attn_kv_a_mqa."),
    ("attn_compressor_", "attn_compress_"),
    ("indexer_compressor_", "indexer.compress_"),
    ("exp_probs_b.bias", "exp_probs_b.weight"),
)
# In Flash-Vision: its tower, and the routers' bias for images.
_FOR_IMAGES = re.compile(r"^(vision\.|aligner\.|image_)|\.(bias_vl|exp_probs_b_vl\.bias)$")


@dataclass(frozen=True)
class CompressedAttention:
    """Its caches are the window, and then one for each compressor, which has a tail too."""

    module: StockModule

    @property
    def out_proj(self) -> Linear:
        return self.module.o_b_proj

    @property
    def compressors(self) -> dict[str, StockModule]:
        """By their names in the stock cache. The indexer is a compressor of its own keys."""
        found = {"compressor": self.module.compressor, "indexer": getattr(self.module.compressor, "indexer", None)}
        return {name: module for name, module in found.items() if module is not None}

    def cache_spec(self) -> CacheSpec:
        paged, tails = [PagedSpec(1, self.module.head_dim, 0, self.module.sliding_window, values_are_keys=True)], []
        for name, module in self.compressors.items():
            tokens, width = module.position_bias.shape
            paged.append(PagedSpec(1, module.head_dim, 0, tokens_per_row=tokens, name=name))
            tails.append(StateSpec(((1 + _overlaps(module)) * tokens, 2 * width), kind="tail", key=name))
        return CacheSpec(tuple(paged), tuple(tails))

    def compose(self, build: LayerBuilder, x: Slice, attended: Slice) -> None:
        module, program = self.module, build.program
        found = self._project(build, x, narrow=module.q_a_proj, **self._indexer_linear())
        narrow = build.norm(module.q_a_norm, found["narrow"], found["narrow"])
        queries = build.linears(narrow, queries=module.q_b_proj)[0].heads(module.head_dim)
        self._rotate(build, build.norm(module.q_b_norm, queries, queries))
        entries = self._select(build, narrow, found["head_weights"]) if "head_weights" in found else None

        results = build.register("results", queries.count * queries.width)
        caches = (build.layer, 0), (build.layer, 1) if self.compressors else None
        heads = results.heads(module.head_dim)
        program.compressed_attention(queries, found["keys"], *caches, entries, module.scaling, module.sinks, heads)
        self._rotate(build, heads, is_inverse=True)  # the values were rotated, being the keys
        build.end_attention(results)
        program.grouped_linear(results.heads(results.width // module.o_a_proj.n_groups), module.o_a_proj, attended)

    def cached_rows(self, build: LayerBuilder, x: Slice) -> tuple[Slice, None]:
        return self._project(build, x)["keys"], None

    def _project(self, build: LayerBuilder, x: Slice, **others: Linear) -> dict[str, Slice]:
        """Prepares the "keys", and adds to the compressors' caches. The other products of `x` share that step."""
        linears = {"keys": self.module.kv_proj} | others
        for name, module in self.compressors.items():
            linears |= {f"{name}_values": module.kv_proj, f"{name}_gates": module.gate_proj}
        found = dict(zip(linears, build.linears(x, **linears), strict=True))
        self._rotate(build, build.norm(self.module.kv_norm, found["keys"], found["keys"]))
        for number, (name, module) in enumerate(self.compressors.items()):
            tail, cache = (build.layer, number), (build.layer, 1 + number)
            build.program.compress(found[f"{name}_values"], found[f"{name}_gates"], _compressor(module), tail, cache)
        return found

    def _indexer_linear(self) -> dict[str, Linear]:
        indexer = self.compressors.get("indexer")
        return {} if indexer is None else {"head_weights": indexer.scorer.weights_proj}

    def _select(self, build: LayerBuilder, narrow: Slice, head_weights: Slice) -> Slice:
        """The stock scores have two positive factors more, which change no choice."""
        indexer = self.compressors["indexer"]
        queries = build.linears(narrow, index_queries=indexer.q_b_proj)[0].heads(indexer.head_dim)
        self._rotate(build, queries)
        entries = build.register("entries", indexer.index_topk, is_exact=True)
        build.program.select(queries, head_weights, (build.layer, 2), entries)
        return entries

    def _rotate(self, build: LayerBuilder, heads: Slice, is_inverse: bool = False) -> None:
        """The last columns of each head."""
        kind = self.module.rope_layer_type
        rotated = 2 * len(rope.inverse_frequencies(build.rotary, kind))
        build.program.rotate(heads.columns(heads.width - rotated, rotated), Pairing.NEIGHBOURS, kind, is_inverse)


class DeepseekV4(Family):
    model_type = "deepseek_v4"
    architecture = "deepseek4"
    collapse = "hc_head"
    has_sparse_attention = True
    token_ids_keyword = "input_ids"
    names = Family.names | {
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_norm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_proj": "attn_kv",
        "self_attn.kv_norm": "attn_kv_a_norm",
        "self_attn.o_a_proj": "attn_output_a",
        "self_attn.o_b_proj": "attn_output_b",
        "self_attn.sinks": "attn_sinks.weight",
        "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
        "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
        "mlp.gate.tid2eid": "ffn_gate_tid2eid.weight",
        **{f"self_attn.compressor.{part}": f"attn_compressor_{end}" for part, end in _COMPRESSOR.items()},
        **{f"self_attn.compressor.indexer.{part}": f"indexer_compressor_{end}" for part, end in _COMPRESSOR.items()},
        **streams.HYPER_CONNECTION_NAMES,
        **{f"hc_head.hc_{part}": f"output_hc_{part}.weight" for part in streams.CONNECTION_PARTS},
    }
    mtp_takes_streams = True
    mtp_layer_types: ClassVar = {"layer_types": "sliding_attention", "mlp_layer_types": "moe"}
    mtp_names: ClassVar = {
        "layer": "mtp.0",
        **{part: f"mtp.0.{part}" for part in ("enorm", "hnorm", "e_proj", "h_proj", "norm")},
        **{f"collapse.hc_{part}": f"mtp.0.hc_head_{part}" for part in streams.CONNECTION_PARTS},
    }

    @classmethod
    def stream_count(cls, config: PreTrainedConfig) -> int:
        return config.hc_mult

    @classmethod
    def attention(cls, layer: StockModule) -> CompressedAttention:
        return CompressedAttention(layer.self_attn)

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        gate, shared = block.gate, block.shared_experts
        if (scoring := shared.config.scoring_func) not in _SCORING.values():
            raise Unsupported(f"scores with {scoring}, which has no kernel", gate)
        gating = mlp_gating(shared.act_fn, has_gate=True)
        return Moe(
            block.experts,
            gate,
            RouterConfig(gate.top_k, scoring, scale=gate.routed_scaling_factor),
            bias=None if block.is_hash else gate.e_score_correction_bias,
            shared_expert=shared,
            shared_gating=gating and replace(gating, gate_limit=shared.limit, up_limit=shared.limit),
            experts_by_token=gate.tid2eid if block.is_hash else None,
        )

    @classmethod
    def compose_layer(cls, build: LayerBuilder, layer: StockModule) -> None:
        residual = streams.hyper_connection(build, layer.attn_hc, layer.input_layernorm)
        residual.add(build.attention(cls.attention(layer), residual.input))
        residual = streams.hyper_connection(build, layer.ffn_hc, layer.post_attention_layernorm)
        residual.add(*cls.compose_mlp(build, layer.mlp, residual.input))

    @classmethod
    def compose_attention_input(cls, build: LayerBuilder, layer: StockModule) -> Slice:
        return streams.hyper_connection(build, layer.attn_hc, layer.input_layernorm).input

    @classmethod
    def compose_collapse(cls, build: LayerBuilder, module: StockModule, config: PreTrainedConfig) -> Slice:
        return streams.collapse_by_weights(build, module)

    @classmethod
    def fits_fp16(cls, layer: StockModule) -> bool:
        modules = layer.self_attn, *cls.attention(layer).compressors.values()
        return all(normed_keys_fit(module.kv_norm, cls.norm_offset) for module in modules)

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        """The oldest files lack some keys. Those follow from the tensors, or are the same in all released models."""
        metadata.expect("expert_weights_norm", True)
        metadata.expect("expert_shared_count", 1)
        limit = metadata.number("swiglu_clamp_exp")
        if metadata.number(key := "swiglu_clamp_shexp", limit) != limit:
            raise metadata.inexpressible(key)
        tables = sum("ffn_gate_tid2eid.weight" in map(_usual_name, names) for names in metadata.blocks.values())
        gating = metadata.choice("expert_gating_func", (0, *_SCORING), 0) or SQRT_SOFTPLUS
        values = super().config_values(metadata) | expert_counts(metadata, "n_routed_experts", gating)
        return values | {
            "scoring_func": _SCORING[gating],
            "moe_intermediate_size": metadata.count("expert_feed_forward_length"),
            "routed_scaling_factor": metadata.number("expert_weights_scale"),
            "swiglu_limit": limit,
            "num_hash_layers": metadata.count("hash_layer_count", tables),
            **streams.hyper_connection_values(metadata, count=4, iterations=20, epsilon=1e-6),
        }

    @classmethod
    def attention_values(cls, metadata: Metadata) -> Values:
        metadata.expect("attention.head_count_kv", 1)
        heads, width = metadata.count("attention.head_count"), metadata.count("attention.key_length")
        metadata.expect("attention.value_length", width)
        index_width, rotated = metadata.count("attention.indexer.key_length"), metadata.count("rope.dimension_count")
        if rotated % 2 or rotated > min(width, index_width):
            raise metadata.invalid("rope.dimension_count", "even, and at most as wide as a head and an indexer's head")
        groups, rank = _output_groups(metadata, heads * width)
        base = "attention.compress_rope_freq_base"
        return {
            "num_attention_heads": heads,
            "head_dim": width,
            "q_lora_rank": metadata.count("attention.q_lora_rank"),
            "o_groups": groups,
            "o_lora_rank": rank,
            "sliding_window": metadata.count("attention.sliding_window"),
            "compress_ratios": _compress_ratios(metadata),
            "index_n_heads": metadata.count("attention.indexer.head_count"),
            "index_head_dim": index_width,
            "index_topk": indexer_budget(metadata),
            "partial_rotary_factor": rotary_factor(rotated, width),
            "rope_theta": rope_theta(metadata),
            "compress_rope_theta": rope_theta(metadata, _key_in_use(metadata, base, "rope.freq_base_swa")),
            # The config scales only the layers that have a compressor, and leaves out YaRN's attention factor.
            "rope_parameters": rope_parameters(metadata, rotated, default_type="yarn"),
        }

    @classmethod
    def mend_config(cls, values: Values) -> Values:
        if values.get("engram_layer_ids"):
            raise ValueError("engram_layer_ids belongs to DeepSeek-V4.1, and transformers lacks that model.")
        ratios, layers = values.get("compress_ratios"), values.get("num_hidden_layers", 0)
        if ratios is not None and (len(ratios) < layers or not set(ratios) <= set(_RATIOS)):
            raise ValueError(f"compress_ratios is {ratios!r:.60}, and must have {_RATIOS_IN_WORDS}.")
        refuse_other_values(values, {"norm_topk_prob": True, "n_shared_experts": 1})
        return values

    @classmethod
    def read_safetensors(
        cls, stored: Mapping[str, FileTensor], quantization: Mapping[str, Any] | None, config: PreTrainedConfig
    ) -> Mapping[str, LazyTensor]:
        text = {name: tensor for name, tensor in stored.items() if not _FOR_IMAGES.search(name)}
        tensors = dict(super().read_safetensors(text, quantization, config))
        for name in [name for name in tensors if name.endswith(".gate.tid2eid")]:
            tensors[name] = _expert_table(tensors[name], config)
            tensors.pop(name.replace("tid2eid", "bias"), None)  # such a router has no use for one
        return tensors

    def __init__(self, file: GGUFModel, config: PreTrainedConfig, shapes: Mapping[str, Shape]) -> None:
        tensors = {_usual_name(name): tensor for name, tensor in file.tensors.items() if not _FOR_IMAGES.search(name)}
        super().__init__(replace(file, tensors=tensors), config, shapes)

    def read(self, block: str, name: str) -> LazyTensor:
        tensor = super().read(block, name)
        if name == "attn_output_a.weight" and len(tensor.shape) == 3:  # a matrix for each group
            return views.Reshaped(tensor, (tensor.rows, tensor.columns))
        return _expert_table(tensor, self.config) if name == "ffn_gate_tid2eid.weight" else tensor


def _overlaps(compressor: StockModule) -> bool:
    return compressor.position_bias.shape[1] > compressor.head_dim


def _compressor(module: StockModule) -> Compressor:
    rotary, kind = module.rotary_emb, _COMPRESSED_ROPE
    if not rope.is_fixed(rotary, kind):
        raise Unsupported("has frequencies that change with the context's length", rotary)
    frequencies = rope.inverse_frequencies(rotary, kind)
    first_column = module.head_dim - 2 * len(frequencies)
    rotation = EntryRope(first_column, Pairing.NEIGHBOURS, frequencies, rope.attention_scaling(rotary, kind), kind)
    norm = module.kv_norm
    return Compressor(module.position_bias, _overlaps(module), norm.weight, epsilon_of(norm), rope=rotation)


def _usual_name(name: str) -> str:
    """As llama.cpp's converter has it."""
    name = name if name.endswith((".weight", ".bias")) else f"{name}.weight"
    for usual, other in _OTHER_SPELLINGS:
        name = name.replace(other, usual)
    return name


def _key_in_use(metadata: Metadata, key: str, older: str) -> str:
    if key not in metadata and older not in metadata:
        raise metadata.invalid(key, "a positive number")
    return key if key in metadata else older


def _compress_ratios(metadata: Metadata) -> list[int]:
    key = "attention.compress_ratios"
    if key in metadata:
        ratios = (metadata.listed(key, metadata.layers) or [])[: metadata.layers]
    else:  # a compressor's position bias has a row for each token of an entry
        rows = {_usual_name(name): tensor.rows for name, tensor in metadata.file.tensors.items()}
        ratios = [rows.get(f"blk.{layer}.attn_compressor_ape.weight", 0) for layer in range(metadata.layers)]
        if not any(ratios) or not all(ratios[_UNCOMPRESSED_LAYERS:]):
            raise metadata.invalid(key, "given, since some layers lack attn_compressor_ape.weight")
    if not ratios or not set(ratios) <= set(_RATIOS):
        raise metadata.invalid(key, _RATIOS_IN_WORDS)
    return ratios


def _output_groups(metadata: Metadata, width: int) -> tuple[int, int]:
    """Their number and each one's rank. `width` is that of all heads."""
    if (first := metadata.file.tensors.get(name := "blk.0.attn_output_a.weight")) is None:
        raise KTransformersError(f"{metadata.file} lacks the tensor {name}.")
    groups = metadata.count(key := "attention.output_group_count", max(1, width // max(1, first.columns)))
    if width % groups:
        raise metadata.invalid(key, f"a divisor of the heads' {width} columns")
    return groups, metadata.count("attention.output_lora_rank", first.rows // groups)


def _expert_table(tensor: LazyTensor, config: PreTrainedConfig) -> LazyTensor:
    """Each token's experts. They are checked as they are read, since a GPU would follow any number."""
    if not tensor.type.is_integer:
        raise KTransformersError(f"{tensor.name} is {tensor.type.name}, and must hold the experts' ids as integers.")

    def checked() -> torch.Tensor:
        ids, experts = tensor.to_torch(torch.int64), config.n_routed_experts
        if len(outside := ids[(ids < 0) | (ids >= experts)]):
            raise KTransformersError(f"{tensor.name} names expert {outside[0]}, but the model has only {experts}.")
        return ids

    return views.Computed(tensor.name, TYPES["I64"], tensor.shape, checked)
