"""Dense Llama models."""

import numpy as np
import torch

from ktransformers.families.base import Family
from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor


class Llama(Family):
    model_type = "llama"
    architecture = "llama"

    def read(self, block: str, name: str) -> LazyTensor:
        tensor = super().read(block, name)
        if name.startswith("attn_q."):
            return _pairs_to_halves(tensor, self.config.num_attention_heads)
        if name.startswith("attn_k."):
            return _pairs_to_halves(tensor, self.config.num_key_value_heads)
        return tensor


def _pairs_to_halves(tensor: LazyTensor, heads: int) -> LazyTensor:
    """llama.cpp rotates adjacent rows of a head together, and transformers row i with row i + half."""
    if tensor.shape[0] % (2 * heads):
        return tensor  # from another model, as the check of shapes will say
    order = np.arange(tensor.shape[0]).reshape(heads, -1, 2).swapaxes(1, 2).ravel()
    if len(tensor.shape) == 1:
        return views.Computed(tensor.name, tensor.type, tensor.shape, lambda: tensor.to_torch(torch.float32)[order])
    return views.Selected(tensor, tensor.shape, order.take)
