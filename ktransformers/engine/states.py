"""What the layers that run as modules hold of a sequence: a stock cache, and snapshots of what cannot be cut back."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from ktransformers.engine.caches import STATE_IN_MODULES, can_resume, longest_chunked, unservable
from ktransformers.errors import KTransformersError, first_line
from ktransformers.runtime.kv_cache.adapter import LazyLayer, is_plain
from ktransformers.runtime.kv_cache.manager import Feed
from ktransformers.runtime.ragged import SerialModel

_PROMPT, _NEXT, _OTHER_PROMPT = [3, 4], [5], [3, 6]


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
        self.longest_chunked = longest_chunked(model)

        runner.open_pages(2)
        _, cache = self._try(runner, Feed(_PROMPT, 0, [0], self.new_cache()))
        before = _bytes(cache)
        logits, cache = self._try(runner, Feed(_NEXT, len(_PROMPT), [0], cache))
        self.token_bytes = _bytes(cache) - before
        self.fixed_bytes = max(0, before - len(_PROMPT) * self.token_bytes)  # of a sequence of any length
        self.vocabulary = logits.shape[-1]
        other = self._check_isolation(runner, logits) if self.exist else None
        if self._makes_caches and _sees_ahead(cache, other):
            self.longest_chunked = 0
        self.longest_reused = 0 if self._makes_caches and self._has_extras(cache) else self.longest_chunked

        layers = enumerate(cache.layers if self.exist and self.longest_reused else ())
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

    def _try(self, runner: SerialModel, feed: Feed) -> tuple[torch.Tensor, Any]:
        try:
            logits, [cache] = runner.forward([feed])
        except KTransformersError:
            raise
        except Exception as error:  # any model's own code
            raise unservable(
                self._config, f"a trial pass raised {type(error).__name__}: {first_line(error)}"
            ) from error
        if self.exist and cache is None:
            raise unservable(self._config, "it returns no cache")
        return logits, cache

    def _check_isolation(self, runner: SerialModel, alone: torch.Tensor) -> Any:
        """The same tokens again, with another sequence's pass between them. Returns that one's cache."""
        _, cache = self._try(runner, Feed(_PROMPT, 0, [0], self.new_cache()))
        _, other = self._try(runner, Feed(_OTHER_PROMPT, 0, [1], self.new_cache()))
        interrupted, _ = self._try(runner, Feed(_NEXT, len(_PROMPT), [0], cache))
        if _differ(interrupted, alone):
            raise unservable(self._config, STATE_IN_MODULES)
        return other

    def _has_extras(self, cache: Any) -> bool:
        """Whether the model has added layers or tensors of its own, which `resume` would lose."""
        return len(cache.layers) != len(self.new_cache().layers) or _bytes(cache) > _bytes(cache.layers)


def _sees_ahead(first: Any, second: Any) -> bool:
    """From the caches of two sequences that have only their first token in common."""
    pairs = zip(first.layers, second.layers, strict=True)
    keys = [(one.keys, other.keys) for one, other in pairs if is_plain(one) and _bytes(one)]
    return any(_differ(one[..., :1, :], other[..., :1, :]) for one, other in keys)


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    tolerance = 1e-4 if first.is_cpu else 0.25  # a GPU's sums may come in another order, in bf16
    return not torch.allclose(first, second, rtol=tolerance / 10, atol=tolerance)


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
