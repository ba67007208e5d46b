"""PTX's types, and closures that read and write operands as them.

A register holds unsigned integers of its own width, in an array that broadcasts to [programs, threads]. So what is the
same in all programs or in all threads is computed once. These arrays are replaced and never changed.
"""

from functools import cache

import numpy as np

from tests.gpu.support.ptx.fault import Fault
from tests.gpu.support.ptx.parsing import Register, bits_of

_GARBAGE = 0x7FFF_7FFF_7FFF_7FFF  # NaN in every floating type, and far out of range as an address or an index


def unsigned(bits):
    return np.dtype(bool if bits == 1 else f"u{bits // 8}")


@cache
def dtype_of(type):
    """NumPy lacks bf16 and the packed pairs, so those stay bits."""
    kind = "i" if type[0] == "s" else "f" if type in ("f16", "f32", "f64") else None
    return np.dtype(f"{kind}{bits_of(type) // 8}") if kind else unsigned(bits_of(type))


@cache
def constant(value, bits):
    return np.full((1, 1), value % 2**bits, unsigned(bits))


def from_bf16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bf16(values):
    """Rounds to the nearest, and a tie to even."""
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    return np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _check(operand, type):
    if not isinstance(operand, Register) or operand.bits < bits_of(type):
        raise Fault(f"unknown operand {operand} of type {type}")


def reader(operand, type):
    """A function of the programs. Of a register that is wider than the type, it gives the low bits."""
    dtype = dtype_of(type)
    if isinstance(operand, int):
        value = constant(operand, bits_of(type)).view(dtype)
        return lambda programs: value
    _check(operand, type)
    name, garbage, low = operand.name, constant(_GARBAGE, operand.bits), unsigned(bits_of(type))
    if operand.bits > bits_of(type):
        return lambda programs: programs.registers.get(name, garbage).astype(low).view(dtype)
    if dtype == low:
        return lambda programs: programs.registers.get(name, garbage)
    return lambda programs: programs.registers.get(name, garbage).view(dtype)


def writer(operand, type):
    """A function of the programs, values of the type, and the mask. A wider register gets them extended."""
    if operand == "_":
        return lambda programs, values, mask: None
    _check(operand, type)
    name, garbage, held_as = operand.name, constant(_GARBAGE, operand.bits), unsigned(operand.bits)
    is_wider = operand.bits > bits_of(type)

    def write(programs, values, mask):
        values = values.astype(held_as) if is_wider else values.view(held_as)
        registers = programs.registers
        registers[name] = values if mask is None else np.where(mask, values, registers.get(name, garbage))

    return write
