"""Where KTransformers' scripts import these from."""

from ktransformers.legacy.generation import InferenceState, prefill_and_generate

__all__ = ["InferenceState", "prefill_and_generate"]
