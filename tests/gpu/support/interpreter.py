"""Triton's interpreter, mended: bf16 and tf32 round as on a GPU, and stray addresses raise.

This replaces private parts of Triton, as they are in 3.6 to 3.8. TRITON_INTERPRET must be set already.
"""

import dataclasses
import inspect
import threading
import types
from functools import cache

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

from tests.gpu.support.streams import span_of

# NumPy lacks these types, so the interpreter holds their bits in unsigned integers.
_HELD_AS_BITS = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
_LAUNCH_OPTIONS = {"num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion"}
_turn = threading.Lock()  # the interpreter keeps the running program in globals


def _is_bits(dtype):
    return dtype.scalar.name in _HELD_AS_BITS


def _widened(handle):
    if not _is_bits(handle.dtype):
        return handle
    if handle.dtype.scalar.name == "bf16":
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    dtype, _ = _HELD_AS_BITS[handle.dtype.scalar.name]
    return TensorHandle(torch.from_numpy(np.array(handle.data)).view(dtype).float().numpy(), tl.float32)


def _rounded(values, dtype):
    floats, bits = _HELD_AS_BITS[dtype.scalar.name]
    return TensorHandle(torch.from_numpy(np.array(values, np.float32)).to(floats).view(bits).numpy(), dtype.scalar)


def _as_tf32(handle):
    return TensorHandle((handle.data.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32), tl.float32)


class Builder(InterpreterBuilder):
    spans = ()  # the addresses of the running kernel's tensors

    def get_bf16(self, value):
        return _rounded([value], tl.bfloat16)

    def cast_impl(self, source, dtype):
        source = _widened(source)
        return _rounded(source.data, dtype) if _is_bits(dtype) else super().cast_impl(source, dtype)

    def create_fp_to_fp(self, source, dtype, rounding):
        if rounding == interpreter._ir.ROUNDING_MODE.RTZ:
            return super().create_fp_to_fp(source, dtype, rounding)
        return self.cast_impl(source, dtype)

    def binary_op(self, left, right, operation):
        result = super().binary_op(_widened(left), _widened(right), operation)
        if result.data.dtype == bool:
            return TensorHandle(result.data, tl.int1)
        return _rounded(result.data, left.dtype) if _is_bits(left.dtype) else result

    def create_fneg(self, value):
        negated = TensorHandle(-_widened(value).data, value.dtype.scalar)
        return _rounded(negated.data, value.dtype) if _is_bits(value.dtype) else negated

    def create_minnumf(self, left, right):
        return self.binary_op(left, right, np.fmin)  # a GPU passes over a NaN

    def create_maxnumf(self, left, right):
        return self.binary_op(left, right, np.fmax)

    def create_fma(self, x, y, z):
        result = super().create_fma(_widened(x), _widened(y), _widened(z))
        return _rounded(result.data, z.dtype) if _is_bits(z.dtype) else result

    def create_dot(self, a, b, sums, precision, *rest):
        if a.dtype.scalar == tl.float32 and precision == interpreter._ir.INPUT_PRECISION.TF32:
            a, b = _as_tf32(a), _as_tf32(b)
        return super().create_dot(_widened(a), _widened(b), sums, precision, *rest)

    def create_masked_load(self, pointers, mask, *rest, **options):
        self._check(pointers, mask)
        return super().create_masked_load(pointers, mask, *rest, **options)

    def create_masked_store(self, pointers, values, mask, *rest):
        self._check(pointers, mask)
        return super().create_masked_store(pointers, values, mask, *rest)

    def create_atomic_rmw(self, operation, pointers, values, mask, *rest):
        self._check(pointers, mask)
        return super().create_atomic_rmw(operation, pointers, values, mask, *rest)

    def _check(self, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)]
        if not addresses.size:
            return
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        lowest, highest = int(addresses.min()), int(addresses.max())
        if lowest % size or highest % size:
            raise IndexError("misaligned access")
        if any(start <= lowest and highest + size <= end for start, end in self.spans):
            return
        inside = [(start <= addresses) & (addresses + size <= end) for start, end in self.spans]
        if not np.any(inside, axis=0).all():
            raise IndexError("out-of-bounds access")


def _sum(self, values, stock=ReduceOps.sum):
    if not _is_bits(values.dtype):
        return stock(self, values)
    total = stock(self, values.to(tl.float32))
    return total.to(values.dtype)


def _numpy_type(dtype, stock=interpreter._get_np_dtype, known={}):  # noqa: B006
    name = dtype.scalar.name
    if name not in known:
        known[name] = stock(dtype)
    return known[name]


def _make_block_type(self, element, shape, stock=tl.block_type.__init__, known={}):  # noqa: B006
    key = element.name, *shape
    if key not in known:
        stock(self, element, shape)
        known[key] = vars(self)
    self.__dict__ = known[key]


def _make_tensor(self, handle, kind, stock=tl.tensor.__init__, known={}):  # noqa: B006
    if kind.name not in known:
        stock(self, None, kind)
        known[kind.name] = vars(self)
    self.__dict__ = known[kind.name] | {"handle": handle}


def _broadcast(self, left, right, stock=TritonSemantic.broadcast_impl_value):
    return (left, right) if left.handle.data.shape == right.handle.data.shape != (1,) else stock(self, left, right)


def _call_from_kernel(self, *args, **kwargs):
    return self.rewrite()(*args, **kwargs)


def install():
    builder = interpreter.interpreter_builder
    builder.__class__ = Builder
    ReduceOps.sum = _sum

    # For speed. Stock Triton patches the language at every call, and computes overflow checks that it then ignores.
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter.InterpretedFunction.__call__ = _call_from_kernel
    interpreter._get_np_dtype = _numpy_type
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # It also spends half its time on describing the same few shapes.
    tl.block_type.__init__, tl.tensor.__init__ = _make_block_type, _make_tensor
    TritonSemantic.broadcast_impl_value = _broadcast

    tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # loop bounds: NumPy 2.4 refuses int([1])


@cache
def _signature(function):
    signature = inspect.signature(function)
    return signature, {name for name, value in signature.parameters.items() if "constexpr" in str(value.annotation)}


def _as_argument(value, spans):
    if isinstance(value, tuple):
        return interpreter._tuple_create(value, [_as_argument(item, spans) for item in value])
    if isinstance(value, bool | float):
        dtype, held_as = (tl.int1, bool) if isinstance(value, bool) else (tl.float32, np.float32)
        return tl.tensor(TensorHandle(np.array([value], held_as), dtype), dtype)
    if isinstance(value, torch.Tensor):
        spans.append(span_of(value))
    return interpreter._implicit_cvt(value)


def execute(kernel, grid, args, constants, reachable=()):
    """Runs the grid's programs one after another, on tensors in RAM."""
    signature, constexprs = _signature(kernel.fn)
    bound = signature.bind(*args, **{name: value for name, value in constants.items() if name not in _LAUNCH_OPTIONS})
    bound.apply_defaults()
    spans = list(reachable)
    values = [value if name in constexprs else _as_argument(value, spans) for name, value in bound.arguments.items()]
    program, builder, grid = kernel.rewrite(), interpreter.interpreter_builder, (*grid, 1, 1)[:3]
    with _turn, np.errstate(all="ignore"):
        builder.spans = spans
        builder.set_grid_dim(*grid)
        for index in np.ndindex(grid):
            builder.set_grid_idx(*index)
            try:
                program(*values)
            except Exception as error:
                raise InterpreterError(f"{kernel.__name__}, program {index}: {error!r}") from error
