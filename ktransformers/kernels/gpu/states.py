"""How the kernels of recurrent layers find each sequence's tokens and its slot of a state.

They read a state's address from a table, and do not take it as an argument. So one CUDA graph serves the engine's pool
and every stock cache, and no state is copied.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ktransformers.kernels.gpu.device import Gpu


class SequenceSlots(NamedTuple):
    """One sequence's part in a step."""

    tokens: int
    slot: int
    past_slots: Mapping[int, int] = {}  # by token, from 0: the slot for the state from before it


class State(NamedTuple):
    """One state of all sequences. Kernels take this whole."""

    location: torch.Tensor  # its address, and the bytes from one slot to the next
    spans: torch.Tensor  # [sequences, 5]: what `span_of` returns
    past_slots: torch.Tensor  # [tokens], with -1 for none


class StateTable:
    """The addresses of its own tensors are fixed, as a CUDA graph needs."""

    def __init__(self, gpu: Gpu, states: int, sequences: int, tokens: int) -> None:
        self._locations, self._spans = _Numbers(gpu, states, 2), _Numbers(gpu, sequences, 5)
        self._past_slots = _Numbers(gpu, tokens)

    def __getitem__(self, index: int) -> State:
        return State(self._locations.on_gpu[index], self._spans.on_gpu, self._past_slots.on_gpu)

    def fill(self, states: Sequence[torch.Tensor], sequences: Sequence[SequenceSlots]) -> None:
        """Each state is [slots, ...]. The sequences' tokens follow each other, and any spare rows come last."""
        locations = [number for state in states for number in (state.data_ptr(), state.stride(0) * state.itemsize)]
        spans: list[int] = []
        past_slots: list[int] = []
        for tokens, slot, past in sequences:
            start, stop = len(past_slots), len(past_slots) + tokens
            spans += start, start + min(past, default=tokens), stop, stop, slot
            past_slots += [past.get(token, -1) for token in range(tokens)]
        spans[-2] = len(self._past_slots.on_gpu)
        if not (self._locations.holds(locations) and self._spans.holds(spans) and self._past_slots.holds(past_slots)):
            _check(states, [slot for each in sequences for slot in (each.slot, *each.past_slots.values())])
            self._locations.set(locations)
            self._spans.set(spans)
            self._past_slots.set(past_slots)


class _Numbers:
    """On the GPU, and followed by zeros. Most decode steps have the numbers of the last, and so upload nothing."""

    def __init__(self, gpu: Gpu, *shape: int) -> None:
        self._gpu, self.on_gpu = gpu, torch.empty(shape, dtype=torch.int64, device=gpu.device)
        self._numbers: list[int] | None = None

    def holds(self, numbers: list[int]) -> bool:
        return numbers == self._numbers

    def set(self, numbers: list[int]) -> None:
        if self.holds(numbers):
            return
        staged = self._gpu.staging_zeros(tuple(self.on_gpu.shape), torch.int64)
        staged.numpy().reshape(-1)[: len(numbers)] = numbers
        self._numbers = None  # in case the copy is interrupted
        self.on_gpu.copy_(staged, non_blocking=True)
        self._numbers = numbers


def _check(states: Sequence[torch.Tensor], slots: Sequence[int]) -> None:
    """A stray address would kill the CUDA context."""
    for state in states:
        if not state.is_contiguous() or state.data_ptr() % math.gcd(16, state.shape[-1] * state.itemsize):
            raise ValueError("a state must be contiguous, and start at one of its rows' boundaries")
        if not 0 <= min(slots) <= max(slots) < len(state):
            raise ValueError(f"a state with {len(state)} slots does not have all of {sorted(set(slots))}")


@triton.jit
def span_of(state: tl.tuple, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Its first row, the first with a past slot, the end of its rows, the end of the spare rows, and its slot.

    A graph's spare rows get the last token's result, and no state. A spare sequence has no rows.
    """
    span = state.spans + 5 * sequence
    return tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3), tl.load(span + 4)


@triton.jit
def slot_start(state: tl.tuple, slot: tl.tensor, TYPE: tl.constexpr, ROW: tl.constexpr) -> tl.tensor:
    """`ROW` is the state's last size."""
    start = (tl.load(state.location) + slot * tl.load(state.location + 1)).to(tl.pointer_type(TYPE))
    if ROW * TYPE.primitive_bitwidth % 128 == 0:
        start = tl.multiple_of(start, 16)
    return start
