"""Chooses each token's experts. For a few tokens, the same launch computes the router's logits first."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton import next_power_of_2

from ktransformers.kernels.gpu.activation import softplus
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.matrix import is_last_to_arrive

FUSED_TOKENS = 16  # each of them reads the router's weights again, from the L2 cache
_ROUTER_COLUMNS = 1024  # at a time


class RouterProduct(NamedTuple):
    hidden: torch.Tensor  # [at most FUSED_TOKENS, width]
    weights: torch.Tensor  # [experts, width], contiguous
    bias: torch.Tensor | None
    arrivals: torch.Tensor  # int32 [FUSED_TOKENS], zero between launches


class ExpertsByToken(NamedTuple):
    table: torch.Tensor  # [vocabulary, top_k], contiguous
    token_ids: torch.Tensor  # [tokens], all within the vocabulary


def route(
    gpu: Gpu,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
    product: RouterProduct | None = None,
    expert_scales: torch.Tensor | None = None,
    by_token: ExpertsByToken | None = None,
    *,
    top_k: int,
    scoring_func: str,
    normalizes: bool,
    scale: float,
    groups: int,
    top_groups: int,
    group_votes: int,
) -> None:
    """From fp32 logits [tokens, experts] into ids and weights [tokens, top_k]. `product` fills `logits` first."""
    groups = groups if top_groups < groups else 1
    size = logits.shape[1] // groups
    gpu.launch(
        _route_kernel,
        (len(logits), logits.shape[1] if product else 1),
        *(product, logits, bias, expert_scales, by_token, ids, weights),
        *(product.hidden.shape[1] if product else 0, groups, size, float(scale)),
        HAS_PRODUCT=product is not None,
        TOP_K=top_k,
        SCORING=scoring_func,
        NORMALIZES=normalizes,
        TOP_GROUPS=top_groups,
        VOTES=group_votes,
        GROUPS=next_power_of_2(groups),
        SIZE=next_power_of_2(size),
        CHOICES=next_power_of_2(top_k),
        COLUMNS=_ROUTER_COLUMNS,
        num_warps=1,  # so that the many reductions need no barriers
    )


@triton.jit
def _route_kernel(
    product: tl.tuple,
    logits: tl.tensor,
    bias: tl.tensor,
    expert_scales: tl.tensor,
    by_token: tl.tuple,
    ids: tl.tensor,
    weights: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    HAS_PRODUCT: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZES: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    VOTES: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    CHOICES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `product`, a program for each expert computes its logit, and the last of a token's goes on to choose."""
    token, group, member = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)[:, None], tl.arange(0, SIZE)[None, :]
    if HAS_PRODUCT:
        tl.store(logits + token * groups * size + tl.program_id(1), _logit(product, token, width, COLUMNS))
        if not is_last_to_arrive(product.arrivals + token, groups * size):
            return
    expert, exists = group * size + member, (group < groups) & (member < size)
    scores = tl.load(logits + token * groups * size + expert, exists, -float("inf"), cache_modifier=".cg")
    if SCORING == "sigmoid":
        scores = tl.sigmoid(scores)
    elif SCORING == "sqrtsoftplus":
        scores = tl.sqrt(softplus(scores))
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    biased = scores if bias is None else scores + tl.load(bias + expert, exists, 0).to(tl.float32)
    # A NaN comes first. Thus every id is valid, and the weights pass it on to where it is reported.
    biased = tl.where(exists, tl.where(biased == biased, biased, float("inf")), -float("inf"))
    if GROUPS > 1:
        biased = tl.where(_is_among_best(biased, member, group, TOP_GROUPS, VOTES), biased, -float("inf"))

    choice = tl.arange(0, CHOICES)
    chosen, gates = tl.zeros((CHOICES,), tl.int32), tl.zeros((CHOICES,), tl.float32)
    for rank in range(TOP_K):
        if by_token is None:
            best = tl.min(tl.where(exists & (biased == tl.max(biased)), expert, groups * size))
        else:
            best = tl.load(by_token.table + tl.load(by_token.token_ids + token) * TOP_K + rank).to(tl.int32)
        is_best = exists & (expert == best)
        chosen = tl.where(choice == rank, best, chosen)
        gates = tl.where(choice == rank, tl.sum(tl.where(is_best, scores, 0)), gates)
        biased = tl.where(is_best, -float("inf"), biased)
    gates *= scale / (tl.sum(gates) + 1e-20) if NORMALIZES else scale
    if expert_scales is not None:
        gates *= tl.load(expert_scales + chosen).to(tl.float32)
    tl.store(ids + token * TOP_K + choice, chosen, choice < TOP_K)
    tl.store(weights + token * TOP_K + choice, gates, choice < TOP_K)


@triton.jit
def _logit(product: tl.tuple, token: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    expert, totals = tl.program_id(1), tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        hidden = tl.load(product.hidden + token * width + column, column < width, 0).to(tl.float32)
        totals += hidden * tl.load(product.weights + expert * width + column, column < width, 0).to(tl.float32)
    logit = tl.sum(totals)
    if product.bias is not None:
        logit += tl.load(product.bias + expert).to(tl.float32)
    return logit


@triton.jit
def _is_among_best(
    biased: tl.tensor, member: tl.tensor, group: tl.tensor, TOP_GROUPS: tl.constexpr, VOTES: tl.constexpr
) -> tl.tensor:
    """For each group, by the sum of its best VOTES. Ties go to the earlier one."""
    totals = tl.zeros(group.shape, tl.float32)
    for _ in tl.static_range(VOTES):
        best, place = tl.max(biased, 1, return_indices=True, keep_dims=True)
        totals += best
        biased = tl.where(member == place, -float("inf"), biased)
    others = tl.trans(totals)
    beats = (others > totals) | ((others == totals) & (tl.trans(group) < group))
    return tl.sum(beats.to(tl.int32), 1, keep_dims=True) < TOP_GROUPS
