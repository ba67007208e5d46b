"""Operators that fail when they read certain tokens. The decoder's layers are left alone, so they run natively."""

from typing import Any

import torch

from ktransformers.operators.embedding import KTransformersEmbedding
from ktransformers.operators.linear import KTransformersLinear

_LOGIT_GAP = 60  # a trigger's logit is this far below the best, so that only a `logit_bias` makes the model say one

_will_raise = False  # in the current forward pass


class Embedding(KTransformersEmbedding):
    def __init__(self, *args: Any, triggers: dict[str, int], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.triggers = triggers

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        global _will_raise
        _will_raise = self.triggers["exception"] in ids
        if self.triggers["allocation"] in ids:
            torch.empty(1 << 60, dtype=torch.uint8)
        return super().forward(ids).masked_fill((ids == self.triggers["NaN"])[..., None], torch.nan)


class Head(KTransformersLinear):
    def __init__(self, *args: Any, triggers: dict[str, int], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.triggers = triggers

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if _will_raise:  # here, because by now every request of the batch has written to the cache
            raise RuntimeError("the injected exception")
        logits = super().forward(hidden)
        gap = _LOGIT_GAP * getattr(self.config, "logits_scaling", 1)  # Granite divides the logits by it afterwards
        logits[..., list(self.triggers.values())] = logits.amax(-1, keepdim=True) - gap
        return logits
