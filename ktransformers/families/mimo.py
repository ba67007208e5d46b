"""Xiaomi's MiMo-V2: V2-Flash, and the text models of V2.5 and V2.5-Pro.

Its sliding layers have sinks and their own RoPE base. transformers also gives them twice the KV heads of the full
layers. Where a model has as many in both, as V2.5-Pro has, each stored head is loaded twice, which computes the same.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from transformers import PreTrainedConfig

from ktransformers.errors import KTransformersError, warn
from ktransformers.families.base import Family, Shape, StockModule, Values, take_rows
from ktransformers.families.deepseek import deepseek_v3_moe
from ktransformers.families.layers import GroupedAttention, Moe
from ktransformers.families.metadata import FULL, SLIDING, Metadata, rope_theta
from ktransformers.families.routing import SIGMOID, grouped_experts
from ktransformers.weights import quantized, views
from ktransformers.weights.gguf_file import GGUFModel
from ktransformers.weights.tensor import FileTensor, LazyTensor

_FLASH = {"hidden_size": 4096, "num_attention_heads": 64, "n_routed_experts": 256}
# Keys of the maker's config that transformers ignores, with the values that it has built in.
_BUILT_IN: Values = {
    "add_full_attention_sink_bias": False,
    "add_swa_attention_sink_bias": True,
    "n_shared_experts": 0,
    "scoring_func": "sigmoid",
}
_KEYS_OR_VALUES = re.compile(r"(?:model\.)?layers\.(?P<layer>\d+)\.self_attn\.(?P<kind>[kv])_proj\.(?:weight|bias)")
_SCALES = "_scale_inv"  # after the name of an FP8 weight


class MiMoV2(Family):
    model_type = "mimo_v2_flash"
    architecture = "mimo2"
    aliases = ("mimo_v2",)
    rotates_part_of_head = True
    names = Family.names | {"self_attn.sinks": "attn_sinks.weight"}

    @classmethod
    def attention(cls, layer: StockModule) -> GroupedAttention:
        module = layer.self_attn
        return GroupedAttention(
            module,
            value_scale=module.v_scale,
            layer_type=module.layer_type,
            window=cls.window(module),
            sinks=module.sinks,
        )

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        return deepseek_v3_moe(block)

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        values = super().config_values(metadata) | grouped_experts(metadata, SIGMOID, normalizes=True)
        scale = metadata.number(key := "attention.value_scale", 1.0)
        if key not in metadata and _FLASH.items() <= values.items():  # the first converter dropped it
            scale = 0.707
            warn(f"{metadata.file} has no mimo2.{key}. Its sizes are MiMo-V2-Flash's, so it is taken as {scale}.")
        has_router = ("ffn_gate_inp.weight" in metadata.blocks[layer] for layer in range(metadata.layers))
        return values | {
            "attention_value_scale": scale,
            "intermediate_size": metadata.count("feed_forward_length"),
            "mlp_layer_types": ["sparse" if each else "dense" for each in has_router],
        }

    @classmethod
    def attention_values(cls, metadata: Metadata) -> Values:
        heads = metadata.count("attention.head_count")
        stored = metadata.by_layer_type(key := "attention.head_count_kv", metadata.counts(key))
        if not all(count and heads % count == 0 for count in stored.values()):
            raise metadata.invalid(key, f"divisors of the {heads} heads")
        kv_heads = stored.get(FULL) or -(-stored[SLIDING] // 2)
        if SLIDING in stored and not _fits_sliding_layers(stored[SLIDING], kv_heads, heads):
            raise metadata.inexpressible(key)
        if (key := "rope.dimension_count_swa") in metadata:
            raise metadata.invalid(key, "absent, since all layers rotate the same part of a head")
        width = metadata.count("attention.key_length")
        full = cls.rope_values(metadata, width)  # as in llama.cpp, only the full layers are scaled
        sliding = {"rope_type": "default", "rope_theta": rope_theta(metadata, "rope.freq_base_swa")}
        sliding["partial_rotary_factor"] = full["partial_rotary_factor"]
        return {
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "swa_num_key_value_heads": stored.get(SLIDING),
            "head_dim": width,
            "v_head_dim": metadata.count("attention.value_length"),
            "attention_bias": metadata.has_attention_bias,
            "sliding_window": metadata.count("attention.sliding_window"),
            "layer_types": metadata.layer_types,
            "rope_parameters": {FULL: full, SLIDING: sliding},
        }

    @classmethod
    def mend_config(cls, values: Values) -> Values:
        """transformers overlooks the maker's names for these, and would take MiMo-V2-Flash's values."""
        _refuse_inexpressible(values)
        mended: Values = {}
        if "layernorm_epsilon" in values:
            mended["rms_norm_eps"] = values["layernorm_epsilon"]
        if "hybrid_layer_pattern" in values:
            mended["layer_types"] = [SLIDING if each else FULL for each in values["hybrid_layer_pattern"]]
        if "moe_layer_freq" in values:
            mended["mlp_layer_types"] = ["sparse" if each else "dense" for each in values["moe_layer_freq"]]
        mended |= {name: value for name, value in values.items() if name not in ("rope_scaling", "rope_parameters")}

        ropes = values.get("rope_parameters") or {}
        if FULL in ropes or SLIDING in ropes:
            return mended | {"rope_parameters": ropes}
        flat = values | ropes  # V2.5 has the full layers' there
        if flat.keys() >= {"rope_theta", "swa_rope_theta", "partial_rotary_factor"}:
            rope = {"rope_type": "default", "partial_rotary_factor": flat["partial_rotary_factor"]}
            thetas = {FULL: flat["rope_theta"], SLIDING: flat["swa_rope_theta"]}
            mended["rope_parameters"] = {kind: rope | {"rope_theta": theta} for kind, theta in thetas.items()}
        elif ropes:
            raise ValueError("rope_parameters does not say which layers it is for. Give one for each layer type.")
        return mended

    @classmethod
    def read_safetensors(
        cls, stored: Mapping[str, FileTensor], quantization: Mapping[str, Any] | None, config: PreTrainedConfig
    ) -> Mapping[str, LazyTensor]:
        """The maker's attention projections are cut into the shards of its tensor parallelism, as are its MTP's."""
        rest = {name: tensor for name, tensor in stored.items() if not name.startswith("model.mtp.")}
        projections: dict[str, LazyTensor] = {}
        for layer in range(config.num_hidden_layers):
            projections |= _take_projections(rest, quantization or {}, config, layer)
        tensors = projections | quantized.join_parts(rest, quantization)
        return {name: _with_the_models_heads(name, tensor, config) for name, tensor in tensors.items()}

    def __init__(self, file: GGUFModel, config: PreTrainedConfig, shapes: Mapping[str, Shape]) -> None:
        halved = {name: (shape[0] // 2, *shape[1:]) for name, shape in shapes.items() if _doubled_width(name, config)}
        super().__init__(file, config, {**shapes, **halved})

    def tensor(self, name: str) -> LazyTensor:
        return _with_the_models_heads(name, super().tensor(name), self.config)


def _refuse_inexpressible(values: Values) -> None:
    for key in ("rope_scaling", "rope_parameters"):
        rope = values.get(key) or {}
        if rope.get("rope_type", rope.get("type", "default")) != "default":
            raise ValueError(f"{key} does not say which layers it scales. Use rope_parameters for each type.")
    as_in_full_layers = ("head_dim", "v_head_dim", "num_attention_heads")
    for key, built_in in (_BUILT_IN | {f"swa_{key}": values.get(key) for key in as_in_full_layers}).items():
        if None not in (values.get(key), built_in) and values[key] != built_in:
            raise ValueError(f"{key} is {values[key]!r}, which the model in transformers cannot express.")
    heads = [values.get(key, 0) for key in ("swa_num_key_value_heads", "num_key_value_heads", "num_attention_heads")]
    if all(heads) and not _fits_sliding_layers(*heads):
        raise ValueError(f"swa_num_key_value_heads is {heads[0]}, which the model in transformers cannot express.")


def _fits_sliding_layers(sliding_kv_heads: int, full_kv_heads: int, heads: int) -> bool:
    return sliding_kv_heads in (full_kv_heads, 2 * full_kv_heads) and heads % (2 * full_kv_heads) == 0


def _stored_kv_heads(config: PreTrainedConfig, layer: int) -> int:
    if config.layer_types[layer] != SLIDING:
        return config.num_key_value_heads
    return getattr(config, "swa_num_key_value_heads", None) or 2 * config.num_key_value_heads


def _doubled_width(name: str, config: PreTrainedConfig) -> int | None:
    """The width of the tensor's heads, if the model has each of them twice."""
    match = _KEYS_OR_VALUES.fullmatch(name)
    if not match or (layer := int(match["layer"])) >= config.num_hidden_layers:
        return None
    if config.layer_types[layer] != SLIDING or _stored_kv_heads(config, layer) != config.num_key_value_heads:
        return None
    return config.head_dim if match["kind"] == "k" else config.v_head_dim


def _with_the_models_heads(name: str, tensor: LazyTensor, config: PreTrainedConfig) -> LazyTensor:
    """A checkpoint that was saved from the stock model has them already."""
    width = _doubled_width(name, config)
    if width is None or tensor.shape[0] != config.num_key_value_heads * width:
        return tensor
    return take_rows(tensor, np.arange(tensor.shape[0]).reshape(-1, width).repeat(2, axis=0).ravel())


def _take_projections(
    stored: dict[str, FileTensor], quantization: Mapping[str, Any], config: PreTrainedConfig, layer: int
) -> dict[str, LazyTensor]:
    """Removes a layer's queries, keys and values from `stored`, unless they are laid out as in any other model.

    A shard has its queries, then its keys and then its values. V2.5 stores the shards one after another, as `qkv_proj`.
    V2-Flash sorts their rows into three tensors, and each row of FP8 scales into the one in which its block starts.
    """
    stem, kv_heads = f"model.layers.{layer}.self_attn.", _stored_kv_heads(config, layer)
    names, fused = [f"{stem}{kind}_proj.weight" for kind in "qkv"], f"{stem}qkv_proj.weight"
    rows = [config.num_attention_heads * config.head_dim, kv_heads * config.head_dim, kv_heads * config.v_head_dim]
    sources = [fused] if fused in stored else names
    block_rows = (quantization.get("weight_block_size") or [0])[0]
    is_fp8 = block_rows and all(name in stored and name + _SCALES in stored for name in sources)
    if fused not in stored and (not is_fp8 or stored[names[1] + _SCALES].rows == -(-rows[1] // block_rows)):
        return {}

    first = stored[sources[0]]
    shards = _declared_shards(first) or (config.num_key_value_heads if is_fp8 else 1)
    if [stored[name].rows for name in sources] not in (rows, [sum(rows)]) or kv_heads % shards:
        raise KTransformersError(
            f"{first.file}: {first.name} has the shape {list(first.shape)}, but the model needs {rows} rows of "
            f"queries, keys and values, from {shards} equal shards."
        )
    bounds = np.cumsum([0, *rows]) // shards  # inside a shard
    if is_fp8:
        codes, scales = ([stored.pop(name + ending) for name in sources] for ending in ("", _SCALES))
        by_shard = [_fp8_shard(codes, scales, shard, shards, quantization) for shard in range(shards)]
    else:  # its scales, if it has any, follow the tensor's own rows
        parts = {name: stored.pop(name) for name in list(stored) if name.startswith(fused)}
        whole = quantized.join_parts(parts, quantization)[fused]
        by_shard = [take_rows(whole, order) for order in np.split(np.arange(whole.rows), shards)]
    return {
        name: views.Joined([take_rows(shard, np.arange(start, stop)) for shard in by_shard], dim=0)
        for name, (start, stop) in zip(names, pairwise(bounds), strict=True)
    }


def _declared_shards(tensor: FileTensor) -> int | None:
    index = tensor.file.repository.find("model.safetensors.index.json")
    metadata = index.read_json().get("metadata") if index else None
    shards = metadata.get("tp_size") if isinstance(metadata, dict) else None
    if shards is not None and not (type(shards) is int and shards > 0):
        raise KTransformersError(f"{index}: tp_size is {shards!r:.60}, and must be a positive whole number.")
    return shards


def _fp8_shard(
    codes: Sequence[FileTensor], scales: Sequence[FileTensor], shard: int, shards: int, quantization: Mapping[str, Any]
) -> LazyTensor:
    """It was quantized as one matrix. So its blocks of rows start anew, and one block may span keys and values."""
    block_rows, runs = quantization["weight_block_size"][0], []
    blocks = -(-sum(each.rows for each in codes) // (shards * block_rows))
    if any(each.rows % shards for each in scales) or sum(each.rows for each in scales) != shards * blocks:
        raise KTransformersError(
            f"{scales[0].file}: {', '.join(each.name for each in scales)} should have {blocks} rows for each of "
            f"{shards} shards, and not {sum(each.rows for each in scales)} in all."
        )
    parts, grids = (
        [_rows(each, shard * each.rows // shards, each.rows // shards) for each in tensors]
        for tensors in (codes, scales)
    )
    block_scales, offset = [_rows(grid, row, 1) for grid in grids for row in range(grid.rows)], 0
    for part in parts:
        for start, stop in pairwise(sorted({0, part.rows, *range(-offset % block_rows, part.rows, block_rows)})):
            run = {part.name: _rows(part, start, stop - start)}
            run[part.name + _SCALES] = block_scales[(offset + start) // block_rows]
            runs.append(quantized.join_parts(run, quantization)[part.name])
        offset += part.rows
    return views.Joined(runs, dim=0)


def _rows(matrix: FileTensor, start: int, count: int) -> FileTensor:
    offset = matrix.offset + start * matrix.type.row_bytes(matrix.columns)
    return FileTensor(matrix.name, matrix.type, (count, matrix.columns), matrix.file, offset)
