"""Recurrent states inside a stock `DynamicCache`.

Native steps work in the stock layer's own tensors, with each row of the batch as a slot. So beam search, copies and
layers that run as modules need no support here.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from ktransformers.errors import InputError, KTransformersError
from ktransformers.runtime.kv_cache.spec import CacheId, StateSpec

LayerStates = Mapping[int, Sequence[StateSpec]]  # the convolution's, and perhaps a recurrent one

# A stock layer with only a convolution records all of a prompt, so drafts may grow without asking. This is their limit.
_CONV_ONLY_PAST = 256


class RecordingLayer(LinearAttentionLayer):  # type: ignore[misc]
    """One that records its past. The stock `crop` would go back further than that, and leave a wrong state."""

    def crop(self, tokens_to_remove: int) -> None:
        kept = max(0, self.conv_states[0].shape[-1] - self.conv_kernel_size[0])
        if self.is_recurrent_states_initialized[0]:
            kept = min(kept, len(_history(self)))
        if self.record_past and -tokens_to_remove > kept:
            raise InputError(
                f"the cache cannot go back {-int(tokens_to_remove)} tokens, since its recurrent layers have kept their "
                f"states for {kept}. Ask for more with activate_past_recording(recurrent_states_to_keep=...), which "
                "needs a recent transformers, before the call that adds the tokens. Layers before the first recurrent "
                "one have been cropped already, so if the model has any, start with an empty cache."
            )
        super().crop(tokens_to_remove)


class Slots:
    """The states of some layers, for one call that adds `new` tokens to each sequence of a cache, or of none."""

    def __init__(self, cache: Cache | None, specs: LayerStates, sequences: int, cached: int, new: int) -> None:
        self._layers = {index: LinearAttentionLayer() if cache is None else cache.layers[index] for index in specs}
        self._sequences, self._new, self._length = sequences, new, cached + new
        self._num_past = max((_states_to_keep(layer, specs[i], new) for i, layer in self._layers.items()), default=0)
        self.states: dict[CacheId, torch.Tensor] = {}
        for index, layer in self._layers.items():
            _check_length(layer, cached)
            for number, spec in enumerate(specs[index]):
                self.states[index, number] = self._slots_of(layer, number, spec)

    def past_slots(self, sequence: int) -> dict[int, int]:
        """For its last tokens. The sequence's own slot is its row of the batch."""
        tokens = range(self._length - self._num_past, self._length)
        return {token: self._sequences * number + sequence for number, token in enumerate(tokens, 1)}

    def commit(self) -> None:
        """Leaves the layers as their stock modules would have."""
        for index, layer in self._layers.items():
            if self._num_past:
                self._record(layer, self.states[index, 0], self.states.get((index, 1)))
            layer.has_previous_state[0] = True
            if (length := _length(layer)) is not None:
                length.add_(self._new)

    def _slots_of(self, layer: Any, number: int, spec: StateSpec) -> torch.Tensor:
        held, shape = _held(layer, number), (self._sequences, *spec.shape)
        if held[0] is None or not layer.has_previous_state[0]:
            _initialize(layer, number, torch.zeros(shape, dtype=spec.dtype, device=spec.device))
        state = held[0]
        if number == 0 and state.ndim == 3 and layer.conv_kernel_size[0] == shape[-1] != state.shape[-1]:
            state = functional.pad(state, (shape[-1] - state.shape[-1], 0))  # a recording has any number of inputs
        if state.shape != shape:
            raise InputError(
                f"the cache is from another model or batch: it holds a state of {list(state.shape)}, "
                f"where {list(shape)} would fit."
            )
        if self._num_past:
            slots = torch.zeros((len(state) * (1 + self._num_past), *spec.shape), dtype=spec.dtype, device=spec.device)
            slots[: len(state)] = state
            return slots
        held[0] = state.to(spec.device, spec.dtype).contiguous()
        return held[0]

    def _record(self, layer: Any, conv: torch.Tensor, recurrent: torch.Tensor | None) -> None:
        """A stock recording is all the convolution's inputs, and the recurrent state from before each token."""
        now, *past = conv.split(self._sequences)
        is_unbroken = self._num_past == self._new
        before = past[0]
        if is_unbroken and layer.conv_states[0].shape[-1] > before.shape[-1]:
            before = layer.conv_states[0].to(before)
        layer.conv_states[0] = torch.cat([before, *(each[..., -1:] for each in (*past[1:], now))], dim=-1)
        if recurrent is not None:
            layer.recurrent_states[0], *past = recurrent.split(self._sequences)
            history = _history(layer)
            history[:] = [*history, *past] if is_unbroken else past
        if layer.record_past:
            layer.__class__ = RecordingLayer


def can_adapt(layer: Any) -> bool:
    return type(layer) in (LinearAttentionLayer, RecordingLayer) and layer.number_of_states == 1


def bind(layer: Any, states: Sequence[torch.Tensor], length: int) -> None:
    """Makes a stock layer keep its states in these tensors. Its module updates them in place."""
    for number, state in enumerate(states):
        _initialize(layer, number, state)
    layer.has_previous_state[0] = length > 0
    if (counted := _length(layer)) is not None:
        counted.fill_(length)


def put(cache: Cache, states: Mapping[CacheId, torch.Tensor], length: int) -> None:
    """Gives other states to layers that have some already."""
    for (index, number), state in states.items():
        layer = cache.layers[index]
        _held(layer, number)[0] = state
        if number == 0 and (counted := _length(layer)) is not None:
            counted.fill_(length)


def unshare(cache: Cache, states: Mapping[CacheId, torch.Tensor]) -> None:
    """Gives a copy to each layer that still holds one of these."""
    for (index, number), state in states.items():
        if (held := _held(cache.layers[index], number))[0] is state:
            held[0] = state.clone()


def are_in(cache: Cache, states: Mapping[CacheId, torch.Tensor]) -> bool:
    """Whether the layers are as `put` left them."""
    layers = cache.layers
    return all(
        _held(layer := layers[index], number)[0] is state and layer.has_previous_state[0] and not layer.record_past
        for (index, number), state in states.items()
    )


def _held(layer: Any, number: int) -> dict[int, Any]:
    return layer.recurrent_states if number else layer.conv_states


def _initialize(layer: Any, number: int, state: torch.Tensor) -> None:
    name, length = "recurrent_states" if number else "conv_states", _length(layer)
    layer.lazy_initialization(**{name: state})
    getattr(layer, name)[0] = state
    if length is not None:
        layer.cumulative_length_linear = length  # that has moved it to the GPU, where each reading would wait


def _check_length(layer: Any, cached: int) -> None:
    length = _length(layer)
    if layer.has_previous_state[0] != (cached > 0) or (length is not None and length.is_cpu and int(length) != cached):
        raise KTransformersError(
            f"the cache holds {cached} tokens, but its recurrent states are of another number. "
            "It is another model's, or was only partly reset or cropped, or a call with it failed. Use a new one."
        )


def _states_to_keep(layer: Any, specs: Sequence[StateSpec], new: int) -> int:
    if not layer.record_past:
        return 0
    unasked = _CONV_ONLY_PAST if len(specs) == 1 else 1  # a stock layer always keeps the state from before a call
    return min(new, max(unasked, getattr(layer, "recurrent_states_to_keep", 0)))


# Older versions of transformers have neither of these.
def _length(layer: Any) -> torch.Tensor | None:
    return getattr(layer, "cumulative_length_linear", None)


def _history(layer: Any) -> list[torch.Tensor]:
    return getattr(layer, "recurrent_states_history", {0: []})[0]
