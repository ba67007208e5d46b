"""The stock cache's layers for sparse attention: where they keep an indexer's or a compressor's rows.

The functions here use a layer's own attributes, so they never turn a `PagedLayer` back.
"""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ktransformers import compat
from ktransformers.runtime.kv_cache.spec import CacheSpec, PagedSpec
from ktransformers.runtime.kv_cache.stand_ins import OLD_COMPRESSED, NativeIndexedLayer

_BY_NAME = "compressed_states"  # a dict, beside `compression_tails`. Any other attribute is one indexer's tensor.
_ATTRIBUTES = {"DynamicIndexedLayer": "indexer_keys", "MiniMaxM3VLSparseCacheLayer": "idx_keys"}
if compat.HAS_COMPRESSED_CACHE:
    _ATTRIBUTES |= dict.fromkeys(["DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer"], _BY_NAME)


def attribute_of(kind: type) -> str | None:
    """In which that class of layer keeps the rows. None if it has none, or if its layout is unknown."""
    if issubclass(kind, NativeIndexedLayer):
        return _BY_NAME
    return _ATTRIBUTES.get(kind.__name__) if _is_stock(kind) else None


def can_hold(kind: type, spec: PagedSpec) -> bool:
    attribute = attribute_of(kind)
    return attribute == _BY_NAME or (attribute is not None and spec.tokens_per_row == 1)


def can_adapt(layer: Any, kind: type, spec: CacheSpec) -> bool:
    """Whether a layer of that class can hold the spec's further caches and its tails, or a stand-in can."""
    if any(each.kind != "tail" for each in spec.states):
        return False
    if all(can_hold(kind, each) for each in spec.paged[1:]):
        return not spec.states or attribute_of(kind) == _BY_NAME
    # The modules would refuse a layer that keeps only keys and values.
    is_indexed = issubclass(kind, DynamicLayer) and kind not in (DynamicLayer, DynamicSlidingWindowLayer)
    return is_indexed and _is_stock(kind) and not layer.get_seq_length()


def keeps_padding(kind: type, spec: PagedSpec) -> bool:
    """Whether its rows start with the padding's. If not, they start with the first entry, and zeros follow the last."""
    return spec.keeps_padding or attribute_of(kind) != _BY_NAME


def get_rows(layer: Any, kind: type, name: str | None) -> torch.Tensor | None:
    """[sequences, rows, width]"""
    held = vars(layer)[attribute := attribute_of(kind) or ""]
    if attribute == _BY_NAME:
        return held.get(name)
    return held[:, 0] if held is not None and held.ndim == 4 else held


def set_rows(layer: Any, kind: type, name: str | None, rows: torch.Tensor | None) -> None:
    state, attribute = vars(layer), attribute_of(kind)
    if attribute == _BY_NAME and rows is None:
        state[attribute].pop(name, None)
    elif attribute == _BY_NAME:
        state[attribute][name] = rows
    elif attribute == "idx_keys":
        state[attribute] = None if rows is None else rows[:, None]
    else:
        state.update(indexer_keys=rows, is_indexer_initialized=rows is not None)


def all_rows(layer: Any, kind: type) -> dict[str, torch.Tensor]:
    """By name. A layer of any other class has none."""
    if (attribute := attribute_of(kind)) == _BY_NAME:
        return dict(vars(layer)[attribute])
    rows = get_rows(layer, kind, "indexer") if attribute else None
    return {} if rows is None else {"indexer": rows}


def growing_tensors(layer: Any) -> dict[str, torch.Tensor]:
    """Of a layer that is not paged: those that only get more rows, in their second last dimension.

    An unfinished entry's row may change too, but each call makes that again before it is read.
    """
    state, kind = vars(layer), type(layer)
    attribute = "compressed_kv" if kind.__name__ in OLD_COMPRESSED and _is_stock(kind) else attribute_of(kind)
    if attribute is None:
        return {}
    found = dict(state[attribute]) if isinstance(state[attribute], dict) else {attribute: state[attribute]}
    found |= {} if layer.is_sliding else {"keys": layer.keys, "values": layer.values}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def tails(layer: Any) -> dict[str, torch.Tensor]:
    """The layer's own dict, if it has one."""
    return vars(layer).get("compression_tails", {})


def _is_stock(kind: type) -> bool:
    return kind.__module__.startswith("transformers.")
