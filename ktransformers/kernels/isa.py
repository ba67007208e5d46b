"""Chooses the instruction set."""

import os

from ktransformers.errors import KTransformersError, unknown_name
from ktransformers.kernels.extension import native


def select_isa(bf16_products: bool = False) -> str:
    """The fastest, or the one in KTRANSFORMERS_ISA."""
    supported = native.supported_isas()
    isa = os.environ.get("KTRANSFORMERS_ISA", "").strip().lower() or supported[0]
    if isa not in supported:
        raise KTransformersError(f"KTRANSFORMERS_ISA: on this CPU, {unknown_name('instruction set', isa, supported)}")
    return isa
