"""Float weights as 4-bit groups, for a rule that names KLinearMarlin."""

import numpy as np
import torch

from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.types import INTEGERS, GroupType, Rows, WeightType, group_type, pack_nibbles


def in_four_bits(tensor: LazyTensor) -> LazyTensor:
    """Floats in the largest groups that divide their width. Anything else is left as it is."""
    size = next((size for size in (128, 64, 32) if tensor.columns % size == 0), None)
    is_float = tensor.type.is_float and tensor.stored_type.is_float
    return _Rounded(tensor, group_type(INTEGERS[4], size, torch.float32, True)) if size and is_float else tensor


class _Rounded(LazyTensor):
    """To the nearest of 16 even steps that span each group, and include zero."""

    type: GroupType

    def __init__(self, source: LazyTensor, kind: GroupType) -> None:
        super().__init__(source.name, kind, source.shape)
        self.source = source

    @property
    def stored_type(self) -> WeightType:
        return self.source.stored_type

    def read(self, start: int, stop: int) -> Rows:
        groups = self.source.decode(start, stop).float().unflatten(1, (-1, self.type.block_columns))
        low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
        scales = ((high - low) / 15).clamp(min=torch.finfo(torch.float32).tiny)
        zeros = (-low / scales).round()
        codes = (groups / scales).round_().add_(zeros).clamp_(0, 15).byte().flatten(1).numpy()
        return self.type.join(
            pack_nibbles(codes), scales[..., 0], zeros[..., 0].byte().numpy(), np.arange(scales.shape[1])
        )
