"""`custom_loader`, by the name that it had before KTransformers 0.3."""

from ktransformers.legacy.custom_operators import GGUFLoader

__all__ = ["GGUFLoader"]
