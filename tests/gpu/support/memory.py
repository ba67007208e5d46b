"""The books of torch's allocators, for a simulated GPU's memory and for pinned RAM. The values are all in RAM."""

import weakref
from collections import Counter
from dataclasses import dataclass

import torch

_GRANULE = 512


@dataclass(eq=False)
class Pool:
    """Keeps what its blocks have needed at most, until the cache is emptied."""

    allocated: int = 0
    reserved: int = 0
    graphs: int = 0  # that are alive and were captured into it
    is_recording: bool = False
    is_recording_on_host: bool = False  # the pinned allocator keeps its own note
    releases: int = 0  # how often it has given its idle memory back to the driver


class Block:
    """One allocation. It outlives its `Lease` for as long as a graph has its address."""

    def __init__(self, pool, size):
        self.pool, self.size = pool, size
        self.lease = None  # a weak reference
        self.freed_at = None  # the pool's count of releases then

    @property
    def is_freed(self):
        return self.freed_at is not None

    @property
    def is_unmapped(self):
        return self.is_freed and self.freed_at < self.pool.releases


class Lease:
    """Held by the tensors that view a block."""

    def __init__(self, block):
        self.block, block.lease = block, weakref.ref(self)
        self.ends = {}  # of the views whose addresses have been asked for, by those
        block.pool.allocated += block.size

    def __del__(self):
        self.block.pool.allocated -= self.block.size
        self.block.freed_at = self.block.pool.releases


class Allocator:
    def __init__(self, total):
        self.total = total
        self.taken_by_others = 0
        self.peak = self.peak_reserved = 0
        self.default_pool = Pool()
        self.pools = [self.default_pool]

    @property
    def allocated(self):
        return sum(pool.allocated for pool in self.pools)

    @property
    def reserved(self):
        return sum(pool.reserved for pool in self.pools)

    @property
    def free(self):
        """As the driver sees it."""
        return self.total - self.taken_by_others - self.reserved

    def allocate(self, size, graph_pool=None):
        pool, size = graph_pool or self.default_pool, -(-size // _GRANULE) * _GRANULE
        if pool.allocated + size > pool.reserved:
            self._reserve(pool, size)
        lease = Lease(Block(pool, size))
        self.peak = max(self.peak, self.allocated)
        return lease

    def empty_cache(self):
        if any(pool.is_recording for pool in self.pools):  # cudaFree would spoil the capture
            return
        for pool in self.pools:
            if not pool.graphs:
                pool.reserved, pool.releases = pool.allocated, pool.releases + 1
        self.pools[1:] = [pool for pool in self.pools[1:] if pool.graphs or pool.allocated]

    def _reserve(self, pool, size):
        if pool.allocated + size - pool.reserved > self.free:
            self.empty_cache()
        if pool.allocated + size - pool.reserved > self.free:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size} bytes, and {self.free} are free."
            )
        pool.reserved = pool.allocated + size
        self.peak_reserved = max(self.peak_reserved, self.reserved)


class PinnedMemory:
    """What the driver has locked, for torch's allocator and for cuMemHostRegister alike."""

    def __init__(self):
        self.total = 0
        self.registered = {}  # address -> size
        self._limit = None
        self._cached = Counter()  # torch's idle blocks, by size

    def allow(self, more):
        self._limit = None
        if more is not None:
            self.total -= sum(self._cached.elements())
            self._cached.clear()
            self._limit = self.total + more

    def allocate(self, storage):
        """torch rounds up to a power of two, reuses only blocks of that size, and never gives one back."""
        size = 1 << max(0, storage.nbytes() - 1).bit_length()
        if self._cached[size]:
            self._cached[size] -= 1
        elif not self._lock(size):
            return False
        storage.is_from_pinned_allocator = True
        weakref.finalize(storage, self._cached.update, [size]).atexit = False
        return True

    def register(self, address, size):
        if is_locked := self._lock(size):
            self.registered[address] = size
        return is_locked

    def unregister(self, address):
        self.total -= self.registered.pop(address)

    def overlaps(self, address, size):
        return any(start < address + size and address < start + n for start, n in list(self.registered.items()))

    def holds(self, tensor):
        return hasattr(tensor.untyped_storage(), "is_from_pinned_allocator") or self.overlaps(tensor.data_ptr(), 1)

    def _lock(self, size):
        if fits := self._limit is None or self.total + size <= self._limit:
            self.total += size
        return fits


PINNED = PinnedMemory()
