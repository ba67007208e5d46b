"""The blocks that a stock cache has in one group, and each of its layers' part of them."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch

from ktransformers.compat import storage_users
from ktransformers.kernels.devices import CPU
from ktransformers.runtime.kv_cache.blocks import NO_BLOCK, BlockPool, BlockTable
from ktransformers.runtime.kv_cache.spec import CacheId, Group, PagedSpec, blocks_for

_SPARE_TOKENS = 256  # at least so many, in a contiguous lease


@dataclass(slots=True)
class Need:
    """What a call needs of one group: room for each sequence's tokens from `start` to `stop`."""

    group: Group
    padding: Sequence[int]  # of each sequence
    start: int
    stop: int
    pool: BlockPool | None  # a GPU's, or a `ring_pool`


class Lease(ABC):
    def __init__(self, pool: BlockPool, tables: list[BlockTable], padding: Sequence[int], is_private: bool) -> None:
        """A private pool belongs to this lease, and has only the caches that are lent."""
        self.pool, self.tables, self.padding, self.is_private = pool, tables, padding, is_private
        self.loans: WeakValueDictionary[CacheId, Loan] = WeakValueDictionary()

    @abstractmethod
    def fits(self, need: Need) -> bool: ...

    @abstractmethod
    def is_mostly_past(self, start: int, stop: int) -> bool:
        """Whether a sliding window, which holds those tokens, has left most of a private pool's memory behind."""

    @abstractmethod
    def read(self, key: CacheId, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and the values, as a stock layer has them."""

    @abstractmethod
    def write(self, key: CacheId, start: int, keys: torch.Tensor, values: torch.Tensor) -> None: ...

    def take_over(self, key: CacheId, spec: PagedSpec, old: "Loan | None") -> None:
        """Makes a place for a cache, after its old place has been given up."""
        if old:
            old.lease.give_up(key)
        if self.is_private:
            self.pool.add_cache(key, spec)

    def give_up(self, key: CacheId) -> None:
        """Its memory in a private pool is freed with the last view of it."""
        if self.is_private:
            self.pool.drop_cache(key)
            del self.loans[key]

    def read_entries(self, key: CacheId, stop: int) -> Iterator[torch.Tensor]:
        """Copies of each sequence's entries that are complete before that token: [entries, width]."""
        return (rows[places] for rows, places in self._entries(key, stop))

    def write_entries(self, key: CacheId, stop: int, entries: Sequence[torch.Tensor]) -> None:
        for (rows, places), own in zip(self._entries(key, stop), entries, strict=True):
            rows[places] = own.detach().to(rows.device, rows.dtype)

    def _entries(self, key: CacheId, stop: int) -> Iterator[tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]]:
        spec = self.pool.specs[key]
        rows, size = self.pool.by_head(key)[:, 0, :, : spec.key_width], spec.tokens_per_row
        for table, first in zip(self.tables, self.padding, strict=True):
            yield rows, table.places(range(first + size - 1, stop, size), size)


class ContiguousLease(Lease):
    """A pool of a cache's own, with one large block for each sequence, so that `keys` and `values` can be views."""

    def __init__(self, need: Need) -> None:
        tokens, self._origin = need.stop - need.start, need.start
        spare = tokens if need.group[0] == CPU else tokens // 8  # RAM that is never written costs nothing
        pool = BlockPool(need.group, len(need.padding), block_size=tokens + max(spare, _SPARE_TOKENS))
        tables = [BlockTable(pool, [block], need.start) for block in range(len(need.padding))]
        super().__init__(pool, tables, need.padding, is_private=True)

    def fits(self, need: Need) -> bool:
        return (
            (None, self.pool.group, self.padding) == (need.pool, need.group, need.padding)
            and self._origin <= need.start
            and need.stop - self._origin <= self.pool.block_size
        )

    def is_mostly_past(self, start: int, stop: int) -> bool:
        return start - self._origin > 2 * (stop - start + _SPARE_TOKENS)

    def read(self, key: CacheId, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.pool.specs[key].split(self.pool.by_head(key).narrow(2, start - self._origin, stop - start))

    def write(self, key: CacheId, start: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        for view, tensor in zip(self.read(key, start, start + keys.shape[2]), (keys, values), strict=True):
            view.copy_(tensor.detach())


class PagedLease(Lease):
    """Blocks of the model's pool on a GPU, whose graphs need fixed addresses, or those of a `ring_pool`.

    A GPU's leave out a sequence's padding. On the CPU, all sequences of a batch must have the same origin.
    """

    def __init__(self, pool: BlockPool, padding: Sequence[int]) -> None:
        is_ring = pool.device == CPU
        super().__init__(pool, [BlockTable(pool, origin=0 if is_ring else each) for each in padding], padding, is_ring)
        for table in self.tables:
            weakref.finalize(self, table.truncate, 0)

    def fits(self, need: Need) -> bool:
        return self.pool is need.pool and self.padding == need.padding

    def is_mostly_past(self, start: int, stop: int) -> bool:
        return self.is_private

    def allocate(self, start: int, stop: int, chunk_tokens: int | None = None) -> None:
        """If the tokens come a chunk at a time, those that will leave a sliding window take turns in a ring."""
        pool, passing = self.pool, []
        for table in self.tables if chunk_tokens else ():
            kept = table.span(table.window_start(stop), stop).start
            passing += [(table.blocks, index) for index in table.holes(start, stop) if index < kept]
        # Those blocks are full and are written in order, so the ring needs no more than a chunk and its window.
        ring = min(len(passing), blocks_for(pool.window + (chunk_tokens or 0)))
        pool.make_free(sum(len(table.holes(start, stop)) for table in self.tables) - len(passing) + ring)
        for number, (blocks, index) in enumerate(passing):
            earlier, place = passing[number - ring]
            blocks[index] = pool.take() if number < ring else pool.share(earlier[place])
        for table in self.tables:
            table.allocate(start, stop)

    def trim(self) -> None:
        """Frees the blocks that hold no layer's tokens."""
        loans = list(self.loans.values())
        start, stop = min((loan.start for loan in loans), default=0), max((loan.stop for loan in loans), default=0)
        for table in self.tables:
            table.truncate(stop)
            first = last = min(table.span(start, stop).start, len(table.blocks))
            while first and table.blocks[first - 1] != NO_BLOCK:
                first -= 1
            table.release(range(first, last))

    def read(self, key: CacheId, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A copy, in which a GPU's padding is zero."""
        rows = self.pool.by_head(key).transpose(1, 2)
        found = rows.new_zeros((len(self.tables), stop - start, *rows.shape[2:]))
        for sequence, first, places in self._real_tokens(start, stop):
            found[sequence, first:] = rows[places]
        return self.pool.specs[key].split(found.transpose(1, 2))

    def write(self, key: CacheId, start: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.allocate(start, start + keys.shape[2])
        views = self.pool.specs[key].split(self.pool.by_head(key).transpose(1, 2))
        for view, tensor in zip(views, (keys, values), strict=True):
            tokens = tensor.detach().transpose(1, 2).to(view.device, view.dtype)
            for sequence, first, places in self._real_tokens(start, start + keys.shape[2]):
                view[places] = tokens[sequence, first:]

    def write_entries(self, key: CacheId, stop: int, entries: Sequence[torch.Tensor]) -> None:
        self.allocate(0, stop)
        super().write_entries(key, stop, entries)

    def _real_tokens(self, start: int, stop: int) -> Iterator[tuple[int, int, tuple[torch.Tensor, torch.Tensor]]]:
        for sequence, table in enumerate(self.tables):
            if (first := max(start, table.origin)) < stop:
                yield sequence, first - start, table.places(range(first, stop))


def ring_pool(group: Group, sequences: int, chunk_tokens: int) -> BlockPool:
    """For a sliding group in RAM, during a long prompt: each sequence's windows before and after it, and a ring."""
    window = group[1]
    return BlockPool(group, 2 * sequences * (blocks_for(window) + 1) + blocks_for(window + chunk_tokens))


class Loan:
    """One cache's part of a lease. Its layer holds the tokens from `start` to `stop`."""

    def __init__(self, lease: Lease, layer: Any, key: CacheId, spec: PagedSpec, start: int, stop: int) -> None:
        self.lease, self.key, self.spec, self.owner = lease, key, spec, weakref.ref(layer)
        self.start, self.stop = start, stop
        self.written = stop  # after a crop, somebody may still have a view of the tokens up to here
        self._users = storage_users(lease.pool.caches[key])
        lease.loans[key] = self

    def is_of(self, layer: object) -> bool:
        """A shallow copy of the layer refers to this too."""
        return self.owner() is layer

    def can_grow(self, spec: PagedSpec) -> bool:
        """Whether new tokens can go behind those that it holds."""
        is_cropped = self.stop < self.written and isinstance(self.lease, ContiguousLease)
        is_viewed = is_cropped and storage_users(self.lease.pool.caches[self.key]) > self._users
        return self.spec == spec and not is_viewed

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the layer gets its own
