"""What the native decoder stack has to be told about a family's layers."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Routing:
    """The settings of `Router` in csrc/stack/router.h."""

    top_k: int
    is_sigmoid: bool = False
    normalizes: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_votes: int = 1

    @classmethod
    def of_deepseek_v3(cls, router: Any) -> "Routing":
        votes = 2 if router.topk_group < router.num_group else 1
        scale, groups = router.routed_scaling_factor, (router.num_group, router.topk_group, votes)
        return cls(router.top_k, True, bool(router.norm_topk_prob), scale, *groups)


def child(module: Any, *names: str) -> Any:
    """The one that the module has, or None."""
    return next((found for name in names if (found := getattr(module, name, None)) is not None), None)
