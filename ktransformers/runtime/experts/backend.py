"""The interface between a MoE layer and whatever computes its routed experts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from ktransformers.kernels import cpu

RoutedTokens = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # hidden, topk_ids, topk_weights


@dataclass(frozen=True)
class RouterConfig:
    """How a router chooses experts from its logits. csrc/stack/router.h explains the fields."""

    top_k: int
    is_sigmoid: bool = False
    normalizes: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_votes: int = 1

    @classmethod
    def of_deepseek_v3(cls, router: Any) -> "RouterConfig":
        votes = 2 if router.topk_group < router.num_group else 1
        scale, groups = router.routed_scaling_factor, (router.num_group, router.topk_group, votes)
        return cls(router.top_k, True, bool(router.norm_topk_prob), scale, *groups)


class ExpertsBackend(ABC):
    """Computes the weighted sum of each token's experts.

    `hidden` is [tokens, hidden_size], and `topk_ids` and `topk_weights` are [tokens, top_k]. The id `count` means
    "no expert", so several backends can each take some of the experts, and their results can be added.
    """

    native: cpu.native.ExpertsBackend | None = None  # the same experts, for C++ to call

    def __init__(self, count: int, hidden_size: int) -> None:
        self.count, self.hidden_size = count, hidden_size

    def submit(self, hidden: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> Any:
        """Starts the work that can go on without the caller, and returns what `wait` needs: by default, the inputs.

        The inputs must stay unchanged until `wait` returns.
        """
        return hidden, topk_ids, topk_weights

    @abstractmethod
    def wait(self, pending: Any) -> torch.Tensor:
        """Does the rest, and returns [tokens, hidden_size]."""

    def __call__(self, hidden: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        return self.wait(self.submit(hidden, topk_ids, topk_weights))


class StockModuleExperts(ExpertsBackend):
    """Runs the stock module on its own dense weights."""

    def __init__(self, module: Any) -> None:
        count, *shape = module.down_proj.shape
        super().__init__(count, shape[1] if module.is_transposed else shape[0])
        self._module = module

    def wait(self, pending: RoutedTokens) -> torch.Tensor:
        return self._module(*pending)
