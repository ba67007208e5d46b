"""Compiles a launch as Triton would for an RTX 4090, and runs its PTX on the CPU."""

import struct
import threading
from functools import cache

import triton

from tests.gpu.support import ptx
from tests.gpu.support.compilation import ARCHITECTURES, Driver, full_name
from tests.gpu.support.streams import span_of

ARCHITECTURE = 89
_SCRATCH = [0, 0]  # Triton appends two pointers, for features that the kernels do not use
_turn = threading.Lock()  # the compiler is not made for threads

executed = set()  # the full names of the kernels that have run


def install():
    triton.runtime.driver.set_active(Driver(ARCHITECTURE))


@cache
def _load(text, shared_bytes):
    return ptx.Kernel(text, shared_bytes)


def _passed(values, types):
    """The values that are parameters of the compiled kernel, with their types. Tuples are flattened."""
    for value, type in zip(values, types, strict=True):
        if isinstance(type, tuple):
            yield from _passed(value, type)
        elif type != "constexpr":
            yield value, type


def _bits(value, type):
    if type.startswith("*"):
        return value.data_ptr()
    return int.from_bytes(struct.pack("<f", value), "little") if type == "fp32" else int(value)


def parameters_of(kernel, binary, args, constants):
    """The bits of the compiled kernel's parameters, and the spans of the tensors among them."""
    bound = kernel.signature.bind(*args, **{name: constants[name] for name in kernel.arg_names if name in constants})
    bound.apply_defaults()
    passed = list(_passed(bound.arguments.values(), binary.src.signature.values()))
    parameters = [_bits(value, type) for value, type in passed] + _SCRATCH
    spans = [span_of(value) for value, type in passed if type.startswith("*")]
    return parameters, spans


def execute(kernel, grid, args, constants, edit=str, seed=0, reachable=()):
    """`edit` may change the PTX, and `seed` chooses the order of the programs."""
    with _turn:
        binary = kernel.warmup(*args, grid=grid, **constants)
    if binary.metadata.shared > (limit := ARCHITECTURES[ARCHITECTURE][0]):
        raise triton.OutOfResources(binary.metadata.shared, limit, "shared memory")
    parameters, spans = parameters_of(kernel, binary, args, constants)
    _load(edit(binary.asm["ptx"]), binary.metadata.shared).launch(grid, parameters, [*spans, *reachable], seed)
    executed.add(full_name(kernel))
