"""Where custom operators import the class of their `gguf_loader` from."""

from ktransformers.legacy.custom_operators import GGUFLoader

__all__ = ["GGUFLoader"]
