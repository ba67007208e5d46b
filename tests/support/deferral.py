"""Expert deferral on any model, by hooks. Tokens do not affect each other's, so a whole text can go through at once."""

from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def deferring(model, count, first_token=0):
    """From `first_token` on, each token's `count` lightest experts are added to the next layer's result."""
    layers = [module for name, module in model.named_modules() if name.endswith(".experts")]
    late = {}

    def defer(module, inputs, whole):
        hidden, ids, weights = inputs
        is_late = torch.zeros_like(ids, dtype=torch.bool).scatter_(1, weights.argsort()[:, :count], True)
        is_late[: len(ids) if module is layers[-1] else first_token] = False
        arrived, late["sum"] = late.get("sum", 0), module.forward(hidden, ids, weights * is_late)
        return whole - (late.pop("sum") if module is layers[-1] else late["sum"]) + arrived

    with ExitStack() as hooks:
        for module in layers:
            hooks.enter_context(module.register_forward_hook(defer))
        yield
