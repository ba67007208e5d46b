"""Attention on a GPU: paged decode and bounded-memory prefill, by FlashInfer, Triton or torch."""

from ktransformers.kernels.gpu.attention.base import (
    BLOCK_SIZE,
    Backend,
    DecodeMetadata,
    Decoder,
    GroupedShape,
    LatentShape,
    Shape,
)
from ktransformers.kernels.gpu.attention.choice import BACKENDS, choose_backend

__all__ = [
    "BACKENDS",
    "BLOCK_SIZE",
    "Backend",
    "DecodeMetadata",
    "Decoder",
    "GroupedShape",
    "LatentShape",
    "Shape",
    "choose_backend",
]
