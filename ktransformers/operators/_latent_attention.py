"""The two forms of latent attention, a tile of scores at a time.

A head's key is W_k @ latent beside a rotated part that all heads share, and its value is W_v @ latent. The expanded
form computes those. The absorbed form applies W_k to the query and W_v to the result, and attends to the latents.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ktransformers.kernels.devices import CPU
from ktransformers.operators._masks import TiledMask
from ktransformers.operators._up_projection import UpProjection

_TILE_QUERIES = 256
_TILE_KEYS = 1024
_CPU_TILE_SCORES = 1 << 21  # stays in the cache
_GPU_TILE_SCORES = 1 << 25  # is worth a launch
_DEQUANTIZING_COST = 32  # of the weights, as a number of tokens that could be expanded in that time


@dataclass(frozen=True)
class LatentAttention:
    """Both forms give [batch, queries, heads * value]."""

    query: torch.Tensor  # [batch, heads, queries, nope]
    query_rope: torch.Tensor  # [batch, heads, queries, rope]
    latent: torch.Tensor  # [batch, 1, keys, rank]
    key_rope: torch.Tensor  # [batch, 1, keys, rope]
    mask: TiledMask
    weights: UpProjection
    scaling: float

    def is_cheaper_absorbed(self, value_width: int) -> bool:
        """Counts a head's multiplications. Absorbing projects only the queries, but makes each score wider."""
        queries, keys = self.query.shape[2], self.mask.reach(self.query.shape[2])
        rank, head_width = self.latent.shape[-1], self.query.shape[-1] + value_width
        scores = queries * (keys - queries // 2)
        absorbed = queries * rank * head_width + scores * 2 * rank
        expanded = (keys + _DEQUANTIZING_COST) * rank * head_width + scores * head_width
        return queries == 1 or absorbed <= expanded

    def absorbed(self) -> torch.Tensor:
        batch, heads, length, _ = self.query.shape
        step = min(length, _TILE_QUERIES, self._fit(batch * heads * _TILE_KEYS))
        results = []
        for queries in _spans(length, step):
            query = self.weights.absorb(self.query[:, :, queries])
            average = _RunningAverage(query, self.latent.shape[-1])
            for keys in _spans(self.mask.reach(queries.stop), self._fit(batch * heads * step)):
                latent = self.latent[:, :, keys]
                average.add(self._scores(query, latent, slice(None), queries, keys), latent)
            results.append(self.weights.release(average.result().to(query.dtype)).transpose(1, 2))
        return torch.cat(results, dim=1).flatten(2)

    def expanded(self) -> torch.Tensor:
        batch, heads, length, _ = self.query.shape
        groups = _spans(heads, self._fit(batch * _TILE_QUERIES * _TILE_KEYS))
        return torch.cat([self._expanded_heads(group, length).transpose(1, 2) for group in groups], dim=2).flatten(2)

    def _expanded_heads(self, heads: slice, length: int) -> torch.Tensor:
        """Each tile of latents is expanded once, and meets every query that can see it."""
        weights = self.weights.dense(heads)
        averages = [
            (queries, _RunningAverage(self.query[:, heads, queries], weights[1].shape[-2]))
            for queries in _spans(length, _TILE_QUERIES)
        ]
        for keys in _spans(self.mask.reach(length), _TILE_KEYS):
            expanded = [self.latent[:, :, keys] @ weight.mT for weight in weights]
            for queries, average in averages:
                seen = slice(keys.start, min(keys.stop, self.mask.reach(queries.stop)))
                if seen.start < seen.stop:
                    key, value = (part[:, :, : seen.stop - seen.start] for part in expanded)
                    average.add(self._scores(self.query[:, heads, queries], key, heads, queries, seen), value)
        return torch.cat([average.result().to(self.query.dtype) for _, average in averages], dim=2)

    def _scores(
        self, query: torch.Tensor, key: torch.Tensor, heads: slice, queries: slice, keys: slice
    ) -> torch.Tensor:
        """A masked fp32 tile [batch, heads, queries, keys], from its query and key without their rotated parts."""
        scores = _product(query * self.scaling, key.mT).float()
        scores += _product(self.query_rope[:, heads, queries] * self.scaling, self.key_rope[:, :, keys].mT)
        return self.mask.apply(scores, heads, queries, keys)

    def _fit(self, scores: int) -> int:
        """How many times that many scores fit in a tile."""
        return max(1, (_CPU_TILE_SCORES if self.query.device == CPU else _GPU_TILE_SCORES) // scores)


class _RunningAverage:
    """softmax(scores) @ values, over keys that come a tile at a time."""

    def __init__(self, query: torch.Tensor, width: int) -> None:
        """All is allocated here. Sums made between tiles would each keep the heap from reusing a tile's room."""
        self._total = query.new_zeros((*query.shape[:-1], 1), dtype=torch.float32)
        self._weighted = self._total.new_zeros((*query.shape[:-1], width))
        # The largest score so far, to which the sums are relative. It is finite, so a fully masked row gives no NaN.
        self._peak = torch.full_like(self._total, torch.finfo(torch.float32).min)

    def add(self, scores: torch.Tensor, values: torch.Tensor) -> None:
        """Overwrites `scores`."""
        peak = scores.detach().amax(-1, keepdim=True).clamp(min=self._peak)
        weights, decay = scores.sub_(peak).exp_(), (self._peak - peak).exp()
        self._peak.copy_(peak)
        self._total.mul_(decay).add_(weights.sum(-1, keepdim=True))
        self._weighted.mul_(decay).add_(_product(weights.to(values.dtype), values))

    def result(self) -> torch.Tensor:
        return self._weighted / self._total.where(self._total > 0, 1)


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """left @ right. If all heads share `right`, they become rows of one product: broadcasting would copy it."""
    if right.shape[1] > 1:
        return left @ right
    return (left.flatten(1, 2) @ right[:, 0]).unflatten(1, left.shape[1:3])


def _spans(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))
