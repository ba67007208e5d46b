"""A proposer's rows of one sequence: where they lie, and what it has yet to compute."""

import sys
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import torch

from ktransformers.runtime.kv_cache.blocks import BlockPool, BlockTable, block_pools
from ktransformers.runtime.kv_cache.manager import SequenceCache
from ktransformers.runtime.kv_cache.spec import BLOCK_SIZE, CacheId, CacheSpec, Capacity, blocks_for
from ktransformers.speculation.proposer import DraftRequest

_RECENT_TOKENS, _RARE_TOKENS = 256, 4


def beside_the_model(specs: Mapping[int, CacheSpec]) -> dict[int, CacheSpec]:
    """In the model's pools, a proposer's layers have the numbers from -1 down."""
    return {~layer: spec for layer, spec in specs.items()}


class PoolViews:
    """The model's pools as a proposer sees them: with only its own caches, under its own layer numbers."""

    def __init__(self) -> None:
        self._views: WeakKeyDictionary[BlockPool, BlockPool] = WeakKeyDictionary()

    def of(self, cache: SequenceCache) -> SequenceCache:
        """It shares the lists of blocks, and so follows the sequence as that grows."""
        tables = cache.block_tables.items()
        return SequenceCache({group: BlockTable(self._view(table.pool), table.blocks) for group, table in tables})

    def _view(self, pool: BlockPool) -> BlockPool:
        if pool not in self._views:
            self._views[pool] = pool.view({(layer, n): (~layer, n) for layer, n in pool.specs if layer < 0})
        return self._views[pool]


class ProposerCache:
    """The proposer lags behind the model until it is asked for a draft, and then catches up in the same pass."""

    def __init__(self, cache: SequenceCache, num_cached: int, is_private: bool = False) -> None:
        self.num_cached = num_cached
        self._cache, self._is_private = cache, is_private
        self._hidden: list[torch.Tensor] = []  # the model's, up to the last token that it has computed
        self._tails: dict[CacheId, torch.Tensor] = {}

    @classmethod
    def private(cls, specs: Mapping[int, CacheSpec]) -> "ProposerCache":
        """With pools of its own, which grow with the sequence."""
        paged = {(layer, n): each for layer, spec in specs.items() for n, each in enumerate(spec.paged)}
        pools = block_pools(paged, Capacity(BLOCK_SIZE))
        return cls(SequenceCache({group: BlockTable(pool) for group, pool in pools.items()}), 0, is_private=True)

    def add_hidden_states(self, hidden: torch.Tensor) -> None:
        self._hidden.append(hidden.clone())  # later passes may reuse their memory

    def request(self, tokens: Sequence[int], num_computed: int, count: int) -> DraftRequest:
        """For the tokens that the model has computed and, if a draft is wanted, for the one after them."""
        start, stop = self.num_cached, num_computed + (count > 0)
        if self._is_private:
            for table in self._cache.block_tables.values():
                if (needed := blocks_for(stop + count)) > table.pool.num_blocks:
                    table.pool.grow(max(needed, 2 * table.pool.num_blocks))
                table.allocate(start, stop + count)
        hidden = None
        if self._hidden:
            known = self._hidden[0] if len(self._hidden) == 1 else torch.cat(self._hidden)
            if missing := num_computed + 1 - start - len(known):
                known = torch.nn.functional.pad(known, (0, 0, missing, 0))
            hidden, self._hidden = known[: stop - start], [] if count else [known[-1:].clone()]
        self.num_cached = stop
        return DraftRequest(
            self._cache, start, list(tokens[start:stop]), hidden, count, draft_vocab_size(tokens), self._tails
        )


def draft_vocab_size(tokens: Sequence[int]) -> int:
    """Enough ids for 98% of the last tokens.

    Most of what an MTP head reads is the output matrix. BPE gives common tokens low ids, so a draft can do with its
    first rows: for English and code in Qwen's vocabulary, about 60,000. Another script raises the size by itself.
    """
    if len(tokens) < _RECENT_TOKENS:
        return sys.maxsize
    return sorted(tokens[-_RECENT_TOKENS:])[-_RARE_TOKENS - 1] + 1
