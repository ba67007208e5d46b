"""Runs a stock DSA indexer on a few queries at a time. Its scores are queries x heads x context.

The masks that the indexers take differ between models, and between versions of transformers:

- [batch, 1 + keys] integers, which count the tokens that are no padding;
- [batch, queries] flags, which are false for padding. After a gap in those, such an indexer may select a key twice;
- [batch, 1, queries, keys], as for dense attention. Such an indexer selects masked keys too, if it has too few others.
"""

import inspect
from typing import Any

import torch
from transformers import Cache

from ktransformers.compat import CACHE_KEYWORD
from ktransformers.runtime import masks


class ChunkedIndexer:
    """For one call of an attention module. Make it before that adds to the cache."""

    def __init__(
        self, attention: Any, hidden: torch.Tensor, narrow: torch.Tensor, cache: Cache, kwargs: dict[str, Any]
    ) -> None:
        """`narrow` is the normed input of `q_b_proj`, and `kwargs` are the call's."""
        self._indexer, self._cache, self._kwargs = attention.indexer, cache, kwargs
        self._hidden, self._narrow, layer = hidden, narrow, attention.layer_idx
        self._mask: torch.Tensor = kwargs["attention_mask"]
        self._tiled = masks.tiled(self._mask, hidden[:, None], cache, layer) if self._mask.ndim == 4 else None
        if self._indexer is None and kwargs.get("prev_topk_indices") is None:
            raise ValueError(f"layer {layer} shares a selection, and was given none.")

    def select(self, queries: slice, keys: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Indices into the cache, which holds so many keys by now, and what to add to those keys' scores.

        Both are [batch, queries, budget]. An index outside the cache is masked. Call it once for each query, in order.
        """
        bias = None
        if self._tiled is not None:
            seen = slice(0, min(keys, self._tiled.reach(queries.stop)))  # a static cache has room for more
            bias = self._hidden.new_full((len(self._hidden), queries.stop - queries.start, keys), -torch.inf)
            self._tiled.apply(bias[:, None, :, seen].zero_(), slice(1), queries, seen)
        if self._indexer is None:
            indices = self._kwargs["prev_topk_indices"][:, queries].to(self._hidden.device)
        else:
            indices = self._call(queries, self._flat_mask(queries) if bias is None else bias)
        if self._mask.ndim == 2 and self._mask.dtype == torch.bool:
            indices = indices.sort().values
            indices[..., 1:].masked_fill_(indices.diff() == 0, -1)
        places = indices.long().clamp(0, keys - 1)
        terms = self._hidden.new_zeros(indices.shape) if bias is None else bias.gather(-1, places)
        return indices, terms.masked_fill(indices != places, -torch.inf)

    def _flat_mask(self, queries: slice) -> torch.Tensor:
        mask, later = self._mask, self._hidden.shape[1] - queries.stop
        if mask.dtype == torch.bool:
            return mask[:, queries]
        # A static cache takes its capacity from the mask's width. Negative counts stand for the room that is left.
        room = torch.arange(-later if self._cache.is_compileable else 0, 0, device=mask.device) + mask[:, :1]
        return torch.cat([room, mask[:, : mask.shape[1] - later]], dim=1)

    def _call(self, queries: slice, mask: torch.Tensor) -> torch.Tensor:
        tables = self._kwargs.get("position_embeddings")
        arguments = {
            "hidden_states": self._hidden[:, queries],
            "q_resid": self._narrow[:, queries],
            "position_embeddings": tables and tuple(table[:, queries] for table in tables),
            "position_ids": None,  # no indexer reads them
            "attention_mask": mask,
            CACHE_KEYWORD: self._cache,
        }
        taken = inspect.signature(type(getattr(self._indexer, "orig_module", self._indexer)).forward).parameters
        return self._indexer(**{name: value for name, value in arguments.items() if name in taken})
