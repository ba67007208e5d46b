"""Operators that fail when they read certain tokens. The decoder's layers are left alone, so they run natively."""

from typing import Any

import torch

from ktransformers.operators.embedding import KTransformersEmbedding
from ktransformers.operators.linear import KTransformersLinear

_RARITY = 60  # a cue's logit is this far below the best, so that only a `logit_bias` makes the model say one

_is_doomed = False  # the pass under way


class Embedding(KTransformersEmbedding):
    def __init__(self, *args: Any, cues: dict[str, int], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.cues = cues

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        global _is_doomed
        _is_doomed = self.cues["exception"] in ids
        if self.cues["allocation"] in ids:
            torch.empty(1 << 60, dtype=torch.uint8)
        return super().forward(ids).masked_fill((ids == self.cues["NaN"])[..., None], torch.nan)


class Head(KTransformersLinear):
    def __init__(self, *args: Any, cues: dict[str, int], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.cues = cues

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if _is_doomed:  # here, because by now every request of the batch has written to the cache
            raise RuntimeError("the injected exception")
        logits = super().forward(hidden)
        gap = _RARITY * getattr(self.config, "logits_scaling", 1)  # Granite divides the logits by it afterwards
        logits[..., list(self.cues.values())] = logits.amax(-1, keepdim=True) - gap
        return logits
