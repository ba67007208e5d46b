"""A twin is a shallow copy of a stock module with other children, so that its own `forward` calls our code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Layer = Callable[..., Any]


class StandIn:
    """What a twin calls in place of a child. A stock loop may read the child's attributes too."""

    def __init__(self, run: Layer, child: Any) -> None:
        self._run, self._child = run, child

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_child"), name)


def twin_of(module: nn.Module, **replacements: Any) -> Any:
    """It shares the module's hooks, and all children but those."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **replacements)
    vars(twin).pop("_call_impl", None)  # our guards, which would call the original
    if vars(twin).get("forward") is vars(twin).get("_guarded_forward"):
        vars(twin).pop("forward", None)
    return twin


def skip(hidden: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return hidden
