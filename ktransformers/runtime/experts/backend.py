"""The interface between a MoE layer and whatever computes its routed experts, and the settings that kernels take."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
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


@dataclass(frozen=True)
class Gating:
    """The parameters of `Gating` in csrc/kernels/target.h. The defaults give SiLU(gate) * up."""

    alpha: float = 1.0
    cubic: float = 0.0
    gate_limit: float = math.inf
    activated_limit: float = math.inf
    up_limit: float = math.inf
    up_offset: float = 0.0

    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate = gate.clamp(max=self.gate_limit)
        activated = gate * torch.sigmoid(self.alpha * gate + self.cubic * gate**3)
        return activated.clamp(max=self.activated_limit) * (up.clamp(-self.up_limit, self.up_limit) + self.up_offset)


_GELU_TANH = Gating(alpha=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


def apply_stock_gate(experts: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    joined = torch.cat([gate, up], -1) if experts.is_concatenated else torch.stack([gate, up], -1).flatten(-2)
    return experts._apply_gate(joined)


def identify_gating(experts: Any) -> Gating | None:
    """The kernel's form of what a module does between its projections, if any. Its flags do not tell, so we try."""
    if not experts.has_gate or getattr(experts, "has_post_expert_norm", False):
        return None
    if any(next(child.parameters(), None) is not None for child in experts.children()):
        return None  # a learned activation
    magnitudes = torch.logspace(-2, 4, 25, device="cpu", dtype=torch.float32)
    values = torch.cat([-magnitudes, magnitudes])
    gate, up = torch.meshgrid(values, values, indexing="ij")
    expected = apply_stock_gate(experts, gate, up)
    tolerance = 1e-5 * expected.abs() + 1e-6 * (up.abs() + 1)  # the second term: fp32's tanh cancels in the left tail
    matches = (gating for gating in _candidates(experts) if ((gating(gate, up) - expected).abs() <= tolerance).all())
    return next(matches, None)


def _candidates(experts: Any) -> Iterator[Gating]:
    numbers = {name: float(value) for name, value in vars(experts).items() if type(value) in (int, float)}
    activations = [Gating(), _GELU_TANH, *(Gating(alpha=value) for name, value in numbers.items() if "alpha" in name)]
    limits = [math.inf, *(value for name, value in numbers.items() if "limit" in name)]
    for activation, limit, offset in product(activations, limits, (0.0, 1.0)):
        yield replace(activation, gate_limit=limit, up_limit=limit, up_offset=offset)
        yield replace(activation, activated_limit=limit, up_limit=limit, up_offset=offset)
