"""The left padding with which a stock cache was filled, in a model with sparse attention.

Entries and blocks count from the end of the padding, so native layers cannot go on with any other.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ktransformers.errors import InputError
from ktransformers.runtime.kv_cache.adapter import PagedLayer


class _Record(NamedTuple):
    length: int
    padding: Sequence[int]
    is_native: bool  # in any call so far. Native layers keep nothing of the padding's tokens.


def record(cache: Any, padding: Sequence[int] | None, cached: int, new: int, is_native: bool) -> None:
    """After a call. `padding` is None if its mask was more than that, or if it `has_changed`."""
    last = vars(cache).get("_left_padding") if cached else None
    was_native = last is not None and last.is_native
    cache._left_padding = last if padding is None else _Record(cached + new, padding, is_native or was_native)


def has_changed(cache: Any, padding: Sequence[int], cached: int) -> bool:
    """Of the cached tokens, so that only the modules can go on. Raises if they cannot either."""
    last: _Record | None = vars(cache).get("_left_padding")
    if last is None or not cached or last.padding == padding:
        return False
    before, now = ([min(each, cached, last.length) for each in rows] for rows in (last.padding, padding))
    if len(before) == len(now) and any(isinstance(layer, PagedLayer) for layer in cache.layers):
        is_same, has_shrunk = before == now, any(new < old for old, new in zip(before, now, strict=True))
    else:  # the sequences may have been reordered since
        is_same, has_shrunk = set(now) <= set(before), min(now) < min(before)
    if has_shrunk and last.is_native:
        raise InputError(
            f"the attention_mask shows tokens that were padding when they were cached: the left padding was {before}, "
            f"and is now {now}. Pass the earlier mask with the new tokens' added, or start with an empty cache."
        )
    return not is_same
