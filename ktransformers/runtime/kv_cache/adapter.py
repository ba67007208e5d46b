"""Our KV cache inside a stock `DynamicCache`, on any device.

A layer whose tokens are in our blocks becomes a `PagedLayer`, which has no `keys` and `values`, nor an indexer's or a
compressor's rows. Any use of those turns it back into the stock layer, with the stock contents. So beam search, copies
and users' own code need no support here: the next call takes in whatever the layer holds by then.
"""

import functools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ktransformers.errors import KTransformersError
from ktransformers.kernels.cpu import needs_gradient
from ktransformers.kernels.devices import compute_dtype
from ktransformers.runtime.kv_cache import indexed, stand_ins, states
from ktransformers.runtime.kv_cache.blocks import BlockPool, BlockTable
from ktransformers.runtime.kv_cache.leases import ContiguousLease, Lease, Loan, Need, PagedLease, ring_pool
from ktransformers.runtime.kv_cache.spec import CacheId, CacheSpec, Group, PagedSpec

GroupSpecs = Mapping[CacheId, PagedSpec]  # of one group's caches, in order
_TURNING_BACK = threading.RLock()  # several threads may copy one prompt's cache


class PagedLayer(DynamicLayer):  # type: ignore[misc]
    """Mixed into the layer's stock class."""

    _stock_class: type
    _loans: dict[int, Loan]  # by the cache's number, the keys' first. Shallow copies share it, so it is never changed.

    def get_seq_length(self) -> int:
        return self._loans[0].stop

    @property
    def paged_bytes(self) -> int:
        loans = self._loans.values()
        return sum(len(loan.lease.tables) * (loan.stop - loan.start) * loan.spec.token_bytes for loan in loans)

    def crop(self, tokens_to_remove: int) -> None:
        loan = self._loans[0]
        has_slid = self.is_sliding and loan.stop >= self.sliding_window and not self.record_past
        if (
            has_slid
            or not loan.start - loan.stop < tokens_to_remove <= 0
            or indexed.all_rows(self, self._stock_class)
            or not states.roll_back_tails(self, -int(tokens_to_remove))
        ):
            return _turn_back(self).crop(tokens_to_remove)
        stop = loan.stop + int(tokens_to_remove)
        for each in self._loans.values():
            each.stop = stop
        if self.is_sliding:
            self._slide(keeps_past=False)

    def _slide(self, keeps_past: bool) -> None:
        loan = self._loans[0]
        object.__setattr__(self, "cumulative_length", loan.stop)
        if not keeps_past:
            loan.start = max(loan.start, loan.stop - self.sliding_window + 1)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_turn_back(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_turn_back(self), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _turn_back(self).__reduce_ex__(protocol)


def reserve(
    cache: Cache,
    specs: GroupSpecs,
    padding: Sequence[int],
    cached: int,
    new: int,
    pool: BlockPool | None = None,
    chunk_tokens: int | None = None,
) -> list[BlockTable]:
    """Each sequence's table for some caches of one group, with their cached tokens and with room for the new ones.

    The layers count the new tokens only after `commit`. `pool` is a GPU's. Given `chunk_tokens`, the tokens must go
    through the layers so many at a time.
    """
    group = next(iter(specs.values())).group
    is_long = pool is None and group[1] and chunk_tokens and new > chunk_tokens + group[1]
    if is_long and all(index < len(cache.layers) and _forgets(cache.layers[index]) for index, _ in specs):
        pool = ring_pool(group, len(padding), chunk_tokens or 0)
    need = Need(group, padding, cached, cached + new, pool)
    lease = _untouched_lease(cache.layers, specs, cached)
    if lease is None or not lease.fits(need):
        lease = _gather(cache, specs, need)
    if isinstance(lease, PagedLease):
        lease.trim()
        all_forget = all(_forgets(loan.owner()) for loan in lease.loans.values()) if group[1] else False
        lease.allocate(cached, cached + new, chunk_tokens if all_forget else None)
    return lease.tables


def extend(cache: Cache, specs: Iterable[CacheId], stop: int) -> None:
    """Makes the caches of a `reserve` hold the tokens up to `stop`, as their layers' own `update` would have."""
    for index, number in specs:
        layer = cache.layers[index]
        loan = layer._loans[number]
        loan.stop = loan.written = stop
        if layer.is_sliding:
            layer._slide(keeps_past=layer.record_past)


def commit(cache: Cache, specs: GroupSpecs, stop: int) -> None:
    """That, and frees the memory that they need no more. The tokens may move, so the tables are void."""
    extend(cache, specs, stop)
    index, number = next(iter(specs))
    loan = cache.layers[index]._loans[number]
    if isinstance(lease := loan.lease, PagedLease):
        lease.trim()
    if lease.is_mostly_past(loan.start, stop):
        start = min(cache.layers[index]._loans[number].start for index, number in specs)
        smaller = ContiguousLease(Need(lease.pool.group, lease.padding, start, stop, None))
        for key, spec in specs.items():
            _take_in(smaller, cache.layers[key[0]], key, spec, stop)


def is_untouched(cache: Cache, specs: GroupSpecs, pool: BlockPool, stop: int) -> bool:
    """Whether the layers are as `extend` left them, in that pool."""
    lease = _untouched_lease(cache.layers, specs, stop)
    return lease is not None and lease.pool is pool


def length_of(cache: Cache, specs: Mapping[int, CacheSpec]) -> int:
    """In older transformers, only a layer with keys counts its tokens."""
    return int(cache.get_seq_length(next((index for index, spec in specs.items() if spec.paged), 0)))


def scratch_cache(specs_by_group: Mapping[Group, GroupSpecs]) -> Cache:
    """For a call that keeps no cache. Its sliding layers need no more room than they do in any other."""
    windows = {i: window for (_, window), specs in specs_by_group.items() for i, number in specs if not number}
    cache = DynamicCache()
    for index in range(max(windows, default=-1) + 1):
        window = windows.get(index)
        layer = stand_ins.NativeCompressedLayer(sliding_window=window) if window else stand_ins.NativeIndexedLayer()
        cache.layers.append(layer)
    return cache


def append_latents(
    cache: Cache, index: int, latent: torch.Tensor, rope_key: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """`cache.update` for MLA that runs as a module, without a copy of what is cached. All are [batch, 1, tokens, _]."""
    layer: Any = cache.layers[index] if _only_appends(cache) and index < len(cache.layers) else None
    cached = layer.get_seq_length() if is_plain(layer) or is_indexed(layer) else 0
    if not cached or (not isinstance(layer, PagedLayer) and needs_gradient(layer.keys, layer.values)):
        return cache.update(latent, rope_key, index)
    if isinstance(layer, PagedLayer) and len(layer._loans) > 1:
        _turn_back(layer)  # the indexer's module adds to the other cache
    widths, stop = (latent.shape[-1], rope_key.shape[-1]), cached + latent.shape[2]
    specs = {(index, 0): PagedSpec(1, *widths, is_latent=True, dtype=latent.dtype, device=latent.device)}
    reserve(cache, specs, [0] * len(latent), cached, latent.shape[2])
    layer._loans[0].lease.write((index, 0), cached, latent, rope_key)
    commit(cache, specs, stop)
    return layer._loans[0].lease.read((index, 0), 0, stop)


def can_adapt(cache: Any, specs: Mapping[int, CacheSpec]) -> bool:
    """Whether updating those layers of the cache would do no more than `reserve` and `commit` do."""
    if not _only_appends(cache):
        return False
    layers = cache.layers
    for index, spec in specs.items():
        if index >= len(layers):
            fits = not spec.states and len(spec.paged) < 2 and cache.layer_class_to_replicate is DynamicLayer
        elif spec.paged:
            fits = _can_hold(layers[index], spec)
        else:
            fits = not spec.states or states.can_adapt(layers[index], spec.states)
        if not fits:
            return False
    return True


def stock_class(layer: Any) -> type:
    """Of a cache's layer, paged or not."""
    return layer._stock_class if isinstance(layer, PagedLayer) else type(layer)


def is_plain(layer: Any) -> bool:
    """Whether a cache's layer just grows, and so can be cropped."""
    return stock_class(layer) is DynamicLayer


def is_sliding(layer: Any) -> bool:
    """Whether a cache's layer keeps a window of the last tokens, and nothing else."""
    return stock_class(layer) is DynamicSlidingWindowLayer


def is_indexed(layer: Any) -> bool:
    """Whether a stock layer keeps the keys and values of all tokens, and beside them an indexer's rows."""
    kind = stock_class(layer)
    return bool(indexed.attribute_of(kind)) and not (layer.is_sliding or issubclass(kind, stand_ins.NativeIndexedLayer))


def is_croppable(layer: Any) -> bool:
    """Whether all that a layer keeps has a row for each token. A tail is overwritten as the sequence goes on."""
    return is_plain(layer) or (is_indexed(layer) and not indexed.tails(layer))


def growing_tensors(layer: Any) -> dict[str, torch.Tensor]:
    """See `indexed.growing_tensors`."""
    return indexed.growing_tensors(_turn_back(layer))


def held_tensors(holder: Any) -> Iterator[torch.Tensor]:
    """Of a cache or a part of one, of any class."""
    if isinstance(holder, torch.Tensor):
        yield holder
    elif isinstance(holder, PagedLayer):
        yield from held_tensors(_turn_back(holder))
    elif isinstance(holder, dict | list | tuple):
        for item in holder.values() if isinstance(holder, dict) else holder:
            yield from held_tensors(item)
    elif hasattr(holder, "__dict__") and not callable(holder):
        yield from held_tensors([value for name, value in vars(holder).items() if not name.startswith("_")])


def held_bytes(holder: Any) -> int:
    return sum(tensor.nbytes for tensor in held_tensors(holder))


def _only_appends(cache: Any) -> bool:
    return isinstance(cache, Cache) and type(cache).update is Cache.update and not cache.offloading


def _can_hold(layer: Any, spec: CacheSpec) -> bool:
    kind = stock_class(layer)
    if len(spec.paged) > 1 or spec.states:
        is_known = indexed.can_adapt(layer, kind, spec)
    else:
        is_known = kind is DynamicLayer or kind is DynamicSlidingWindowLayer or bool(indexed.attribute_of(kind))
    return is_known and (not layer.is_sliding or layer.sliding_window == spec.paged[0].window)


def _forgets(layer: Any) -> bool:
    """Whether it drops what leaves its window. Stock code stops that while it guesses tokens that it may crop again."""
    return layer.is_sliding and not layer.record_past


def _loan_of(layer: Any, key: CacheId) -> Loan | None:
    """The layer's own. If the layer has been turned back, its tensors may have been replaced since."""
    loan: Loan | None = vars(layer).get("_loans", {}).get(key[1])
    return loan if loan and loan.key == key and loan.is_of(layer) else None


def _renew_loan(layer: Any, key: CacheId, cached: int) -> Loan | None:
    """The cache's loan, if that still has all its tokens. Keys and values that were only looked at are paged again."""
    if (length := layer.get_seq_length()) != cached:
        raise KTransformersError(
            f"the cache's layers hold {cached} and {length} tokens. It is another model's, or a call with it failed."
        )
    loan = _loan_of(layer, key)
    if loan is None or isinstance(layer, PagedLayer):
        return loan
    start = cached - layer.keys.shape[2] if cached else 0
    if not loan.lease.tables[0].origin <= start < cached <= loan.written:
        return None
    keys, values = loan.lease.read(key, start, cached)
    if not (layer.keys.is_set_to(keys) and layer.values.is_set_to(values)):
        return None
    loan.start, loan.stop = start, cached
    _make_paged(layer, loan)
    return loan


def _first_token(layer: Any, spec: PagedSpec, sequences: int, cached: int) -> int:
    """Of those whose keys and values a stock layer holds. Raises if they do not have the spec's shape."""
    if not cached:
        return 0
    value_width = spec.key_width if spec.values_are_keys else spec.value_width
    for stored, width in ((layer.keys, spec.key_width), (layer.values, value_width)):
        _check_shape(stored.shape, (sequences, spec.kv_heads, layer.keys.shape[2], width))
    return cached - layer.keys.shape[2]


def _check_shape(found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if found != expected:
        raise KTransformersError(
            f"the cache is from another model or batch: it holds {list(found)}, where {list(expected)} would fit."
        )


def _untouched_lease(layers: Sequence[Any], specs: GroupSpecs, cached: int) -> Lease | None:
    """The caches' lease if they are as the last `commit` left them. This runs for each token, so it is kept lean."""
    lease = None
    for key, spec in specs.items():
        index, number = key
        if index >= len(layers) or not isinstance(layer := layers[index], PagedLayer):
            return None
        if (loan := layer._loans.get(number)) is None:
            return None
        lease = lease or loan.lease
        if not (loan.lease is lease and loan.spec is spec and loan.key == key and loan.stop == loan.written == cached):
            return None
    return lease


def _gather(cache: Cache, specs: GroupSpecs, need: Need) -> Lease:
    """Brings the caches' tokens into one lease that has room, whatever has been done to them since the last call."""
    cache.layers.extend(DynamicLayer() for _ in range(max(specs)[0] + 1 - len(cache.layers)))
    layers, cached = cache.layers, need.start
    loans = {key: _renew_loan(layers[key[0]], key, cached) for key in specs}
    start = min(
        loan.start if loan else 0 if number else _first_token(layers[index], spec, len(need.padding), cached)
        for ((index, number), spec), loan in zip(specs.items(), loans.values(), strict=True)
    )
    lease = _lease_for(replace(need, start=start), cache, loans)
    for key, spec in specs.items():
        layer = layers[key[0]]
        loan = _loan_of(layer, key) if loans[key] else None  # taking in its keys may have turned the layer back
        if loan and loan.lease is lease and loan.can_grow(spec):
            loan.spec, loan.written = spec, cached
        else:
            _take_in(lease, layer, key, spec, cached)
    return lease


def _lease_for(need: Need, cache: Cache, loans: Mapping[CacheId, Loan | None]) -> Lease:
    """One that these caches or others of the cache have, or else a new one."""
    others = (loan for layer in cache.layers if isinstance(layer, PagedLayer) for loan in layer._loans.values())
    for lease in (loan.lease for loan in chain(loans.values(), others) if loan):
        # A layer that was taken out of the cache may still hold its place in the lease.
        joining = (key for key, loan in loans.items() if not loan or loan.lease is not lease)
        if lease.fits(need) and all(
            key not in lease.loans or lease.loans[key].is_of(cache.layers[key[0]]) for key in joining
        ):
            return lease
    return PagedLease(need.pool, need.padding) if need.pool else ContiguousLease(need)


def _take_in(lease: Lease, layer: Any, key: CacheId, spec: PagedSpec, cached: int) -> None:
    """Copies a cache's tokens into the lease. Their old memory is freed before the next cache's are copied."""
    old = _loan_of(layer, key)
    if key[1]:
        start, entries = 0, _entries_of(layer, old, spec, lease.padding, cached)
        lease.take_over(key, spec, old)
        if cached:
            lease.write_entries(key, cached, entries)
    else:
        is_lent = old and isinstance(layer, PagedLayer) and old.spec == spec and old.lease.padding == lease.padding
        start = old.start if old and is_lent else _first_token(layer, spec, len(lease.tables), cached)
        stored = old.lease.read(key, start, cached) if old and is_lent else (layer.keys, layer.values)
        lease.take_over(key, spec, old)
        if cached:
            lease.write(key, start, *stored)
        if not layer.is_initialized:
            layer.lazy_initialization(*[lease.pool.caches[key]] * 2)
    _make_paged(layer, Loan(lease, layer, key, spec, start, cached))


def _entries_of(
    layer: Any, loan: Loan | None, spec: PagedSpec, padding: Sequence[int], cached: int
) -> list[torch.Tensor]:
    """Each sequence's complete entries in one of the layer's further caches: [entries, width]."""
    if not cached:
        return []
    kind = stock_class(layer)
    rows = _as_stock(loan, kind) if loan else indexed.get_rows(layer, kind, spec.name)
    if rows is None:
        raise KTransformersError(
            f"the cache holds {cached} tokens, but not their {spec.name}'s rows. It is another model's, or was built "
            "from keys and values alone. Use a new one."
        )
    spans = _entry_rows(kind, spec, padding, cached)
    _check_shape(rows.shape, (len(padding), max(rows.shape[1], *(span.stop for span in spans)), spec.key_width))
    return [own[span] for own, span in zip(rows, spans, strict=True)]


def _entry_rows(kind: type, spec: PagedSpec, padding: Sequence[int], length: int) -> list[slice]:
    """Where the stock layer has each sequence's complete entries."""
    if indexed.keeps_padding(kind, spec):
        return [slice(min(each, length), length) for each in padding]
    return [slice(0, max(length - each, 0) // spec.tokens_per_row) for each in padding]


def _as_stock(loan: Loan, kind: type) -> torch.Tensor:
    """A copy of a further cache, since the modules write into it, in their own type."""
    spec, lease = loan.spec, loan.lease
    shape = len(lease.tables), -(-loan.stop // spec.tokens_per_row), spec.key_width
    with torch.inference_mode(False):
        rows = torch.zeros(shape, dtype=compute_dtype(spec.device), device=spec.device)
    spans = _entry_rows(kind, spec, lease.padding, loan.stop)
    for own, span, entries in zip(rows.unbind(), spans, lease.read_entries(loan.key, loan.stop), strict=True):
        own[span] = entries
    return rows


def _turn_back(layer: Any) -> Any:
    """Makes it the stock layer again."""
    state = vars(layer)
    with _TURNING_BACK:
        if isinstance(layer, PagedLayer):
            (loan, *others), kind = layer._loans.values(), layer._stock_class
            state["keys"], state["values"] = loan.lease.read(loan.key, loan.start, loan.stop)
            for other in others:
                indexed.set_rows(layer, kind, other.spec.name, _as_stock(other, kind))
                other.lease.give_up(other.key)
            tails = indexed.tails(layer)
            tails.update({name: tail.to(compute_dtype(tail.device)) for name, tail in tails.items()})
            object.__setattr__(layer, "__class__", kind)
            state["_loans"] = {0: loan} if isinstance(loan.lease, ContiguousLease) else {}  # all others were copied
    return layer


def _make_paged(layer: Any, loan: Loan) -> None:
    """The loan takes the place of one of the layer's caches."""
    state, number = vars(layer), loan.key[1]
    if not isinstance(layer, PagedLayer):
        state.update(_loans={0: loan}, keys=None, values=None)
        layer.__class__ = _paged_class(stock_class(layer))
        return
    state["_loans"] = layer._loans | {number: loan}
    if number:
        if not indexed.can_hold(layer._stock_class, loan.spec):
            kind = stand_ins.stand_in(layer, layer._stock_class, layer._loans[0].spec)
            object.__setattr__(layer, "__class__", _paged_class(kind))
        if isinstance(layer, stand_ins.NativeIndexedLayer):
            state["_padding"] = torch.tensor(loan.lease.padding, device="cpu")
        indexed.set_rows(layer, layer._stock_class, loan.spec.name, None)


@functools.cache
def _paged_class(kind: type) -> type:
    def turning_back(name: str) -> property:
        return property(lambda layer: getattr(_turn_back(layer), name))

    hidden = {name: turning_back(name) for name in ("keys", "values", indexed.attribute_of(kind)) if name}
    bases = (PagedLayer,) if kind is DynamicLayer else (PagedLayer, kind)
    # With the `_layer_type` of a model's own class, transformers would register this one in its place.
    return type(f"Paged{kind.__name__}", bases, {"_stock_class": kind, "_layer_type": None, **hidden})
