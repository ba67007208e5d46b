"""The text models of Qwen3.8-Flash-Next and Qwen4: Qwen3.5 with an indexer, residual streams and n-gram embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import PreTrainedConfig

from ktransformers.errors import KTransformersError, warn
from ktransformers.families import streams
from ktransformers.families.base import StockModule, Values, mapped
from ktransformers.families.cache_range import fits_fp16
from ktransformers.families.indexer import indexer_budget
from ktransformers.families.layers import Attention, GroupedAttention, LayerBuilder, Norm, epsilon_of, index_cache_spec
from ktransformers.families.linear_attention import split
from ktransformers.families.metadata import FULL, Metadata
from ktransformers.families.qwen import routed_experts, shared_expert
from ktransformers.families.qwen3_5 import TiledValueHeads
from ktransformers.kernels.cpu import native
from ktransformers.runtime import rope
from ktransformers.runtime.kv_cache.spec import CacheSpec, StateSpec
from ktransformers.runtime.program import Compressor, EntryRope, NGrams, Pairing, Selection, Slice, Unsupported
from ktransformers.weights import views
from ktransformers.weights.disk_table import TableTensor, gguf_table, take_tables
from ktransformers.weights.tensor import FileTensor, LazyTensor
from ktransformers.weights.types import TYPES

_TABLE = "per_layer_token_embd.weight"
_RATIOS_KEY = "attention.compress_ratios"
# The stock module's buffers, and the keys under which a GGUF has them. As tensors they would have become floats.
_HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
    "ngram_heads_offsets": "ple.head_offsets",
}
_MOST_NGRAM_SIZE, _MOST_HEADS_PER_NGRAM = 8, 64
_NGRAM_CONV, _NGRAM_IDS = 2, 3  # a layer's states, after those of its delta net
_INDEXER_KEYS = ("indexer_n_heads", "indexer_kv_heads", "indexer_head_dim", "indexer_budget", "indexer_compress_ratio")
# Each version of transformers knows one of these, and FULL.
_INDEXED_LAYER_TYPES = ("indexed_attention", "qwen_sparse_attention")
_RELEASED_INDEXER, _RELEASED_RATIO = (4, 128, 2048), 4  # its heads, their width and its budget


@dataclass(frozen=True)
class MeanPooledIndexer:
    """An entry's key is the mean of its tokens' keys, normed, and rotated to the first one's position."""

    module: StockModule
    rotated: int  # of a head's columns
    norm_offset: float

    @property
    def key_norm(self) -> Norm:
        return self.module.k_layernorm

    def cache_spec(self) -> CacheSpec:
        width = self.module.index_head_dim
        return index_cache_spec(width, self.module.compress_ratio, tail_width=width + 2 * self.rotated)

    def cache_keys(self, build: LayerBuilder, x: Slice) -> None:
        self._compress(build, self._project(build, x)[1])

    def select(self, build: LayerBuilder, x: Slice, query_input: Slice) -> Selection:
        module, (queries, keys) = self.module, self._project(build, x)
        self._compress(build, keys)
        build.rotate(build.norm(module.q_layernorm, queries, queries))
        entries = build.selection_register(module.token_budget // module.compress_ratio)
        build.program.select(queries, None, build.index_cache, entries)
        return Selection(entries, module.compress_ratio, keeps_tail=True)

    def _project(self, build: LayerBuilder, x: Slice) -> tuple[Slice, Slice]:
        [both], width = build.linears(x, index_qk=self.module.index_qk_proj), self.module.index_head_dim
        queries, keys = split(both, both.width - width, width)
        return queries.heads(width), keys

    def _compress(self, build: LayerBuilder, keys: Slice) -> None:
        frequencies, scaling = rope.inverse_frequencies(build.rotary, None), rope.attention_scaling(build.rotary, None)
        compressor = Compressor(
            position_bias=None,
            norm_weight=self.key_norm.weight,
            epsilon=epsilon_of(self.key_norm),
            norm_offset=self.norm_offset,
            rope=EntryRope(0, Pairing.HALVES, frequencies, scaling, None, follows_tables=True),
        )
        build.program.compress(keys, None, compressor, build.index_tail, build.index_cache)


def add_ngram_embedding(build: LayerBuilder, ple: StockModule) -> None:
    """Adds it to each stream, gated by how well it fits that stream, and then a convolution of the same."""
    program, hashes, width = build.program, ple.ple_embedding, ple.hidden_size
    if ple.conv1d.weight.shape[-1] > native.MAX_KERNEL_SIZE:
        raise Unsupported(f"spans more than {native.MAX_KERNEL_SIZE} tokens", ple.conv1d)
    constants = hashes.layer_multipliers, hashes.ngram_heads_vocab_sizes, hashes.ngram_heads_offsets
    rows = build.register("ngram_rows", ple.value_proj.weight.shape[1])
    ngrams = NGrams(hashes.ngram_embedding, *constants, hashes.eos_token_id)
    program.ngram_embedding(ngrams, (build.layer, _NGRAM_IDS), rows)

    # The two wide registers are those that the gated residual uses next.
    gated, value = build.linears(rows, stream_gates=ple.key_proj, ngram_value=ple.value_proj)
    normed = build.register("normed_streams", gated.width)
    keys = build.norm(ple.norm_key, gated.heads(width), gated.heads(width))
    program.ngram_gate(keys, build.norm(ple.norm_query, program.hidden.heads(width), normed.heads(width)), value)
    build.norm(ple.norm_conv, gated.heads(width), normed.heads(width))
    program.dilated_conv(normed, ple.conv1d, ple.conv1d.dilation[0], (build.layer, _NGRAM_CONV))
    build.add(normed, to=gated)
    build.add(gated)


def _gated_residual_names(module: str, stem: str) -> dict[str, str]:
    parts = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
    return {f"{module}.{name}": f"{stem}_{part}" for name, part in (parts | {"block_inject_weight": "inject"}).items()}


class GatedStreams(TiledValueHeads):
    """What the three models share."""

    architecture = ""  # llama.cpp has only Qwen3.8-Flash-Next
    input_norm = "attn_hyper_connection.hc_norm"
    collapse = "hyper_connection_mixer"
    final_norm = None
    has_sparse_attention = True
    mtp_takes_streams = True
    mtp_names: ClassVar = {
        "layer": "mtp.layers.0",
        "enorm": "mtp.pre_fc_norm_embedding",
        "hnorm": "mtp.pre_fc_norm_hidden",
        "e_proj": "mtp.fc_embedding",
        "h_proj": "mtp.fc_hidden",
        "collapse": "mtp.hyper_connection_mixer",
    }

    @classmethod
    def stream_count(cls, config: PreTrainedConfig) -> int:
        return config.hc_count

    @classmethod
    def attention(cls, layer: StockModule) -> Attention:
        if not isinstance(attention := super().attention(layer), GroupedAttention):
            return attention
        module = layer.self_attn
        rotated = int(module.head_dim * module.config.rope_parameters.get("partial_rotary_factor", 1))
        return replace(attention, indexer=MeanPooledIndexer(module.indexer, rotated, cls.norm_offset))

    @classmethod
    def cache_spec(cls, layer: StockModule) -> CacheSpec:
        spec = super().cache_spec(layer)
        if (ple := getattr(layer, "ple", None)) is None:
            return spec
        conv = StateSpec((ple.conv1d.weight.shape[0], ple.short_conv_state_len), key=1)
        ids = StateSpec((ple.ple_embedding.context_len,), kind="ids", key=2)
        return replace(spec, states=(*spec.states, conv, ids))

    @classmethod
    def compose_layer(cls, build: LayerBuilder, layer: StockModule) -> None:
        if getattr(layer, "ple", None) is not None:
            add_ngram_embedding(build, layer.ple)
        residual = streams.gated_residual(build, layer.attn_hyper_connection)
        residual.add(build.attention(cls.attention(layer), residual.input))
        residual = streams.gated_residual(build, layer.mlp_hyper_connection)
        residual.add(*cls.compose_mlp(build, layer.mlp, residual.input))

    @classmethod
    def compose_attention_input(cls, build: LayerBuilder, layer: StockModule) -> Slice:
        return streams.gated_residual(build, layer.attn_hyper_connection).input

    @classmethod
    def compose_collapse(cls, build: LayerBuilder, module: StockModule, config: PreTrainedConfig) -> Slice:
        return streams.collapse_by_gates(build, module)

    @classmethod
    def fits_fp16(cls, layer: StockModule) -> bool:
        """Attention reads a mean of gated streams. One norm with the greatest of their weights bounds that."""
        attention, residual = cls.attention(layer), layer.attn_hyper_connection
        assert isinstance(attention, GroupedAttention)
        greatest = (residual.hc_norm.weight + cls.norm_offset).abs().view(residual.hc_count, -1).amax(0)
        return fits_fp16(attention, SimpleNamespace(weight=greatest - cls.norm_offset), cls.norm_offset)

    @classmethod
    def mend_config(cls, values: Values) -> Values:
        if not values.get("layer_types"):
            return values
        return values | {"layer_types": [FULL if k in _INDEXED_LAYER_TYPES else k for k in values["layer_types"]]}

    @classmethod
    def read_safetensors(
        cls, stored: Mapping[str, FileTensor], quantization: Mapping[str, Any] | None, config: PreTrainedConfig
    ) -> Mapping[str, LazyTensor]:
        tables, others = take_tables(stored)
        for name, table in tables.items():
            _check_stored_hash(others, name.removesuffix("ngram_embedding.weight"), table, config.vocab_size)
        return {**super().read_safetensors(others, quantization, config), **tables}


class Qwen4Exp(GatedStreams):
    model_type = "qwen4_exp_text"
    architecture = "qwen4exp"
    aliases = ("qwen4_exp",)
    token_ids_keyword = "ple_input_ids"
    names = GatedStreams.names | {
        **_gated_residual_names("attn_hyper_connection", "hc_attn"),
        **_gated_residual_names("mlp_hyper_connection", "hc_ffn"),
        **_gated_residual_names("hyper_connection_mixer", "output_hc"),
        "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
        "self_attn.indexer.q_layernorm": "indexer.q_norm",
        "self_attn.indexer.k_layernorm": "indexer.k_norm",
        "ple.key_proj": "ple_key",
        "ple.value_proj": "ple_value",
        "ple.norm_key": "ple_norm_key",
        "ple.norm_query": "ple_norm_query",
        "ple.norm_conv": "ple_norm_conv",
        "ple.conv1d": "ple_conv1d",
        "ple.ple_embedding.ngram_embedding": _TABLE.removesuffix(".weight"),
        **{f"ple.ple_embedding.{name}": key for name, key in _HASH_KEYS.items()},
    }
    fused = GatedStreams.fused | {
        f"{stem}_down_inject.weight": (f"{stem}_down.weight", f"{stem}_inject.weight") for stem in ("hc_attn", "hc_ffn")
    }

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        values = super().config_values(metadata)
        return {
            **values,
            **routed_experts(metadata),
            **shared_expert(metadata),
            **_indexer_values(metadata, values["layer_types"]),
            **_ngram_values(metadata, values["layer_types"]),
            "hc_count": streams.stored_count(metadata),
            "hc_lowrank": metadata.count("hyper_connection.low_rank"),
            "norm_topk_prob": metadata.flag("expert_weights_norm", True),
            "output_gate_type": "sigmoid",
        }

    @classmethod
    def mend_config(cls, values: Values) -> Values:
        if missing := [key for key in _INDEXER_KEYS if values.get(key) is None]:  # which have no defaults here
            raise ValueError(f"it lacks {', '.join(missing)}, without which the model's indexer cannot run.")
        return super().mend_config(values)

    def read(self, block: str, name: str) -> LazyTensor:
        if name == _TABLE:
            scale = _TABLE.replace(".weight", ".scale")
            return gguf_table(self.stored(name), self.stored(scale) if scale in self.file.tensors else None)
        if name in _HASH_KEYS.values():
            numbers = _hash_constants(self.metadata)[name]
            return views.Computed(name, TYPES["I64"], (len(numbers),), lambda: torch.tensor(numbers))
        if name == "indexer.qk_proj.weight":
            keys = self.stored(f"{block}indexer.k_proj.weight", (self.config.indexer_head_dim, self.config.hidden_size))
            return views.Joined([self.stored(f"{block}indexer.q_proj.weight"), keys], dim=0)
        if "norm" in name and name != "ssm_norm.weight":  # that of several streams may have a row for each
            tensor = self.stored(block + name)
            return mapped(tensor, lambda scale: scale.flatten() - 1, (tensor.rows * tensor.columns,))
        tensor = super().read(block, name)
        return views.Reshaped(tensor, (tensor.rows, 1, tensor.columns)) if name == "ple_conv1d.weight" else tensor


class Qwen4Moe(GatedStreams):
    model_type = "qwen4_moe_text"
    aliases = ("qwen4_moe",)
    token_ids_keyword = "ple_input_ids"


class Qwen4(GatedStreams):
    model_type = "qwen4_text"
    aliases = ("qwen4",)


def _indexer_values(metadata: Metadata, layer_types: list[str]) -> Values:
    heads, width = metadata.count("attention.indexer.head_count"), metadata.count("attention.indexer.key_length")
    budget, ratios = indexer_budget(metadata), metadata.counts(_RATIOS_KEY)
    used = {ratio for ratio, kind in zip(ratios, layer_types, strict=True) if kind == FULL} or {1}
    if used == {0}:
        used = {_lost_ratio(metadata, is_released=(heads, width, budget) == _RELEASED_INDEXER)}
    if len(used) > 1 or budget % max(used):
        wanted = f"the same divisor of the indexer's top_k of {budget} for all attention layers"
        raise metadata.invalid(_RATIOS_KEY, wanted)
    return {
        "indexer_n_heads": heads,
        "indexer_kv_heads": 1,
        "indexer_head_dim": width,
        "indexer_budget": budget,
        "indexer_compress_ratio": max(used),
    }


def _lost_ratio(metadata: Metadata, is_released: bool) -> int:
    """llama.cpp's converter writes zeros where transformers has renamed the layers' types, but not for the MTP block.

    llama.cpp then attends to all tokens, which is not what the model was trained for.
    """
    if ratio := max(metadata.listed(_RATIOS_KEY, 0) or [0]):
        return ratio
    problem = f"{metadata.file}: {metadata.file.architecture}.{_RATIOS_KEY} has only zeros"
    if not is_released:
        raise KTransformersError(
            f"{problem}, which would turn the indexer off. llama.cpp's converter writes that under some versions of "
            "transformers. Put the model's config.json beside the file."
        )
    warn(f"{problem}. Its indexer is that of Qwen3.8-Flash-Next, so the ratio is taken as {_RELEASED_RATIO}.")
    return _RELEASED_RATIO


def _ngram_values(metadata: Metadata, layer_types: list[str]) -> Values:
    layers = metadata.listed("ple.layers", 0) or []
    if not layers and not metadata.has_tensor(_TABLE):
        return {}
    if len(layers) != 1 or layer_types[layers[0] : layers[0] + 1] != ["linear_attention"]:
        raise metadata.invalid("ple.layers", "a list of one layer, which has a delta net")
    multipliers, sizes, _ = _hash_constants(metadata).values()
    table = metadata.file.tensors[_TABLE]
    metadata.expect("embedding_length_per_layer_input", table.columns)
    if "ple.eos_token_id" not in metadata:
        raise metadata.invalid("ple.eos_token_id", "a token's id")
    # The stock model starts its n-grams anew at the first of these.
    ends = [metadata.count("ple.eos_token_id", 0, most=metadata.vocabulary - 1), metadata.token_id("eos")]
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": len(sizes) * table.columns,
        "ple_conv_kernel_size": metadata.count("ple.conv_kernel"),
        "ngram_size": len(multipliers),
        "heads_per_ngram": len(sizes) // (len(multipliers) - 1),
        # These two only give the stock table its shape. It hashes by the constants that it loads.
        "ngram_vocab_size_base": min(sizes),
        "make_ngram_vocab_size_divisible_by": table.rows,
        "eos_token_id": ends[0] if ends[1] in (None, ends[0]) else ends,
    }


def _hash_constants(metadata: Metadata) -> dict[str, list[int]]:
    """By key, in the order of `_HASH_KEYS`."""
    if (table := metadata.file.tensors.get(_TABLE)) is None:
        raise KTransformersError(f"{metadata.file} lacks the tensor {_TABLE}, which is the model's n-gram table.")
    if (size := metadata.count("ple.ngram_size", most=_MOST_NGRAM_SIZE)) < 2:
        raise metadata.invalid("ple.ngram_size", "at least 2")
    heads = (size - 1) * metadata.count("ple.heads_per_ngram", most=_MOST_HEADS_PER_NGRAM)
    constants = {}
    for key, length in zip(_HASH_KEYS.values(), (size, heads, heads), strict=True):
        if (numbers := metadata.listed(key, length)) is None:
            raise metadata.invalid(key, f"a list of {length} whole numbers")
        constants[key] = numbers[:length]
    if problem := _hash_problem(*constants.values(), rows=table.rows, vocabulary=metadata.vocabulary):
        raise metadata.invalid(_HASH_KEYS[problem[0]], problem[1])
    return constants


def _check_stored_hash(stored: Mapping[str, FileTensor], prefix: str, table: TableTensor, vocabulary: int) -> None:
    """Reads them as a header is read. Matching names one that is missing, or has the wrong shape."""
    if not all(prefix + name in stored for name in _HASH_KEYS):
        return
    tensors, constants = [stored[prefix + name] for name in _HASH_KEYS], []
    for tensor in tensors:
        if tensor.type.name != "I64":
            raise KTransformersError(
                f"{tensor.file}: {tensor.name} has the type {tensor.type.name}, and should have I64. A tool has "
                "rounded the n-gram hash's constants, so use the maker's own checkpoint."
            )
        with tensor.file.open() as (stream, _):
            stream.seek(tensor.offset)
            constants.append(np.frombuffer(stream.read(min(tensor.nbytes, 1 << 16)), np.int64).tolist())
    if problem := _hash_problem(*constants, rows=table.rows, vocabulary=vocabulary):
        tensor = stored[prefix + problem[0]]
        raise KTransformersError(
            f"{tensor.file}: {tensor.name} must be {problem[1]}. Either it is corrupt, or the table goes on after "
            f"{table.shards[-1].name}."
        )


def _hash_problem(
    multipliers: list[int], sizes: list[int], offsets: list[int], *, rows: int, vocabulary: int
) -> tuple[str, str] | None:
    """The buffer that is wrong, and what it must be."""
    # After an overflow, transformers and llama.cpp would read different rows.
    if not all(0 < each * max(vocabulary - 1, 1) < 2**63 for each in multipliers):
        return "layer_multipliers", "positive numbers whose products with the token ids fit in 63 bits"
    if not all(0 <= offset < rows for offset in offsets):
        return "ngram_heads_offsets", f"numbers below the n-gram table's {rows:,} rows"
    if not all(0 < size <= rows - offset for size, offset in zip(sizes, offsets, strict=False)):
        return "ngram_heads_vocab_sizes", f"positive numbers that keep each head in the n-gram table's {rows:,} rows"
    return None
