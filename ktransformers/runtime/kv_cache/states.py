"""States of fixed size inside a stock `DynamicCache`.

Native steps work in the stock layer's own tensors, with each row of the batch as a slot. So beam search, copies and
layers that run as modules need no support here. Only token ids are copied, which the stock layer has as integers.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from ktransformers.errors import InputError, KTransformersError
from ktransformers.kernels.devices import compute_dtype
from ktransformers.runtime.kv_cache import indexed
from ktransformers.runtime.kv_cache.spec import CacheId, CacheSpec, StateSpec

LayerStates = Mapping[int, Sequence[StateSpec]]  # a layer has either tails, or the kinds of a `LinearAttentionLayer`

# A stock layer without a recurrent state records all of a prompt, so drafts may grow without asking. These limit them.
_UNASKED_PAST = 256
_UNASKED_BYTES = 1 << 29


class _PastTail(NamedTuple):
    """The tail from before one token, as an item of the stock layer's `compression_history`.

    With these sizes and counts, the stock `crop` takes that token for a call, and restores the tail as it is.
    """

    group_size: int  # 1
    counts: torch.Tensor  # [sequences, 2] zeros
    groups: torch.Tensor  # [sequences, 1, *the tail's shape]


class RecordingLayer(LinearAttentionLayer):  # type: ignore[misc]
    """One that records its past. The stock `crop` would go back further than that, and leave a wrong state."""

    def crop(self, tokens_to_remove: int) -> None:
        kept = max(0, self.conv_states[0].shape[-1] - self.conv_kernel_size[0])
        if self.is_recurrent_states_initialized[0]:
            kept = min(kept, len(vars(self).get("recurrent_states_history", {0: []})[0]))
        if self.record_past and -tokens_to_remove > kept:
            raise InputError(
                f"the cache cannot go back {-int(tokens_to_remove)} tokens, since its recurrent layers have kept their "
                f"states for {kept}. Ask for more with activate_past_recording(recurrent_states_to_keep=...), which "
                "needs a recent transformers, before the call that adds the tokens. Layers before the first recurrent "
                "one have been cropped already, so if the model has any, start with an empty cache."
            )
        super().crop(tokens_to_remove)


class Slots:
    """The states of some layers, for one call that adds `new` tokens to each sequence of a cache, or of none.

    Layers with tails must have been through `adapter.reserve`.
    """

    def __init__(self, cache: Cache | None, specs: LayerStates, sequences: int, cached: int, new: int) -> None:
        self._specs, self._layers = specs, {} if cache is None else {index: cache.layers[index] for index in specs}
        self._sequences, self._new, self._length = sequences, new, cached + new
        self._num_past = min(new, _states_to_keep(self._layers, specs, sequences))
        self.states: dict[CacheId, torch.Tensor] = {}
        for index, own in specs.items():
            layer = self._layers.get(index)
            if layer is not None and (length := _length(layer)) is not None and length.is_cpu:
                _require_agreement(length.item() == cached, cached)
            for number, spec in enumerate(own):
                slots = self._zeros(spec, 1) if layer is None else self._slots_of(layer, spec, cached)
                self.states[index, number] = slots

    def past_slots(self, sequence: int) -> dict[int, int]:
        """For its last tokens. The sequence's own slot is its row of the batch."""
        tokens = range(self._length - self._num_past, self._length)
        return {token: self._sequences * number + sequence for number, token in enumerate(tokens, 1)}

    def commit(self) -> None:
        """Leaves the layers as their stock modules would have."""
        for index, layer in self._layers.items():
            specs = self._specs[index]
            for number, spec in enumerate(specs):
                if self._num_past:
                    self._record(layer, spec, self.states[index, number])
                elif spec.kind == "ids":
                    layer.conv_states[spec.key] = _as_stock(layer, spec, self.states[index, number])
                if spec.kind != "tail":
                    layer.has_previous_state[spec.key] = True
            if (length := _length(layer)) is not None:
                length.add_(self._new)
            if self._num_past and specs[0].kind != "tail" and layer.record_past:
                layer.__class__ = RecordingLayer

    def _zeros(self, spec: StateSpec, slots: int) -> torch.Tensor:
        """So many for each sequence."""
        return torch.zeros((slots * self._sequences, *spec.shape), dtype=spec.dtype, device=spec.device)

    def _slots_of(self, layer: Any, spec: StateSpec, cached: int) -> torch.Tensor:
        held, shape = _held(layer, spec), (self._sequences, *spec.shape)
        has_previous = (spec.key in held and cached > 0) if spec.kind == "tail" else layer.has_previous_state[spec.key]
        _require_agreement(has_previous == (cached > 0), cached)
        if not cached:
            _initialize(layer, spec, self._zeros(spec, 1))
        state = held[spec.key]
        if state.shape != shape:
            is_recording = spec.kind in ("conv", "ids") and layer.conv_kernel_size[spec.key] == shape[-1]
            if not is_recording or state.shape[:-1] != shape[:-1]:
                raise InputError(
                    f"the cache is from another model or batch: it holds a state of {list(state.shape)}, "
                    f"where {list(shape)} would fit."
                )
            state = functional.pad(state, (shape[-1] - state.shape[-1], 0))  # it has any number of inputs
        if self._num_past:
            slots = self._zeros(spec, 1 + self._num_past)
            slots[: len(state)] = state
            return slots
        if state.dtype is spec.dtype and state.device == spec.device and state.is_contiguous():
            return state
        state = state.to(spec.device, spec.dtype).contiguous()
        if spec.kind != "ids":
            held[spec.key] = state
        return state

    def _record(self, layer: Any, spec: StateSpec, slots: torch.Tensor) -> None:
        """A stock recording is all of a convolution's inputs, or any other state from before each token."""
        held, is_unbroken = _held(layer, spec), self._num_past == self._new
        now, *past = _as_stock(layer, spec, slots).split(self._sequences)
        if spec.kind in ("conv", "ids"):
            before = past[0]
            if is_unbroken and held[spec.key].shape[-1] > before.shape[-1]:
                before = held[spec.key].to(before)
            held[spec.key] = torch.cat([before, *(each[..., -1:] for each in (*past[1:], now))], dim=-1)
            return
        held[spec.key], history = now, _history(layer, spec)
        if spec.kind == "tail":
            counts = torch.zeros((self._sequences, 2), dtype=torch.long, device=spec.device)
            past = [_PastTail(1, counts, each[:, None].to(compute_dtype(spec.device))) for each in past]
        history[:] = [*history, *past] if is_unbroken else past


def can_adapt(layer: Any, specs: Sequence[StateSpec]) -> bool:
    """For a layer without keys and values."""
    return type(layer) in (LinearAttentionLayer, RecordingLayer) and all(
        spec.key in layer.conv_states for spec in specs
    )


def can_bind(spec: CacheSpec) -> bool:
    """Whether all that the layer's module keeps can lie in a slot."""
    return bool(spec.states) and not spec.paged and all(each.kind in ("conv", "recurrent") for each in spec.states)


def bind(layer: Any, specs: Sequence[StateSpec], states: Sequence[torch.Tensor], length: int) -> None:
    """Makes a stock layer keep its states in these tensors. Its module updates them in place."""
    for spec, state in zip(specs, states, strict=True):
        _initialize(layer, spec, state)
        layer.has_previous_state[spec.key] = length > 0
    if (counted := _length(layer)) is not None:
        counted.fill_(length)


def put(
    cache: Cache, specs: LayerStates, states: Mapping[CacheId, torch.Tensor], length: int
) -> dict[CacheId, torch.Tensor]:
    """Gives other states to layers that have some already. Returns them as the layers hold them."""
    given = {}
    for key, state in states.items():
        layer, spec = cache.layers[key[0]], specs[key[0]][key[1]]
        given[key] = _held(layer, spec)[spec.key] = _as_stock(layer, spec, state)
        if key[1] == 0 and (counted := _length(layer)) is not None:
            counted.fill_(length)
    return given


def unshare(cache: Cache, specs: LayerStates, states: Mapping[CacheId, torch.Tensor]) -> None:
    """Gives a copy to each layer that still holds one of these."""
    for (index, number), state in states.items():
        spec = specs[index][number]
        if (held := _held(cache.layers[index], spec)).get(spec.key) is state:
            held[spec.key] = state.clone()


def are_in(cache: Cache, specs: LayerStates, states: Mapping[CacheId, torch.Tensor]) -> bool:
    """Whether the layers are as `put` left them."""
    for (index, number), state in states.items():
        layer, spec = cache.layers[index], specs[index][number]
        if _held(layer, spec).get(spec.key) is not state or vars(layer).get("record_past"):
            return False
        if spec.kind != "tail" and not layer.has_previous_state[spec.key]:
            return False
    return True


def roll_back_tails(layer: Any, tokens: int) -> bool:
    """What the stock `crop` does with a layer's tails, if it has any. False if native steps have not recorded them."""
    tails, histories = indexed.tails(layer), vars(layer).get("compression_history", {})
    if tokens:
        past = {name: histories.get(name, [])[-tokens:] for name in tails}
        if not all(len(items) == tokens and {*map(type, items)} == {_PastTail} for items in past.values()):
            return False
        tails.update({name: items[0].groups[:, 0].clone() for name, items in past.items()})
    else:  # a tail that is a view would keep the past slots alive
        tails.update({name: tail.clone() for name, tail in tails.items()})
    histories.clear()
    return True


def _held(layer: Any, spec: StateSpec) -> dict[Any, Any]:
    """The layer's states of that kind, by their keys."""
    if spec.kind == "recurrent":
        return layer.recurrent_states
    return indexed.tails(layer) if spec.kind == "tail" else layer.conv_states


def _as_stock(layer: Any, spec: StateSpec, state: torch.Tensor) -> torch.Tensor:
    return state.to(layer.device or state.device, torch.long) if spec.kind == "ids" else state


def _initialize(layer: Any, spec: StateSpec, state: torch.Tensor) -> None:
    state = _as_stock(layer, spec, state)
    if spec.kind != "tail":
        name, length = "recurrent_states" if spec.kind == "recurrent" else "conv_states", _length(layer)
        device, dtype = layer.device, layer.dtype
        layer.lazy_initialization(**{name: state}, state_idx=spec.key)
        if spec.kind == "ids":  # which do not say where the layer is
            layer.device, layer.dtype = device, dtype
        if length is not None:
            layer.cumulative_length_linear = length  # that has moved it to the GPU, where each reading would wait
    _held(layer, spec)[spec.key] = state


def _require_agreement(agrees: bool, cached: int) -> None:
    if not agrees:
        raise KTransformersError(
            f"the cache holds {cached} tokens, but its recurrent states are of another number. "
            "It is another model's, or was only partly reset or cropped, or a call with it failed. Use a new one."
        )


def _states_to_keep(layers: Mapping[int, Any], specs: LayerStates, sequences: int) -> int:
    """All the layers of a call have the same past slots."""
    recording = [layer for layer in layers.values() if getattr(layer, "record_past", False)]
    if not recording:
        return 0
    every = [spec for own in specs.values() for spec in own]
    unasked = min(_UNASKED_PAST, _UNASKED_BYTES // (sequences * sum(spec.slot_bytes for spec in every)))
    if any(spec.kind == "recurrent" for spec in every):
        unasked = 1  # a stock layer always keeps the state from before a call
    return max(1, unasked, *(getattr(layer, "recurrent_states_to_keep", 0) for layer in recording))


# Older versions of transformers have none of these.
def _length(layer: Any) -> torch.Tensor | None:
    return getattr(layer, "cumulative_length_linear", None)


def _history(layer: Any, spec: StateSpec) -> list[Any]:
    histories = vars(layer).get("compression_history" if spec.kind == "tail" else "recurrent_states_history")
    return [] if histories is None else histories[spec.key]
