"""The KV cache manager: it allocates, forks, snapshots and frees all that the layers keep of the engine's sequences.

Native layers keep their keys and values in blocks, and a family's recurrent layers keep their states in a slot. Other
layers that run as modules write to a stock transformers cache, of which each sequence has its own.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig

from ktransformers.kernels.devices import CPU
from ktransformers.runtime.kv_cache import adapter, indexed, states
from ktransformers.runtime.kv_cache.blocks import NO_BLOCK, BlockPool, BlockTable, StatePool, block_pools
from ktransformers.runtime.kv_cache.spec import CacheId, CacheSpec, Capacity, Group

_FULL = (CPU, 0)  # this group always exists, if only to count the tokens


@dataclass(eq=False)
class SequenceCache:
    block_tables: dict[Group, BlockTable]
    state_slot: int | None = None
    stock: Any = None  # for the layers that run as modules
    states: Mapping[CacheId, torch.Tensor] = field(default_factory=dict)  # of all slots
    past_slots: dict[int, int] = field(default_factory=dict)  # its states at some earlier lengths, during a step
    retired_rows: dict[int, dict[str, torch.Tensor]] = field(default_factory=dict)  # what is left of `changing` layers

    @property
    def full_table(self) -> BlockTable:
        """All groups without a window take and share their blocks alike, so this one stands for them."""
        return self.block_tables[_FULL]

    @property
    def sliding_tables(self) -> list[BlockTable]:
        return [table for table in self.block_tables.values() if table.pool.window]

    def last_resumable(self, length: int) -> int:
        """That length if its sliding windows are whole there, or else the last block boundary at which they are."""
        while (shorter := min((_before_hole(table, length) for table in self.sliding_tables), default=length)) < length:
            length = shorter
        return length


@dataclass(frozen=True)
class StockLayers:
    """What the layers that run as modules keep in a stock cache."""

    config: PreTrainedConfig | None = None  # to make a cache from. Without it, the model makes its own.
    growing: list[int] = field(default_factory=list)  # the layers that add a row for each token
    changing: list[int] = field(default_factory=list)  # those that cannot be cut back, and so need snapshots


@dataclass(frozen=True, eq=False)
class _FirstRows:
    """In a snapshot of a stock layer, stands for the start of a tensor that only grows, which the sequence keeps."""

    name: str
    count: int


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What a sequence overwrites as it goes on, at one of its lengths."""

    states: dict[CacheId, torch.Tensor]
    stock_layers: dict[int, tuple[Any, list[_FirstRows]]]
    bytes: int


class KVCacheManager:
    def __init__(
        self,
        specs: Mapping[int, CacheSpec],
        capacity: Capacity,
        stock: StockLayers,
        gpu_pools: Mapping[Group, BlockPool],
    ) -> None:
        """A GPU's blocks come from `gpu_pools`, which the model has allocated already."""
        paged = {(layer, n): each for layer, spec in specs.items() for n, each in enumerate(spec.paged)}
        fixed = {(layer, n): each for layer, spec in specs.items() for n, each in enumerate(spec.states)}
        in_ram = {key: spec for key, spec in paged.items() if spec.device == CPU}
        self.pools = {_FULL: BlockPool(_FULL, capacity.num_blocks(0))} | block_pools(in_ram, capacity)
        for group in {spec.group for spec in paged.values()} - self.pools.keys():
            self.pools[group] = gpu_pools[group].lend(capacity.num_blocks(gpu_pools[group].window))
        self.full_pool = self.pools[_FULL]
        self.state_pool = StatePool(fixed, capacity.sequences + capacity.spare_slots)
        self.has_windows = any(pool.window for pool in self.pools.values())
        self.has_latents = any(spec.is_latent for spec in in_ram.values())
        self.needs_snapshots = bool(fixed or stock.changing)
        self._stock, self._specs = stock, specs

    def reset(self) -> None:
        """Takes everything back, whatever state the sequences are in."""
        for pool in self.pools.values():
            pool.release_all()
        self.state_pool.release_all()

    def new_sequence(self) -> SequenceCache:
        return self._open({group: BlockTable(pool) for group, pool in self.pools.items()}, 0, None)

    def fork(self, source: SequenceCache, length: int, snapshot: Snapshot | None) -> SequenceCache:
        """A sequence that goes on from the first tokens of `source`. The snapshot must be from that length."""
        if self.needs_snapshots and snapshot is None:
            raise ValueError(f"a recurrent state cannot go back to {length} tokens without a snapshot")
        if source.last_resumable(length) != length:
            raise ValueError(f"the sliding window before token {length} has been freed")
        tables = {group: table.fork(length) for group, table in source.block_tables.items()}
        sequence = self._open(tables, length, snapshot)
        for index in self._stock.growing:
            layer = source.stock.layers[index]
            sequence.stock.update(layer.keys[..., :length, :], layer.values[..., :length, :], index)
            for name, rows in indexed.all_rows(layer, type(layer)).items():
                indexed.set_rows(sequence.stock.layers[index], type(layer), name, rows[:, :length].clone())
        for index, (layer, starts) in snapshot.stock_layers.items() if snapshot else ():
            grown = _growing_tensors(source, index)
            rows_of = {id(start): grown[start.name][..., : start.count, :].clone() for start in starts}
            sequence.stock.layers[index] = _copy(layer, rows_of)
        return sequence

    def allocate(self, sequence: SequenceCache, start: int, stop: int) -> None:
        """Room for those tokens in the groups without a window. A sliding table gets its blocks step by step."""
        for table in sequence.block_tables.values():
            if not table.pool.window:
                table.allocate(start, stop)

    @property
    def spare_slots(self) -> int:
        """For `keep_past`. Only native layers can fill them."""
        return len(self.state_pool.free) if self._stock.config is None and self.state_pool.states else 0

    def keep_past(self, sequence: SequenceCache, lengths: Sequence[int]) -> dict[int, int]:
        """The `past_slots` of its next batch entry, to keep its states at those lengths.

        It gives up those that it kept before, as `roll_back` and `take_past` do.
        """
        self._release_past(sequence)
        if len(lengths) > self.spare_slots:
            raise ValueError(f"the cache has room for {self.spare_slots} past states, and not for {len(lengths)}")
        sequence.past_slots = {length: self.state_pool.free.pop() for length in lengths}
        return sequence.past_slots

    def roll_back(self, sequence: SequenceCache, length: int) -> None:
        """To one of the lengths that were kept. Nothing is copied."""
        past = sequence.past_slots
        if sequence.state_slot is None or length not in past:
            raise ValueError(
                f"a recurrent state cannot go back to {length} tokens, as it was kept only at {list(past)}"
            )
        sequence.state_slot, past[length] = past[length], sequence.state_slot
        self._release_past(sequence)

    def cut_back(self, sequence: SequenceCache, length: int) -> None:
        """To the accepted tokens, after a step that has kept the states from before each token of a draft."""
        for table in sequence.block_tables.values():
            table.truncate(length)
        if length in sequence.past_slots:
            self.roll_back(sequence, length)
        self._release_past(sequence)

    def take_past(self, sequence: SequenceCache) -> dict[int, Snapshot]:
        """The states that were kept, by length."""
        snapshots = {length: self.snapshot_past(sequence, length) for length in sequence.past_slots}
        self._release_past(sequence)
        return snapshots

    def snapshot_past(self, sequence: SequenceCache, length: int) -> Snapshot:
        saved = self.state_pool.save(sequence.past_slots[length])
        return Snapshot(saved, {}, adapter.held_bytes(saved))

    def snapshot(self, sequence: SequenceCache) -> Snapshot:
        saved = {} if sequence.state_slot is None else self.state_pool.save(sequence.state_slot)
        layers = {index: _without_growing_tensors(sequence.stock.layers[index]) for index in self._stock.changing}
        return Snapshot(saved, layers, adapter.held_bytes([saved, layers]))

    def retire(self, sequence: SequenceCache, length: int) -> None:
        """It can only be forked from now on, and keeps just the blocks up to that length. Its states are freed."""
        for table in sequence.block_tables.values():
            table.truncate(length)
        if sequence.state_slot is not None:
            self._release_past(sequence)
            self.state_pool.free.append(sequence.state_slot)
            sequence.state_slot = None
        for index in self._stock.changing:
            sequence.retired_rows[index] = _growing_tensors(sequence, index)
            sequence.stock.layers[index] = None

    def _release_past(self, sequence: SequenceCache) -> None:
        self.state_pool.free += sequence.past_slots.values()
        sequence.past_slots = {}

    def _open(self, tables: dict[Group, BlockTable], length: int, snapshot: Snapshot | None) -> SequenceCache:
        config, pooled = self._stock.config, self.state_pool.states
        sequence = SequenceCache(tables, stock=None if config is None else DynamicCache(config=config), states=pooled)
        if pooled:
            slot = sequence.state_slot = self.state_pool.take(snapshot.states if snapshot else {})
            for layer, spec in self._specs.items() if sequence.stock is not None else ():
                if states.can_bind(spec):
                    own = [pooled[layer, number][slot : slot + 1] for number in range(len(spec.states))]
                    states.bind(sequence.stock.layers[layer], spec.states, own, length)
        return sequence


def _before_hole(table: BlockTable, length: int) -> int:
    """That length, or else the end of the last block before the first hole in its window."""
    window = table.span(table.window_start(length), length)
    if NO_BLOCK not in (blocks := table.blocks[window]):
        return length
    hole = window.start + blocks.index(NO_BLOCK)
    return (
        next((index for index in range(hole, 0, -1) if table.blocks[index - 1] != NO_BLOCK), 0) * table.pool.block_size
    )


def _growing_tensors(sequence: SequenceCache, index: int) -> dict[str, torch.Tensor]:
    layer = sequence.stock.layers[index]
    return sequence.retired_rows[index] if layer is None else adapter.growing_tensors(layer)


def _without_growing_tensors(layer: Any) -> tuple[Any, list[_FirstRows]]:
    """A copy of a stock layer, and what it has in their place."""
    tensors = adapter.growing_tensors(layer).items()
    starts = {id(tensor): _FirstRows(name, tensor.shape[-2]) for name, tensor in tensors}
    return _copy(layer, starts), list(starts.values())


def _copy(layer: Any, replacements: dict[int, Any]) -> Any:
    """They go by `id`. A plain deep copy of a view would take all that it is a view of."""
    clones = {id(tensor): tensor.clone() for tensor in adapter.held_tensors(layer) if id(tensor) not in replacements}
    return copy.deepcopy(layer, clones | replacements)
