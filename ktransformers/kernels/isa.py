"""Chooses the instruction set: the fastest that this CPU runs, and that computes what the portable kernels do."""

import os
from functools import cache

import gguf
import numpy as np
from numpy.typing import NDArray

from ktransformers.errors import KTransformersError, unknown_name, warn
from ktransformers.kernels.extension import native

PORTABLE = "portable"

_TYPES = ("BF16", "F16", "Q8_0", "Q4_K", "Q6_K", "IQ2_XS")  # one for each kind of decoding and arithmetic
_BATCHES = (1, 5, 19, 67)  # each may have kernels of its own
_ROWS, _COLUMNS, _HEAD = 32, 256, 32
_FP32_SUMS, _BF16_PRODUCTS = 1e-4, 2e-2

Floats = NDArray[np.float32]


def find_disagreement(isa: str, bf16_products: bool) -> str | None:
    tolerance = _BF16_PRODUCTS if bf16_products else _FP32_SUMS
    for (name, actual), expected in zip(_results(isa, bf16_products).items(), _results(PORTABLE).values(), strict=True):
        error = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
        if not error.max() <= tolerance:
            return f"{name} is off by {error.max():.2g}"
    return None


@cache
def _results(isa: str, bf16_products: bool = False) -> dict[str, Floats]:
    """A row a token."""
    cpu = native.Cpu(isa, 1, bf16_products=bf16_products)
    inputs = np.random.default_rng(0).standard_normal((max(_BATCHES), _COLUMNS), np.float32)
    results = {}
    for type in _TYPES:
        matrix = native.Matrix(type, 1, _ROWS, _COLUMNS)
        cpu.pack(matrix, 0, 0, _random_rows(type))
        for tokens in _BATCHES:
            results[f"a product of {tokens} x {type}"] = cpu.linear(matrix, 0, inputs[:tokens])
    for tokens in (1, 67):
        results[f"attention over {tokens}"] = _attend(cpu, inputs[:tokens, : 3 * _HEAD].copy())
    return results


@cache
def _random_rows(type: str) -> NDArray[np.uint8]:
    random, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[type]
    block_columns, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if block_columns < _COLUMNS:
        return gguf.quantize(random.standard_normal((_ROWS, _COLUMNS), np.float32), kind).view(np.uint8)
    # gguf-py cannot write these. No fp16 scale is infinite, or tiny, if all odd bytes are like this.
    blocks = random.integers(256, size=(_ROWS, block_bytes), dtype=np.uint8)
    blocks[:, 1::2] = blocks[:, 1::2] & 0x87 | 0x20
    return blocks


def _attend(cpu: native.Cpu, hidden: Floats) -> Floats:
    """A norm, attention with one head, and a gated activation."""
    tokens, width = hidden.shape
    program = native.Program(width)
    normalized = program.add_register(width)
    program.norm(program.hidden, np.ones(width, np.float32), 0, 0, normalized)
    queries, keys, values = (normalized.columns(first, _HEAD) for first in range(0, width, _HEAD))
    attended = program.add_register(_HEAD)
    program.grouped_attention(queries, keys, values, 0.2, 0, None, attended)
    program.activate(attended, attended)
    program.dense(attended, np.eye(width, _HEAD, dtype=np.float32), None, normalized)
    program.add(normalized, 100)
    program.drop_unwanted(attended)
    angles, cache = np.empty((tokens, 0), np.float32), np.empty((1, 1, tokens, 2 * _HEAD), np.float32)
    return program.run(cpu, hidden, angles, angles, [(tokens, 0, 0, tokens, [0])], [(cache, 0)], tokens)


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
