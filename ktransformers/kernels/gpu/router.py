"""Chooses each token's experts, as `Router` in csrc/stack/router.h does."""

import torch
import triton
import triton.language as tl
from triton import next_power_of_2

from ktransformers.kernels.gpu.device import Gpu


def route(
    gpu: Gpu,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
    *,
    top_k: int,
    is_sigmoid: bool,
    normalizes: bool,
    scale: float,
    groups: int,
    top_groups: int,
    group_votes: int,
) -> None:
    """From fp32 logits [tokens, experts] into ids and weights [tokens, top_k]."""
    groups = groups if top_groups < groups else 1
    size = logits.shape[1] // groups
    gpu.launch(
        _route_kernel,
        (len(logits),),
        *(logits, bias, ids, weights, groups, size, float(scale)),
        TOP_K=top_k,
        IS_SIGMOID=is_sigmoid,
        NORMALIZES=normalizes,
        TOP_GROUPS=top_groups,
        VOTES=group_votes,
        GROUPS=next_power_of_2(groups),
        SIZE=next_power_of_2(size),
        CHOICES=next_power_of_2(top_k),
        num_warps=1,  # so that the many reductions need no barriers
    )


@triton.jit
def _route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    groups: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    NORMALIZES: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    VOTES: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    token, group, member = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)[:, None], tl.arange(0, SIZE)[None, :]
    expert, exists = group * size + member, (group < groups) & (member < size)
    scores = tl.load(logits + token * groups * size + expert, exists, -float("inf"))
    if IS_SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits = scores if bias is None else scores + tl.load(bias + expert, exists, 0).to(tl.float32)
    # A NaN comes first. Thus every id is valid, and the weights pass it on to where it is reported.
    merits = tl.where(exists, tl.where(merits == merits, merits, float("inf")), -float("inf"))
    if GROUPS > 1:
        merits = tl.where(_is_among_best(merits, member, group, TOP_GROUPS, VOTES), merits, -float("inf"))

    choice = tl.arange(0, CHOICES)
    chosen, shares = tl.zeros((CHOICES,), tl.int32), tl.zeros((CHOICES,), tl.float32)
    for rank in range(TOP_K):
        best = tl.min(tl.where(exists & (merits == tl.max(merits)), expert, groups * size))
        is_best = exists & (expert == best)
        chosen = tl.where(choice == rank, best, chosen)
        shares = tl.where(choice == rank, tl.sum(tl.where(is_best, scores, 0)), shares)
        merits = tl.where(is_best, -float("inf"), merits)
    shares *= scale / (tl.sum(shares) + 1e-20) if NORMALIZES else scale
    tl.store(ids + token * TOP_K + choice, chosen, choice < TOP_K)
    tl.store(weights + token * TOP_K + choice, shares, choice < TOP_K)


@triton.jit
def _is_among_best(
    merits: tl.tensor, member: tl.tensor, group: tl.tensor, TOP_GROUPS: tl.constexpr, VOTES: tl.constexpr
) -> tl.tensor:
    """For each group, by the sum of its best VOTES. Ties go to the earlier one."""
    totals = tl.zeros(group.shape, tl.float32)
    for _ in tl.static_range(VOTES):
        best, place = tl.max(merits, 1, return_indices=True, keep_dims=True)
        totals += best
        merits = tl.where(member == place, -float("inf"), merits)
    others = tl.trans(totals)
    beats = (others > totals) | ((others == totals) & (tl.trans(group) < group))
    return tl.sum(beats.to(tl.int32), 1, keep_dims=True) < TOP_GROUPS
