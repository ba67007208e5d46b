"""What the layers that run as modules hold of a sequence: a stock cache, and snapshots of what cannot be cut back."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from ktransformers.engine.caches import can_resume
from ktransformers.operators._stack import angles
from ktransformers.operators._stack.cache import LazyLayer, is_plain
from ktransformers.operators._stack.pages import Feed
from ktransformers.operators._stack.ragged import SerialModel


@dataclass(frozen=True, eq=False)
class Snapshot:
    layers: dict[int, Any]
    bytes: int


class States:
    """Runs a few tokens, to see what the layers keep."""

    def __init__(self, model: PreTrainedModel, runner: SerialModel) -> None:
        self._config = model.config
        self.exist = len(runner.paged_layers) < self._config.get_text_config().num_hidden_layers
        self._makes_caches = self.exist and can_resume(model)  # or else the model does
        # If not, a prompt is read whole, and nothing is reused.
        self.can_resume = can_resume(model) and all(map(angles.are_fixed, _rotaries(model)))

        runner.open_pages(1)
        _, [cache] = runner.forward([Feed([0, 0], 0, [0], self.new_cache())])
        before = _bytes(cache)
        logits, [cache] = runner.forward([Feed([0], 2, [0], cache)])
        self.token_bytes = _bytes(cache) - before
        self.vocabulary = logits.shape[-1]

        layers = enumerate(cache.layers if self.exist and self.can_resume else ())
        used = {index: layer for index, layer in layers if index not in runner.paged_layers and _bytes(layer)}
        self._growing = [index for index, layer in used.items() if is_plain(layer) and layer.get_seq_length() == 3]
        self._changing = [index for index in used if index not in self._growing]
        self.need_snapshots = bool(self._changing)

    def new_cache(self) -> Any:
        return DynamicCache(config=self._config) if self._makes_caches else None

    def resume(self, source: Any, length: int, snapshot: Snapshot | None) -> Any:
        """A cache of its own with the first tokens of `source`. The snapshot is from that length."""
        cache = self.new_cache()
        for index in self._growing:
            layer = source.layers[index]
            cache.update(layer.keys[..., :length, :], layer.values[..., :length, :], index)
        for index, layer in snapshot.layers.items() if snapshot else ():
            cache.layers[index] = _copy(layer)
        return cache

    def snapshot(self, cache: Any) -> Snapshot:
        layers = {index: _copy(cache.layers[index]) for index in self._changing}
        return Snapshot(layers, _bytes(layers))

    def put_to_rest(self, cache: Any) -> None:
        """Frees what only a snapshot can bring back."""
        for index in self._changing:
            cache.layers[index] = None


def _rotaries(model: PreTrainedModel) -> list[Any]:
    return [module for module in model.modules() if isinstance(vars(module).get("rope_type"), str)]


def _copy(layer: Any) -> Any:
    """A plain deep copy of a view would take all that it is a view of."""
    return copy.deepcopy(layer, {id(tensor): tensor.clone() for tensor in _tensors(layer)})


def _bytes(holder: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors(holder))


def _tensors(holder: Any) -> Iterator[torch.Tensor]:
    if isinstance(holder, torch.Tensor):
        yield holder
    elif isinstance(holder, LazyLayer):
        yield from (holder.keys, holder.values)
    elif isinstance(holder, dict | list | tuple):
        for item in holder.values() if isinstance(holder, dict) else holder:
            yield from _tensors(item)
    elif hasattr(holder, "__dict__") and not callable(holder):
        yield from _tensors([value for name, value in vars(holder).items() if not name.startswith("_")])
