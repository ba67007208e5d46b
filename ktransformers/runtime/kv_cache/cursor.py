"""A stock cache, while `generate` decodes into it.

Steps write to the cache's memory, perhaps beyond the cursor. Its layers learn of the new tokens only from `publish` or
`close`, so a token costs nothing for each layer.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from transformers import Cache

from ktransformers.kernels.devices import CPU
from ktransformers.runtime.kv_cache import adapter, states
from ktransformers.runtime.kv_cache.blocks import BlockPool, allocate
from ktransformers.runtime.kv_cache.manager import SequenceCache
from ktransformers.runtime.kv_cache.spec import (
    MAX_DECODE_TOKENS,
    MAX_RUNNING,
    SPARE_SLOTS,
    CacheId,
    CacheSpec,
    Group,
    PagedSpec,
)

_PAST_BYTES = 256 << 20  # of recurrent states to go back to, if more than one fits
_GPU_PAST = MAX_RUNNING + SPARE_SLOTS - 3  # the plan's slots, but for its own and the cache's before and after


class CacheCursor:
    def __init__(
        self,
        cache: Cache,
        specs: Mapping[int, CacheSpec],
        specs_by_group: Mapping[Group, Mapping[CacheId, PagedSpec]],
        padding: Sequence[int],
        gpu_pools: Mapping[Group, BlockPool],
        turn: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """It uses those pools only inside a `turn`. With them, it takes a single sequence."""
        self._gpu_pools, self._turn = gpu_pools, turn
        self.length = self._limit = adapter.length_of(cache, specs)  # the caller moves it, over tokens that are written
        self._cache, self._specs_by_group, self._padding = cache, specs_by_group, padding
        layer_states = {index: spec.states for index, spec in specs.items() if spec.states}
        self._states = states.Slots(cache, layer_states, len(padding), self.length, 0).states
        self._layer_states = layer_states
        self._published = states.put(cache, layer_states, self._states, self.length)  # as the layers hold them
        self._slot_bytes = sum(each.slot_bytes for spec in specs.values() for each in spec.states)
        self._slots: dict[int, int] = {}  # by length, once a single sequence has slots to spare
        self.sequences: list[SequenceCache] = []
        self.prepare(1)

    @property
    def most_past(self) -> int | None:
        """How many of a step's tokens can be taken back. None for any number."""
        if not self._slot_bytes:
            return None
        most = min(max(1, _PAST_BYTES // self._slot_bytes), MAX_DECODE_TOKENS)
        return most if all(state.device == CPU for state in self._states.values()) else min(most, _GPU_PAST)

    def has_room(self, new: int) -> bool:
        """For a step of so many tokens. If not, `prepare` moves the memory, and frees what nobody else holds."""
        return self.length + new <= self._limit and not self._needs_slots(new)

    def prepare(self, new: int) -> dict[int, int]:
        """For a step of so many tokens, after any of which the cursor may come to rest. Returns its `past_slots`."""
        length = self.length
        if not self.has_room(new):
            if self._needs_slots(new):
                self._add_slots()
            self._reserve(new)
        if not self._slots:
            return {}
        own = self.sequences[0].state_slot = self._slots[length]
        past = {length + 1 + number: number + (number >= own) for number in range(new - 1)}
        self._slots = past | {length + new: own}
        return past

    def publish(self) -> None:
        """Makes the layers hold the tokens up to the cursor, and leaves what is written beyond it."""
        try:
            self._extend()
        except KeyboardInterrupt:  # layers of uneven lengths could not be cut back
            self._extend()
            raise
        current = self._states
        if self._slots:
            slot = self._slots[self.length]
            current = {key: state[slot : slot + 1] for key, state in current.items()}
        self._published = states.put(self._cache, self._layer_states, current, self.length)

    def is_as_published(self) -> bool:
        """If not, somebody has used the cache since. Its layers then say what it holds, and the cursor is void."""
        tables = self.sequences[0].block_tables
        return states.are_in(self._cache, self._layer_states, self._published) and all(
            adapter.is_untouched(self._cache, specs, tables[group].pool, self.length)
            for group, specs in self._specs_by_group.items()
        )

    def close(self) -> None:
        self.publish()
        with self._turn():
            for specs in self._specs_by_group.values():
                adapter.commit(self._cache, specs, self.length)
        self.free_slots()

    def free_slots(self) -> None:
        """A layer that holds a view of its slot would keep all of them alive. This ends a void cursor too."""
        if self._slots:
            states.unshare(self._cache, self._layer_states, self._published)

    def _extend(self) -> None:
        for specs in self._specs_by_group.values():
            adapter.extend(self._cache, specs, self.length)

    def _needs_slots(self, new: int) -> bool:
        return new > 1 and bool(self._states) and not self._slots

    def _reserve(self, new: int) -> None:
        if self.sequences:
            self.publish()
        self.sequences = [SequenceCache({}, row, states=self._states) for row in range(len(self._padding))]
        limits = []
        for group, specs in self._specs_by_group.items():
            pool = self._gpu_pools.get(group)
            with self._turn():
                tables = adapter.reserve(self._cache, specs, self._padding, self.length, new, pool)
            limits.append(tables[0].origin + len(tables[0].blocks) * tables[0].pool.block_size)
            for sequence, table in zip(self.sequences, tables, strict=True):
                sequence.block_tables[group] = table
        self._limit = min(limits, default=torch.iinfo(torch.int32).max)

    def _add_slots(self) -> None:
        assert self.most_past is not None
        pooled: dict[CacheId, torch.Tensor] = {}
        for key, state in self._states.items():
            pooled[key] = allocate((1 + self.most_past, *state.shape[1:]), state.dtype, state.device)
            pooled[key][:1] = state
        self._states, self._slots = pooled, {self.length: 0}
