"""What a plan says about one module."""

from dataclasses import dataclass, field

import torch

from ktransformers.operators._gpu.setup import ExpertShare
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
    prefill_device: torch.device | None = None  # if the rule names one
    gpu: torch.device | None = None  # that shares the work of weights in RAM
    share: ExpertShare = field(default_factory=ExpertShare)
    is_away: bool = False  # its layer has been sent to another device than the default

    @property
    def input_device(self) -> torch.device:
        return self.gpu or self.device

    @property
    def operator(self) -> type[BaseInjectedModule] | None:
        return self.rule.operator if self.rule and self.is_matched else None

    @property
    def bytes(self) -> int:
        return sum(holding.bytes for holding in self.holdings)
