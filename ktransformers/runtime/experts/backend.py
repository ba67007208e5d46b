"""The interface between a MoE layer and whatever computes its routed experts, and the settings that kernels take."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

import torch
from torch import nn

from ktransformers.kernels import cpu

RoutedTokens = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # hidden, topk_ids, topk_weights


@dataclass(frozen=True)
class RouterConfig:
    """How a router chooses experts from its logits. csrc/stack/router.h explains the fields."""

    top_k: int
    scoring_func: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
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
    """The parameters of `Gating` in csrc/kernels/target.h. The defaults give SiLU(gate) * up.

    An MLP without a gate passes the result of its up projection as both arguments.
    """

    alpha: float = 1.0
    cubic: float = 0.0
    gate_limit: float = math.inf
    activated_limit: float = math.inf
    up_limit: float = math.inf
    up_offset: float = 0.0
    gate_floor: float = -math.inf

    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate = gate.clamp(self.gate_floor, self.gate_limit)
        activated = gate * torch.sigmoid(self.alpha * gate + self.cubic * gate**3)
        return activated.clamp(max=self.activated_limit) * (up.clamp(-self.up_limit, self.up_limit) + self.up_offset)


_GELU_TANH = Gating(alpha=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
_RELU = Gating(alpha=1e30, gate_floor=0.0)  # so steep that the sigmoid is 1 above the floor
_ACTIVATIONS = (Gating(), _GELU_TANH, _RELU)


def apply_stock_gate(experts: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    joined = torch.cat([gate, up], -1) if experts.is_concatenated else torch.stack([gate, up], -1).flatten(-2)
    return experts._apply_gate(joined)


def identify_gating(experts: Any) -> Gating | None:
    """The kernels' form of what a module does between its projections, if any. Its flags do not tell, so we try."""
    if getattr(experts, "has_post_expert_norm", False) or any(map(_is_learned, experts.children())):
        return None
    if not experts.has_gate:
        return mlp_gating(experts.act_fn, has_gate=False)
    gate, up = _sample_inputs()
    return _first_match(_candidates(experts), gate, up, apply_stock_gate(experts, gate, up))


def mlp_gating(act_fn: Callable[[torch.Tensor], torch.Tensor], has_gate: bool) -> Gating | None:
    """The kernels' form of `act_fn(gate) * up`, or without a gate of `act_fn(up)`, if they have one."""
    if _is_learned(act_fn):
        return None
    gate, up = _sample_inputs()
    activated = act_fn(gate.clone())  # it may work in place
    if has_gate:
        return _first_match(_ACTIVATIONS, gate, up, activated * up)
    # ReLU squared is ReLU(x) * x. For a plain activation, the second factor is clamped to 1.
    plain = (replace(activation, up_limit=0.0, up_offset=1.0) for activation in _ACTIVATIONS)
    return _first_match([_RELU, *plain], gate, gate, activated)


def _is_learned(activation: object) -> bool:
    return isinstance(activation, nn.Module) and next(activation.parameters(), None) is not None


def _sample_inputs() -> tuple[torch.Tensor, ...]:
    """Gate and up, in every pair of signs and magnitudes."""
    magnitudes = torch.logspace(-2, 4, 25, device="cpu", dtype=torch.float32)
    values = torch.cat([-magnitudes, magnitudes])
    return torch.meshgrid(values, values, indexing="ij")


def _first_match(
    candidates: Iterable[Gating], gate: torch.Tensor, up: torch.Tensor, expected: torch.Tensor
) -> Gating | None:
    tolerance = 1e-5 * expected.abs() + 1e-6 * (up.abs() + 1)  # the second term: fp32's tanh cancels in the left tail
    return next((gating for gating in candidates if ((gating(gate, up) - expected).abs() <= tolerance).all()), None)


def _candidates(experts: Any) -> Iterator[Gating]:
    numbers = {name: float(value) for name, value in vars(experts).items() if type(value) in (int, float)}
    activations = [*_ACTIVATIONS, *(Gating(alpha=value) for name, value in numbers.items() if "alpha" in name)]
    limits = [math.inf, *(value for name, value in numbers.items() if "limit" in name)]
    for activation, limit, offset in product(activations, limits, (0.0, 1.0)):
        yield replace(activation, gate_limit=limit, up_limit=limit, up_offset=offset)
        yield replace(activation, activated_limit=limit, up_limit=limit, up_offset=offset)
