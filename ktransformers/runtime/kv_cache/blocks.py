"""The memory of the KV cache: pools of blocks, each sequence's table of them, and slots for states of fixed size."""

import copy
import gc
import math
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ktransformers.errors import KTransformersError
from ktransformers.kernels.devices import CPU
from ktransformers.kernels.gpu.attention import BLOCK_SIZE
from ktransformers.runtime.kv_cache.spec import CacheId, Capacity, Group, PagedSpec, StateSpec

NO_BLOCK = -1  # in a table, for tokens that have left a sliding window
MORE_ROOM = (
    "Let go of caches that you no longer need, or load the model with a larger max_context or fewer gpu_experts."
)
_CACHE_LINE = 64


@torch.inference_mode(False)  # it is written to later, in any mode
def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeros. In RAM they take memory only once they are written, which is not true of `torch.zeros`."""
    if device != CPU:
        return torch.zeros(shape, dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _CACHE_LINE :][:size]).view(dtype).view(shape)


class BlockPool:
    """The caches of one group. A block has the same number in all of them, and is free when no table refers to it."""

    def __init__(self, group: Group, num_blocks: int, block_size: int = BLOCK_SIZE) -> None:
        self.device, self.window = self.group = group
        self.num_blocks, self.block_size = num_blocks, block_size
        self.specs: dict[CacheId, PagedSpec] = {}
        # [blocks, KV heads, rows, row] on the CPU, which reads a head at a time. A GPU has rows before heads.
        self.caches: dict[CacheId, torch.Tensor] = {}
        self.arrays: dict[CacheId, NDArray[Any]] = {}  # the same memory, as the C++ extension takes it
        self.free = list(reversed(range(num_blocks)))
        self.ref_counts: Counter[int] = Counter()

    def add_cache(self, cache_id: CacheId, spec: PagedSpec) -> None:
        self.specs[cache_id] = spec
        self._set_cache(cache_id, self._allocate(spec, self.num_blocks))

    def drop_cache(self, cache_id: CacheId) -> None:
        del self.caches[cache_id]
        self.arrays.pop(cache_id, None)

    def by_head(self, cache_id: CacheId) -> torch.Tensor:
        """[blocks, KV heads, rows, row], on any device."""
        return self.caches[cache_id] if self.device == CPU else self.caches[cache_id].transpose(1, 2)

    def take(self) -> int:
        return self.share(self.free.pop())

    def share(self, block: int) -> int:
        if block != NO_BLOCK:
            self.ref_counts[block] += 1
        return block

    def release(self, blocks: Iterable[int]) -> None:
        for block in reversed([block for block in blocks if block != NO_BLOCK]):
            self.ref_counts[block] -= 1
            if not self.ref_counts[block]:
                del self.ref_counts[block]
                self.free.append(block)

    def release_all(self) -> None:
        self.free, self.ref_counts = sorted({*self.free, *self.ref_counts}, reverse=True), Counter()

    def make_free(self, count: int) -> None:
        """Grows a GPU's pool until so many blocks are free. That moves its caches, so graphs are captured again."""
        if count > len(self.free):
            gc.collect()  # a dead cache in a reference cycle may hold some
        if (missing := count - len(self.free)) > 0:
            try:
                self.grow(self.num_blocks + max(missing, self.num_blocks // 8))
            except KTransformersError:
                self.grow(self.num_blocks + missing)

    def lend(self, count: int) -> "BlockPool":
        """A pool of so many of this one's blocks, in the same memory. They come back when it is dropped."""
        self.make_free(count)
        blocks, part = [self.take() for _ in range(count)], copy.copy(self)
        part.num_blocks, part.free, part.ref_counts = count, blocks[::-1], Counter()
        weakref.finalize(part, self.release, blocks)
        return part

    def view(self, names: Mapping[CacheId, CacheId]) -> "BlockPool":
        """Those caches under other ids, to read and write. It hands out no blocks."""
        view = BlockPool(self.group, self.num_blocks, self.block_size)
        view.free = []
        for old, new in names.items():
            view.specs[new] = self.specs[old]
            view._set_cache(new, self.caches[old])
        return view

    def grow(self, num_blocks: int) -> None:
        try:
            self._resize(num_blocks)
        except torch.OutOfMemoryError:
            self._resize(self.num_blocks)  # gives back what the first caches took
            raise KTransformersError(
                f"the KV cache on {self.device} cannot grow from {self.num_blocks * self.block_size:,} to "
                f"{num_blocks * self.block_size:,} tokens. {MORE_ROOM}"
            ) from None
        self.free[:0] = reversed(range(self.num_blocks, num_blocks))
        self.num_blocks = num_blocks

    def _allocate(self, spec: PagedSpec, num_blocks: int) -> torch.Tensor:
        rows = spec.rows_per_block(self.block_size)
        inner = (spec.kv_heads, rows) if self.device == CPU else (rows, spec.kv_heads)
        return allocate((num_blocks, *inner, spec.row_width), spec.dtype, self.device)

    def _set_cache(self, cache_id: CacheId, cache: torch.Tensor) -> None:
        self.caches[cache_id] = cache
        if self.device == CPU and cache.dtype != torch.bfloat16:
            self.arrays[cache_id] = cache.numpy()

    def _resize(self, num_blocks: int) -> None:
        for cache_id, spec in self.specs.items():
            if len(self.caches[cache_id]) != num_blocks:
                resized = self._allocate(spec, num_blocks)
                resized[: self.num_blocks] = self.caches[cache_id][: self.num_blocks]
                self._set_cache(cache_id, resized)


def block_pools(specs: Mapping[CacheId, PagedSpec], capacity: Capacity) -> dict[Group, BlockPool]:
    """One for each group of these caches."""
    pools = {spec.group: BlockPool(spec.group, capacity.num_blocks(spec.window)) for spec in specs.values()}
    for cache_id, spec in specs.items():
        pools[spec.group].add_cache(cache_id, spec)
    return pools


@dataclass(eq=False)
class BlockTable:
    """One sequence's blocks in one pool. Tokens are numbered from the start of the sequence."""

    pool: BlockPool
    blocks: list[int] = field(default_factory=list)
    origin: int = 0  # the token at the start of the first block

    def span(self, start: int, stop: int) -> slice:
        """The entries that hold those tokens."""
        size = self.pool.block_size
        return slice(max(start - self.origin, 0) // size, max(-((self.origin - stop) // size), 0))

    def window_start(self, token: int) -> int:
        """The first token that this one attends to."""
        return max(self.origin, token - self.pool.window + 1 if self.pool.window else 0)

    def slots(self, start: int, stop: int) -> NDArray[np.int64]:
        """Where those tokens lie, counted through all the pool's blocks."""
        span, size = self.span(start, stop), self.pool.block_size
        places = np.arange(start - self.origin, stop - self.origin)
        return np.array(self.blocks[span], np.int64)[places // size - span.start] * size + places % size

    def places(self, tokens: range, tokens_per_row: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
        """The block of each of those tokens, and the row there of the entry that it completes."""
        indices, offsets = divmod(np.arange(tokens.start, tokens.stop, tokens.step) - self.origin, self.pool.block_size)
        blocks, rows = np.array(self.blocks, np.int64)[indices], offsets // tokens_per_row
        return torch.from_numpy(blocks).to(self.pool.device), torch.from_numpy(rows).to(self.pool.device)

    def context(self, start: int, stop: int) -> tuple[list[int], int]:
        """The blocks that those tokens attend to, and the number of tokens from the start of the first up to `stop`."""
        span = self.span(self.window_start(start), stop)
        return self.blocks[span], stop - self.origin - span.start * self.pool.block_size

    def holes(self, start: int, stop: int) -> list[int]:
        """The entries of those tokens that have no block. The table is lengthened to have them all."""
        span = self.span(start, stop)
        self.blocks += [NO_BLOCK] * (span.stop - len(self.blocks))
        return [index for index, block in enumerate(self.blocks[span], span.start) if block == NO_BLOCK]

    def is_shared_at(self, token: int) -> bool:
        """Whether the token would go into a block that is partly filled, and that another table has too."""
        index, offset = divmod(max(token - self.origin, 0), self.pool.block_size)
        return offset > 0 and index < len(self.blocks) and self.pool.ref_counts[self.blocks[index]] > 1

    def allocate(self, start: int, stop: int) -> None:
        """Gives those tokens blocks of their own to write to."""
        pool, first = self.pool, self.span(start, stop).start
        if self.is_shared_at(start):  # copy on write
            shared, own = self.blocks[first], pool.take()
            for cache in pool.caches.values():
                cache[own] = cache[shared]
            self.blocks[first] = own
            pool.release([shared])
        for index in self.holes(start, stop):
            self.blocks[index] = pool.take()

    def fork(self, length: int) -> "BlockTable":
        """A table that shares the blocks of the first tokens."""
        return BlockTable(self.pool, list(map(self.pool.share, self.blocks[self.span(0, length)])), self.origin)

    def truncate(self, length: int) -> None:
        kept = self.span(0, length).stop
        self.release(reversed(range(kept, len(self.blocks))))
        del self.blocks[kept:]

    def release(self, indices: Iterable[int]) -> None:
        """Leaves holes. A block leaves the table first, so that Ctrl-C cannot make it be released twice."""
        for index in indices:
            block, self.blocks[index] = self.blocks[index], NO_BLOCK
            self.pool.release([block])


class StatePool:
    """The states of all layers. A slot has the same number in all of them, and belongs to one sequence."""

    def __init__(self, specs: Mapping[CacheId, StateSpec], num_slots: int) -> None:
        self.states = {key: allocate((num_slots, *spec.shape), spec.dtype, spec.device) for key, spec in specs.items()}
        self._num_slots = num_slots
        self.release_all()

    def take(self, saved: Mapping[CacheId, torch.Tensor]) -> int:
        """A slot that holds what `save` gave, or zeros."""
        slot = self.free.pop()
        for key, state in self.states.items():
            state[slot] = saved.get(key, 0)
        return slot

    def save(self, slot: int) -> dict[CacheId, torch.Tensor]:
        """In RAM, since no plan has counted snapshots on a GPU."""
        return {key: state[slot].to(CPU, copy=True) for key, state in self.states.items()}

    def release_all(self) -> None:
        self.free = list(reversed(range(self._num_slots)))
