"""Notices what a user has done to a module that a native program would miss."""

import operator
from itertools import chain
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module


class Watch:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._modules = list(module.modules())
        self._state = self._current_state()
        self.hooks = [hooks for each in self._modules for hooks in hooks_of(each)]

    def is_changed(self) -> bool:
        """Whether an attribute, a child, a parameter or a buffer has been set since."""
        state = self._current_state()
        return len(state) != len(self._state) or not all(map(operator.is_, state, self._state))

    def _current_state(self) -> list[Any]:
        holders = (
            holder
            for module in self._modules
            for holder in (vars(module), module._modules, module._parameters, module._buffers)
        )
        return list(chain.from_iterable(holder.values() for holder in holders))


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


def any_hook(hooks: list[dict[int, Any]]) -> bool:
    """transformers leaves its recording hooks in place for good, and they do nothing unless outputs are asked for."""
    return any(
        getattr(hook, "__name__", "") != "output_capturing_hook"
        for each in filter(None, hooks)
        for hook in each.values()
    )


def any_global_hook() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)
