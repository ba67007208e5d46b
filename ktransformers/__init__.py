"""Run huge mixture-of-experts models on one workstation, inside stock Hugging Face transformers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ktransformers.errors import KTransformersError

if TYPE_CHECKING:
    from ktransformers.optimize.optimize import causal_lm, load, load_config, load_tokenizer, optimize_and_load_gguf

__all__ = ["KTransformersError", "causal_lm", "load", "load_config", "load_tokenizer", "optimize_and_load_gguf"]


def __getattr__(name: str) -> Any:
    # Imported on first use: torch and transformers take seconds, which `ktransformers --help` should not.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("ktransformers.optimize.optimize"), name)
