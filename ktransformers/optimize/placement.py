"""What a plan says about one module."""

from dataclasses import dataclass

import torch

from ktransformers.operators.base_operator import BaseInjectedModule
from ktransformers.optimize.rules import Rule


@dataclass(frozen=True)
class Holding:
    """One tensor, as it will lie in memory."""

    type: str
    stored_type: str
    bytes: int  # 0 if it is tied to an earlier one
    weights: int


@dataclass(frozen=True)
class Placement:
    key: str
    device: torch.device
    holdings: tuple[Holding, ...]
    rule: Rule | None = None
    is_matched: bool = False  # if not, `rule` is the one that took an ancestor, and this module with it
    op: str | None = None
    out_device: torch.device | None = None

    @property
    def operator(self) -> type[BaseInjectedModule] | None:
        return self.rule.operator if self.rule and self.is_matched else None

    @property
    def bytes(self) -> int:
        return sum(holding.bytes for holding in self.holdings)
