"""Our KV cache inside a stock `DynamicCache`, on any device.

A layer whose tokens are in our blocks becomes a `PagedLayer`, which has no `keys` and `values`. Any use of those turns
it back into the stock layer, with the stock contents. So beam search, copies and users' own code need no support here:
the next call takes in whatever the layer holds by then.
"""

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ktransformers.compat import storage_users
from ktransformers.errors import KTransformersError
from ktransformers.kernels.cpu import needs_gradient
from ktransformers.kernels.devices import CPU
from ktransformers.runtime.kv_cache import states
from ktransformers.runtime.kv_cache.blocks import NO_BLOCK, BlockPool, BlockTable
from ktransformers.runtime.kv_cache.spec import CacheSpec, Group, PagedSpec, blocks_for

_SPARE_TOKENS = 256  # at least so many, in a contiguous lease
_TURNING_BACK = threading.RLock()  # several threads may copy one prompt's cache


@dataclass(slots=True)
class _Need:
    """What a call needs of one group: room for each sequence's tokens from `start` to `stop`."""

    group: Group
    padding: Sequence[int]  # of each sequence
    start: int
    stop: int
    pool: BlockPool | None  # a GPU's


class _ContiguousLease:
    """A pool of a cache's own, with one large block for each sequence, so that `keys` and `values` can be views."""

    def __init__(self, need: _Need) -> None:
        tokens, self._origin = need.stop - need.start, need.start
        spare = tokens if need.group[0] == CPU else tokens // 8  # RAM that is never written costs nothing
        self.pool = BlockPool(need.group, len(need.padding), block_size=tokens + max(spare, _SPARE_TOKENS))
        self.tables = [BlockTable(self.pool, [block], need.start) for block in range(len(need.padding))]
        self.loans: WeakValueDictionary[int, _Loan] = WeakValueDictionary()  # by layer

    def fits(self, need: _Need) -> bool:
        return (
            (None, self.pool.group, len(self.tables)) == (need.pool, need.group, len(need.padding))
            and self._origin <= need.start
            and need.stop - self._origin <= self.pool.block_size
        )

    def is_mostly_past(self, start: int, stop: int) -> bool:
        """Whether a sliding window, which holds those tokens, has left most of the written memory behind."""
        return start - self._origin > 2 * (stop - start + _SPARE_TOKENS)

    def read(self, index: int, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self.pool.by_head((index, 0)).narrow(2, start - self._origin, stop - start)
        return self.pool.specs[index, 0].split(rows)

    def write(self, index: int, start: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        for view, tensor in zip(self.read(index, start, start + keys.shape[2]), (keys, values), strict=True):
            view.copy_(tensor.detach())


class _PagedLease:
    """Blocks of the model's pool on a GPU, whose graphs need fixed addresses. They leave out a sequence's padding."""

    def __init__(self, pool: BlockPool, padding: Sequence[int]) -> None:
        self.pool, self._padding = pool, padding
        self.tables = [BlockTable(pool, origin=origin) for origin in padding]
        self.loans: WeakValueDictionary[int, _Loan] = WeakValueDictionary()
        for table in self.tables:
            weakref.finalize(self, table.truncate, 0)

    def fits(self, need: _Need) -> bool:
        return self.pool is need.pool and self._padding == need.padding

    def allocate(self, start: int, stop: int, chunk_tokens: int | None = None) -> None:
        """If the tokens come a chunk at a time, those that will leave a sliding window take turns in a ring."""
        pool, passing = self.pool, []
        if chunk_tokens and pool.window and all(_forgets(loan.owner()) for loan in self.loans.values()):
            for table in self.tables:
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

    def read(self, index: int, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A copy, in which padding is zero."""
        rows = self.pool.caches[index, 0].flatten(0, 1)
        found = rows.new_zeros((len(self.tables), stop - start, *rows.shape[1:]))
        for sequence, first, slots in self._real_tokens(start, stop):
            found[sequence, first:] = rows[slots]
        return self.pool.specs[index, 0].split(found.transpose(1, 2))

    def write(self, index: int, start: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.allocate(start, start + keys.shape[2])
        rows = self.pool.caches[index, 0].flatten(0, 1)
        joined = torch.cat([keys.detach(), values.detach()], dim=-1).transpose(1, 2).to(rows.device, rows.dtype)
        for sequence, first, slots in self._real_tokens(start, start + keys.shape[2]):
            rows.index_copy_(0, slots, joined[sequence, first:])

    def _real_tokens(self, start: int, stop: int) -> Iterator[tuple[int, int, torch.Tensor]]:
        for sequence, table in enumerate(self.tables):
            if (first := max(start, table.origin)) < stop:
                yield sequence, first - start, torch.from_numpy(table.slots(first, stop)).to(self.pool.device)


_Lease = _ContiguousLease | _PagedLease  # the blocks that one stock cache has in one group


class _Loan:
    """One layer's part of a lease. The layer holds the tokens from `start` to `stop`."""

    def __init__(self, lease: _Lease, layer: Any, index: int, spec: PagedSpec, start: int, stop: int) -> None:
        self.lease, self.index, self.spec, self.owner = lease, index, spec, weakref.ref(layer)
        self.start, self.stop = start, stop
        self.written = stop  # after a crop, somebody may still have a view of the tokens up to here
        self._users = storage_users(lease.pool.caches[index, 0])
        lease.loans[index] = self

    def is_of(self, layer: object) -> bool:
        """A shallow copy of the layer refers to this too."""
        return self.owner() is layer

    def can_grow(self, spec: PagedSpec) -> bool:
        """Whether new tokens can go behind those that it holds."""
        is_cropped = self.stop < self.written and isinstance(self.lease, _ContiguousLease)
        is_viewed = is_cropped and storage_users(self.lease.pool.caches[self.index, 0]) > self._users
        return self.spec == spec and not is_viewed

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the layer gets its own


class PagedLayer(DynamicLayer):  # type: ignore[misc]
    _loan: _Loan

    def get_seq_length(self) -> int:
        return self._loan.stop

    @property
    def paged_bytes(self) -> int:
        loan = self._loan
        return len(loan.lease.tables) * (loan.stop - loan.start) * loan.spec.token_bytes

    def crop(self, tokens_to_remove: int) -> None:
        loan = self._loan
        has_slid = self.is_sliding and loan.stop >= self.sliding_window and not self.record_past
        if has_slid or not loan.start - loan.stop < tokens_to_remove <= 0:
            return _turn_back(self).crop(tokens_to_remove)
        loan.stop += int(tokens_to_remove)
        if self.is_sliding:
            self._slide(keeps_past=False)

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values"):
            raise AttributeError(name)
        return getattr(_turn_back(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_turn_back(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_turn_back(self), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _turn_back(self).__reduce_ex__(protocol)


class _PagedSlidingLayer(PagedLayer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    def _slide(self, keeps_past: bool) -> None:
        loan = self._loan
        object.__setattr__(self, "cumulative_length", loan.stop)
        if not keeps_past:
            loan.start = max(loan.start, loan.stop - self.sliding_window + 1)


_PLAIN = (PagedLayer, DynamicLayer)


def reserve(
    cache: Cache,
    specs: Mapping[int, PagedSpec],
    padding: Sequence[int],
    cached: int,
    new: int,
    pool: BlockPool | None = None,
    chunk_tokens: int | None = None,
) -> list[BlockTable]:
    """Each sequence's table for some layers of one group, with their cached tokens and with room for the new ones.

    The layers count the new tokens only after `commit`. `pool` is a GPU's, which takes `chunk_tokens` at a time.
    """
    need = _Need(next(iter(specs.values())).group, padding, cached, cached + new, pool)
    lease = _untouched_lease(cache.layers, specs, cached)
    if lease is None or not lease.fits(need):
        lease = _gather(cache, specs, need)
    if isinstance(lease, _PagedLease):
        lease.trim()
        lease.allocate(cached, cached + new, chunk_tokens)
    return lease.tables


def extend(cache: Cache, specs: Mapping[int, PagedSpec], stop: int) -> None:
    """Makes the layers of a `reserve` hold the tokens up to `stop`, as their own `update` would have."""
    for index in specs:
        layer = cache.layers[index]
        layer._loan.stop = layer._loan.written = stop
        if layer.is_sliding:
            layer._slide(keeps_past=layer.record_past)


def commit(cache: Cache, specs: Mapping[int, PagedSpec], stop: int) -> None:
    """That, and frees the memory that they need no more. The tokens may move, so the tables are void."""
    extend(cache, specs, stop)
    layer = cache.layers[max(specs)]
    lease = layer._loan.lease
    if isinstance(lease, _PagedLease):
        lease.trim()
    elif lease.is_mostly_past(start := layer._loan.start, stop):
        start = min(cache.layers[index]._loan.start for index in specs)
        smaller = _ContiguousLease(_Need(lease.pool.group, [0] * len(lease.tables), start, stop, None))
        for index, spec in specs.items():
            _take_in(smaller, cache.layers[index], index, spec, stop)


def is_untouched(cache: Cache, specs: Mapping[int, PagedSpec], pool: BlockPool, stop: int) -> bool:
    """Whether the layers are as `extend` left them, in that pool."""
    lease = _untouched_lease(cache.layers, specs, stop)
    return lease is not None and lease.pool is pool


def length_of(cache: Cache, specs: Mapping[int, CacheSpec]) -> int:
    """In older transformers, only a layer with keys counts its tokens."""
    return int(cache.get_seq_length(next((index for index, spec in specs.items() if spec.paged), 0)))


def scratch_cache(specs_by_group: Mapping[Group, Mapping[int, PagedSpec]]) -> Cache:
    """For a call that keeps no cache. Its sliding layers need no more room than they do in any other."""
    cache, windows = DynamicCache(), {i: window for (_, window), specs in specs_by_group.items() for i in specs}
    for index in range(max(windows, default=-1) + 1):
        cache.layers.append(DynamicSlidingWindowLayer(windows[index]) if windows.get(index) else DynamicLayer())
    return cache


def append_latents(
    cache: Cache, index: int, latent: torch.Tensor, rope_key: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """`cache.update` for MLA that runs as a module, without a copy of what is cached. All are [batch, 1, tokens, _]."""
    layer: Any = cache.layers[index] if _only_appends(cache) and index < len(cache.layers) else None
    cached = layer.get_seq_length() if is_plain(layer) else 0
    if not cached or (type(layer) is DynamicLayer and needs_gradient(layer.keys, layer.values)):
        return cache.update(latent, rope_key, index)
    widths, stop = (latent.shape[-1], rope_key.shape[-1]), cached + latent.shape[2]
    specs = {index: PagedSpec(1, *widths, is_latent=True, dtype=latent.dtype, device=latent.device)}
    reserve(cache, specs, [0] * len(latent), cached, latent.shape[2])
    layer._loan.lease.write(index, cached, latent, rope_key)
    commit(cache, specs, stop)
    return layer._loan.lease.read(index, 0, stop)


def can_adapt(cache: Any, specs: Mapping[int, CacheSpec]) -> bool:
    """Whether updating those layers of the cache would do no more than `reserve` and `commit` do."""
    if not _only_appends(cache):
        return False
    layers = cache.layers
    for index, spec in specs.items():
        if index >= len(layers):
            fits = not spec.states and cache.layer_class_to_replicate is DynamicLayer
        elif spec.states:
            fits = states.can_adapt(layers[index])
        else:
            fits = all(_holds_window(layers[index], each.window) for each in spec.paged)
        if not fits:
            return False
    return True


def is_plain(layer: Any) -> bool:
    """Whether a cache's layer just grows, and so can be cropped."""
    return type(layer) in _PLAIN


def is_sliding(layer: Any) -> bool:
    """Whether a cache's layer keeps a window of the last tokens, and nothing else."""
    return type(layer) in (_PagedSlidingLayer, DynamicSlidingWindowLayer)


def held_tensors(holder: Any) -> Iterator[torch.Tensor]:
    """Of a cache or a part of one, of any class."""
    if isinstance(holder, torch.Tensor):
        yield holder
    elif isinstance(holder, PagedLayer):
        yield from (holder.keys, holder.values)
    elif isinstance(holder, dict | list | tuple):
        for item in holder.values() if isinstance(holder, dict) else holder:
            yield from held_tensors(item)
    elif hasattr(holder, "__dict__") and not callable(holder):
        yield from held_tensors([value for name, value in vars(holder).items() if not name.startswith("_")])


def held_bytes(holder: Any) -> int:
    return sum(tensor.nbytes for tensor in held_tensors(holder))


def _only_appends(cache: Any) -> bool:
    return isinstance(cache, Cache) and type(cache).update is Cache.update and not cache.offloading


def _holds_window(layer: Any, window: int) -> bool:
    return type(layer) in _PLAIN or (is_sliding(layer) and layer.sliding_window == window)


def _forgets(layer: Any) -> bool:
    """Whether it drops what leaves its window. Stock code stops that while it guesses tokens that it may crop again."""
    return layer.is_sliding and not layer.record_past


def _renew_loan(layer: Any, index: int, cached: int) -> _Loan | None:
    """The layer's loan, if that still has all its tokens. A layer that was only looked at becomes paged again."""
    if (length := layer.get_seq_length()) != cached:
        raise KTransformersError(
            f"the cache's layers hold {cached} and {length} tokens. It is another model's, or a call with it failed."
        )
    loan: _Loan | None = vars(layer).get("_loan")
    if loan is None or loan.index != index or not loan.is_of(layer):
        return None
    if isinstance(layer, PagedLayer):
        return loan
    start = cached - layer.keys.shape[2] if cached else 0
    if isinstance(loan.lease, _PagedLease) or not loan.lease.tables[0].origin <= start < cached <= loan.written:
        return None
    keys, values = loan.lease.read(index, start, cached)
    if not (layer.keys.is_set_to(keys) and layer.values.is_set_to(values)):
        return None
    loan.start, loan.stop = start, cached
    _make_paged(layer, loan)
    return loan


def _first_token(layer: Any, spec: PagedSpec, sequences: int, cached: int) -> int:
    """Of those that a stock layer holds. Raises if they do not have the spec's shape."""
    if not cached:
        return 0
    for stored, width in ((layer.keys, spec.key_width), (layer.values, spec.value_width)):
        if stored.shape != (expected := (sequences, spec.kv_heads, layer.keys.shape[2], width)):
            raise KTransformersError(
                f"the cache is from another model or batch: it holds {list(stored.shape)}, "
                f"where {list(expected)} would fit."
            )
    return cached - layer.keys.shape[2]


def _untouched_lease(layers: Sequence[Any], specs: Mapping[int, PagedSpec], cached: int) -> _Lease | None:
    """The layers' lease if they are as the last `commit` left them. This runs for each token, so it is kept lean."""
    lease = None
    for index, spec in specs.items():
        if index >= len(layers) or not isinstance(layer := layers[index], PagedLayer):
            return None
        loan = layer._loan
        lease = lease or loan.lease
        if not (
            loan.lease is lease and loan.spec is spec and loan.index == index and loan.stop == loan.written == cached
        ):
            return None
    return lease


def _gather(cache: Cache, specs: Mapping[int, PagedSpec], need: _Need) -> _Lease:
    """Brings the layers' tokens into one lease that has room, whatever has been done to them since the last call."""
    cache.layers.extend(DynamicLayer() for _ in range(max(specs) + 1 - len(cache.layers)))
    layers, cached = cache.layers, need.start
    loans = {index: _renew_loan(layers[index], index, cached) for index in specs}
    start = min(
        loan.start if loan else _first_token(layers[index], specs[index], len(need.padding), cached)
        for index, loan in loans.items()
    )
    lease = _lease_for(replace(need, start=start), cache, loans)
    for index, loan in loans.items():
        if loan and loan.lease is lease and loan.can_grow(specs[index]):
            loan.spec, loan.written = specs[index], cached
        else:
            _take_in(lease, layers[index], index, specs[index], cached)
    return lease


def _lease_for(need: _Need, cache: Cache, loans: Mapping[int, _Loan | None]) -> _Lease:
    """One that these layers or others of the cache have, or else a new one."""
    others = (layer._loan for layer in cache.layers if isinstance(layer, PagedLayer))
    for lease in (loan.lease for loan in chain(loans.values(), others) if loan):
        # A layer that was taken out of the cache may still hold its place in the lease.
        joining = (index for index, loan in loans.items() if not loan or loan.lease is not lease)
        if lease.fits(need) and all(i not in lease.loans or lease.loans[i].is_of(cache.layers[i]) for i in joining):
            return lease
    return _PagedLease(need.pool, need.padding) if need.pool else _ContiguousLease(need)


def _take_in(lease: _Lease, layer: Any, index: int, spec: PagedSpec, cached: int) -> None:
    """Copies the layer's tokens into the lease. Their old memory is freed before the next layer's are copied."""
    start, stored = _first_token(layer, spec, len(lease.tables), cached), (layer.keys, layer.values)
    if (old := vars(layer).pop("_loan", None)) and old.is_of(layer) and isinstance(old.lease, _ContiguousLease):
        old.lease.pool.drop_cache((old.index, 0))
        del old.lease.loans[old.index]
    if isinstance(lease, _ContiguousLease):
        lease.pool.add_cache((index, 0), spec)
    if cached:
        lease.write(index, start, *stored)
    if not layer.is_initialized:
        layer.lazy_initialization(*[lease.pool.caches[index, 0]] * 2)
    _make_paged(layer, _Loan(lease, layer, index, spec, start, cached))


def _turn_back(layer: Any) -> Any:
    """Makes it the stock layer again."""
    state = vars(layer)
    with _TURNING_BACK:
        if isinstance(layer, PagedLayer):
            loan = layer._loan
            state["keys"], state["values"] = loan.lease.read(loan.index, loan.start, loan.stop)
            object.__setattr__(layer, "__class__", DynamicSlidingWindowLayer if layer.is_sliding else DynamicLayer)
            if isinstance(loan.lease, _PagedLease):
                state["_loan"] = None  # those were copies
    return layer


def _make_paged(layer: Any, loan: _Loan) -> None:
    del layer.keys, layer.values
    layer._loan = loan
    layer.__class__ = _PagedSlidingLayer if layer.is_sliding else PagedLayer
