"""A second base for users' own linear operators, which reads their weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from ktransformers.kernels.devices import compute_dtype
from ktransformers.weights.loader import WeightLoader


class KLinearBase:
    """Goes beside BaseInjectedModule. The subclass writes `load` and `forward`."""

    def __init__(
        self,
        key: str | None = None,
        gguf_loader: WeightLoader | None = None,
        config: PreTrainedConfig | None = None,
        orig_module: nn.Module | None = None,
        device: str | None = None,
        **kwargs: Any,
    ) -> None:
        """What BaseInjectedModule's constructor has set may be left out."""
        self.key: str = key or self.key
        self.gguf_loader: WeightLoader = gguf_loader or self.gguf_loader
        self.config = config or getattr(self, "config", None)
        self.device: str = device or getattr(self, "device", "cpu")
        self.dtype = compute_dtype(torch.device(self.device))
        self.out_features, self.in_features = self.gguf_loader.shape(f"{self.key}.weight")
        self.has_bias = self.loaded = False

    def load_weight(
        self, override_key: str | Sequence[str] | None = None, device: str | None = None
    ) -> nn.Parameter | tuple[nn.Parameter, ...]:
        """The weight, dequantized; or the weight and the bias, if there is one. Of several keys the first counts."""
        key = override_key if isinstance(override_key, str) else (override_key or [self.key])[0]
        names = ["weight", "bias"] if self.gguf_loader.has_tensor(f"{key}.bias") else ["weight"]
        tensors = self.load_multi(key, names, device or self.device).values()
        weight, *bias = (nn.Parameter(tensor, requires_grad=False) for tensor in tensors)
        return (weight, *bias) if bias else weight

    def load_multi(self, key: str, keys: Sequence[str], device: str = "cpu") -> dict[str, torch.Tensor]:
        return {name: self.gguf_loader.load_gguf_tensor(f"{key}.{name}", device) for name in keys}
