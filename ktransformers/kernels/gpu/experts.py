"""Routed experts on a GPU, in any weight format. A pair is one token with one of its experts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.matrix import Inputs, Multiplier, Segments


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
    biased = scores if bias is None else scores + tl.load(bias + expert, exists, 0).to(tl.float32)
    # A NaN comes first. Thus every id is valid, and the weights pass it on to where it is reported.
    biased = tl.where(exists, tl.where(biased == biased, biased, float("inf")), -float("inf"))
    if GROUPS > 1:
        biased = tl.where(_is_among_best(biased, member, group, TOP_GROUPS, VOTES), biased, -float("inf"))

    choice = tl.arange(0, CHOICES)
    chosen, gates = tl.zeros((CHOICES,), tl.int32), tl.zeros((CHOICES,), tl.float32)
    for rank in range(TOP_K):
        best = tl.min(tl.where(exists & (biased == tl.max(biased)), expert, groups * size))
        is_best = exists & (expert == best)
        chosen = tl.where(choice == rank, best, chosen)
        gates = tl.where(choice == rank, tl.sum(tl.where(is_best, scores, 0)), gates)
        biased = tl.where(is_best, -float("inf"), biased)
    gates *= scale / (tl.sum(gates) + 1e-20) if NORMALIZES else scale
    tl.store(ids + token * TOP_K + choice, chosen, choice < TOP_K)
    tl.store(weights + token * TOP_K + choice, gates, choice < TOP_K)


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


# For one projection: experts' matrices on the GPU, each with the pairs that they serve.
Pieces = Iterable[tuple[torch.Tensor, Segments]]


@dataclass(frozen=True)
class ExpertKernels:
    """All about a layer's experts but their matrices. Sequences are in the order gate, up, down."""

    multipliers: Sequence[Multiplier]
    biases: Sequence[torch.Tensor | None]
    gating: tuple[float, ...]

    def apply(self, hidden: torch.Tensor, experts: torch.Tensor, pieces: Sequence[Pieces], out: torch.Tensor) -> None:
        """Writes the rows of `out` [pairs, hidden] that the pieces serve. `experts` is each pair's."""

        def project(projection: int, inputs: Inputs, target: torch.Tensor) -> None:
            for matrices, segments in pieces[projection]:
                self.multipliers[projection].multiply(matrices, inputs, self.biases[projection], target, segments)

        gate, up, down = self.multipliers
        gated, factors = (hidden.new_empty((len(experts), gate.rows)) for _ in range(2))
        inputs = gate.shuffle(hidden, experts=experts)
        project(0, inputs, gated)
        project(1, inputs if up.orders is gate.orders else up.shuffle(hidden, experts=experts), factors)
        project(2, down.shuffle(gated, factors, self.gating), out)


def sort_pairs(experts: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The `bounds` and `order` of Segments, without the host's help."""
    ranked, order = experts.sort(stable=True)
    all_ids = torch.arange(count + 1, dtype=experts.dtype, device=experts.device)
    return torch.searchsorted(ranked, all_ids, out_int32=True), order.int()


def combine(
    gpu: Gpu,
    results: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
    expert_map: torch.Tensor,
    from_cpu: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """out = from_cpu + the weighted `results` of the pairs whose expert has a slot. `from_cpu` may be in pinned RAM."""
    (tokens, width), top_k, block = out.shape, ids.shape[1], 512
    arguments = results, ids, weights, expert_map, from_cpu, out, width, top_k
    gpu.launch(_combine_kernel, (tokens, cdiv(width, block)), *arguments, CHOICES=next_power_of_2(top_k), BLOCK=block)


@triton.jit
def _combine_kernel(
    results: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    expert_map: tl.tensor,
    from_cpu: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    top_k: tl.tensor,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if from_cpu is not None:
        total += tl.load(from_cpu + token * width + column, column < width, 0)
    if results is not None:
        choice = tl.arange(0, CHOICES)[:, None]
        pair, exists = token * top_k + choice, choice < top_k
        is_here = tl.load(expert_map + tl.load(ids + pair, exists, 0), exists, -1) >= 0
        rows = tl.load(results + pair * width + column[None, :], is_here & (column < width)[None, :], 0)
        total += tl.sum(rows.to(tl.float32) * tl.load(weights + pair, is_here, 0), 0)
    tl.store(out + token * width + column, total, column < width)
