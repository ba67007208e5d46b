"""The options that `optimize_and_load_gguf`, `load` and every command share."""

import operator
from dataclasses import dataclass, fields
from typing import Any

from ktransformers.errors import KTransformersError, unknown_name
from ktransformers.kernels import devices
from ktransformers.weights.files import Source

QUANTIZE_CHOICES = ("q8_0", "q4_0")


@dataclass
class Options:
    threads: int | None = None  # by default, one for each usable physical core
    device: str | None = None  # of what no rule places; "cpu" overrides the rules too
    quantize: str | None = None  # rounds float weights while loading
    expert_weights: Source | None = None  # a second source, for the routed experts
    fuse: bool = True  # runs whole decoder layers as native steps

    def __post_init__(self) -> None:
        if self.threads is not None:
            if isinstance(self.threads, bool) or not hasattr(self.threads, "__index__") or self.threads < 1:
                raise KTransformersError(f"threads must be a whole number of at least 1, not {self.threads!r}.")
            self.threads = operator.index(self.threads)
        if not isinstance(self.fuse, bool):
            raise KTransformersError(f"fuse must be True or False, not {self.fuse!r}.")
        if self.device is not None:
            self.device = devices.normalize_name(self.device)
        if self.quantize is not None:
            if str(self.quantize).lower() not in QUANTIZE_CHOICES:
                raise KTransformersError(unknown_name("quantize type", self.quantize, QUANTIZE_CHOICES))
            self.quantize = self.quantize.lower()

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any], default_device: object = None) -> "Options":
        known = [field.name for field in fields(cls)]
        for name in keywords:
            if name not in known:
                raise KTransformersError(unknown_name("option", name, known))
        options = cls(**keywords)
        if default_device is not None:
            device = devices.normalize_name(default_device)
            if options.device not in (None, device):
                raise KTransformersError(f"default_device={device!r} and device={options.device!r} disagree. Give one.")
            options.device = device
        return options
