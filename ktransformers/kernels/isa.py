"""Chooses the instruction set: the fastest that this CPU runs, and that computes what the portable kernels do."""

import os

from ktransformers.errors import KTransformersError, unknown_name, warn
from ktransformers.kernels.extension import native
from ktransformers.kernels.isa_check import PORTABLE, find_disagreement

_NAMES = ("amx", "avx512", "avx_vnni", "avx2", "neon", PORTABLE)  # on any machine


def select_isa(bf16_products: bool = False) -> str:
    """KTRANSFORMERS_ISA names the first one to try."""
    supported = native.supported_isas()
    forced = os.environ.get("KTRANSFORMERS_ISA", "").strip().lower() or supported[0]
    if forced not in supported:
        raise KTransformersError(f"KTRANSFORMERS_ISA: {_why_not(forced, supported)}")

    isa, *others = supported[supported.index(forced) :]
    while isa != PORTABLE and (disagreement := find_disagreement(isa, bf16_products)):
        warn(f"the {isa} kernels are wrong on this CPU: {disagreement}. Using {others[0]} instead. Please report this.")
        isa, *others = others
    if bf16_products and not native.has_bf16_products(isa):
        warn(f"bf16_products has no effect with the {isa} kernels on this CPU. It needs AMX, or AVX-512 with BF16.")
    return isa


def _why_not(isa: str, supported: list[str]) -> str:
    if isa in _NAMES:
        return f"this CPU lacks {isa}, or the operating system has not enabled it. It runs: {', '.join(supported)}."
    return unknown_name("instruction set", isa, supported)
