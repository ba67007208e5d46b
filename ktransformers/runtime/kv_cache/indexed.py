"""The stock cache's layers for sparse attention: where they keep an indexer's or a compressor's rows.

The functions here use a layer's own attributes, so they never turn a `PagedLayer` back.
"""

from typing import Any, NoReturn

import torch
import transformers
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ktransformers import compat
from ktransformers.errors import KTransformersError
from ktransformers.runtime.kv_cache.spec import CacheSpec, PagedSpec

_BY_NAME = "compressed_states"  # a dict, beside `compression_tails`. Any other attribute is one indexer's tensor.


class NativeIndexedLayer(DynamicLayer):  # type: ignore[misc]
    """Stands in for a stock layer whose contents cannot be made from ours. It keeps them as newer versions do.

    Older ones keep what their indexers pool for every token, or keep gates with their biases added.
    """

    keys: Any
    _stands_in_for: type
    compressed_states: dict[str, torch.Tensor]
    compression_tails: dict[str, torch.Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        stand_in(self, DynamicLayer)

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise KTransformersError(
            f"native layers have filled this cache, and with transformers {transformers.__version__} this model's "
            "modules cannot go on from there. A call runs as modules if it has output_hidden_states, a hook, "
            "gradients, or a mask that is more than left padding. Start such a call with an empty cache, load the "
            f'model with fuse=False, or upgrade with: pip install "transformers=={compat.NEWER_MODELS_VERSION}.*"'
        )

    update_indexer = update

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise KTransformersError(
                f"with transformers {transformers.__version__}, this model's cache cannot be cropped. "
                f'Upgrade it with: pip install "transformers=={compat.NEWER_MODELS_VERSION}.*"'
            )
        super().crop(0)

    def reset(self) -> None:
        self.keys, self.values, self.is_initialized = None, None, False
        self.compressed_states, self.compression_tails = {}, {}
        self.__class__ = self._stands_in_for
        self.reset()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.keys)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        super().batch_select_indices(indices)
        for tensors in (self.compressed_states, self.compression_tails):
            tensors.update({name: tensor[indices] for name, tensor in tensors.items()})


class NativeSlidingIndexedLayer(NativeIndexedLayer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    pass


_STAND_INS = (NativeIndexedLayer, NativeSlidingIndexedLayer)
_ATTRIBUTES = {"DynamicIndexedLayer": "indexer_keys", "MiniMaxM3VLSparseCacheLayer": "idx_keys"}
_OLD_COMPRESSED = ("DeepseekV4CSACache", "DeepseekV4HCACache")
if compat.HAS_COMPRESSED_CACHE:
    _ATTRIBUTES |= dict.fromkeys(["DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer"], _BY_NAME)


def attribute_of(kind: type) -> str | None:
    """In which that class of layer keeps the rows. None if it has none, or if its layout is unknown."""
    if kind in _STAND_INS:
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


def stand_in(layer: Any, kind: type) -> type:
    """Gives an empty layer of that class the attributes of a stand-in, and returns the class that it must take."""
    vars(layer).update(_stands_in_for=kind, compressed_states={}, compression_tails={})
    return NativeSlidingIndexedLayer if layer.is_sliding else NativeIndexedLayer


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
    attribute = "compressed_kv" if kind.__name__ in _OLD_COMPRESSED and _is_stock(kind) else attribute_of(kind)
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
