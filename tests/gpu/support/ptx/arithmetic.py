"""The instructions in which a thread computes on its own registers.

Those that the PTX ISA lets approximate, such as `ex2.approx` and `div.full`, are exact here.
"""

import operator

import numpy as np

from tests.gpu.support.ptx.decoding import decodes
from tests.gpu.support.ptx.parsing import bits_of
from tests.gpu.support.ptx.registers import dtype_of, from_bf16, reader, to_bf16, unsigned, writer

INTEGER = "[su](?:16|32|64)"
BITS = "b(?:16|32|64)"
HALF = "b?f16(?:x2)?"
ANY = f"{INTEGER}|{BITS}|f32|f64|pred"
FTZ = "(?P<ftz>.ftz)?"

_F16_NAN = np.uint16(0x7FFF).view(np.float16)  # the only one that a GPU produces


def _computing(function, target, type, *sources):
    """Each source is an operand and its type."""
    write, reads = writer(target, type), [reader(*source) for source in sources]
    if len(reads) == 2:
        a, b = reads
        return lambda programs, mask: write(programs, function(a(programs), b(programs)), mask)
    return lambda programs, mask: write(programs, function(*[read(programs) for read in reads]), mask)


def _of_one_type(function, type, target, *sources):
    return _computing(function, target, type, *((source, type) for source in sources))


def _join(parts, bits):
    """The first part is the lowest."""
    return sum(part.astype(unsigned(bits)) << index * bits // len(parts) for index, part in enumerate(parts))


# Moves


@decodes(f"mov.(?P<type>{ANY})")
def move(target, source, type):
    bits = bits_of(type)
    if isinstance(source, list):
        parts = [(part, f"b{bits // len(source)}") for part in source]
        return _computing(lambda *parts: _join(parts, bits), target, type, *parts)
    if not isinstance(target, list):
        return _of_one_type(lambda value: value, type, target, source)
    width = bits // len(target)
    read, writes = reader(source, type), [writer(part, f"b{width}") for part in target]

    def split(programs, mask):
        value = read(programs)
        for index, write in enumerate(writes):
            write(programs, (value >> index * width).astype(unsigned(width)), mask)

    return split


@decodes(f"ld.param.(?P<type>{ANY}|[sub]8)")
def load_parameter(target, address, type):
    return _of_one_type(lambda value: value, type, target, address.base if address.offset == 0 else address)


@decodes(f"selp.(?P<type>{ANY})")
def select(target, a, b, condition, type):
    return _computing(np.where, target, type, (condition, "pred"), (a, type), (b, type))


# Integers


def _quotient(a, b):
    return (a - np.fmod(a, b)) // b  # towards zero


INTEGER_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": _quotient,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}


@decodes(f"(?P<name>add|sub|mul.lo|mad.lo|div|rem|neg|abs|min|max).(?P<type>{INTEGER})")
@decodes(f"(?P<name>and|or|xor|not).(?P<type>{BITS}|pred)")
def integer_arithmetic(*operands, name, type):
    return _of_one_type(INTEGER_FUNCTIONS[name], type, *operands)


@decodes("(?:mul|mad).wide.(?P<type>[su](?:16|32))")
def multiply_wide(target, a, b, addend=0, *, type):
    wide = f"{type[0]}{2 * bits_of(type)}"
    dtype = dtype_of(wide)
    return _computing(lambda a, b, c: a.astype(dtype) * b + c, target, wide, (a, type), (b, type), (addend, wide))


@decodes(f"mul.hi.(?P<type>{INTEGER})")
def multiply_high(*operands, type):
    bits = bits_of(type)
    wide = object if bits == 64 else dtype_of(f"{type[0]}64")
    return _of_one_type(lambda a, b: (a.astype(wide) * b.astype(wide) >> bits).astype(a.dtype), type, *operands)


@decodes(f"(?P<name>shl).(?P<type>{BITS})")
@decodes(f"(?P<name>shr).(?P<type>{BITS}|{INTEGER})")
def shift(target, value, amount, name, type):
    """In NumPy as in PTX, a shift by the whole width leaves only zeros or the sign."""
    function, bits = np.left_shift if name == "shl" else np.right_shift, bits_of(type)
    if isinstance(amount, int):
        return _of_one_type(function, type, target, value, min(amount % 2**32, bits))
    sources = (value, type), (amount, "u32")
    return _computing(lambda a, n: function(a, np.minimum(n, bits).astype(a.dtype)), target, type, *sources)


@decodes("shf.(?P<direction>[lr]).(?P<mode>wrap|clamp).b32")
def funnel_shift(*operands, direction, mode):
    def function(low, high, amount):
        both, amount = _join([low, high], 64), amount & 31 if mode == "wrap" else np.minimum(amount, 32)
        return (both << amount >> 32 if direction == "l" else both >> amount).astype(np.uint32)

    return _of_one_type(function, "b32", *operands)


def _low_bits(count, dtype):
    return ~(~np.zeros((1, 1), dtype) << count.astype(dtype))


@decodes("bfe.(?P<type>[su](?:32|64))")
def extract_field(target, value, start, length, type):
    def function(value, start, length):
        start, length = (start & 255).astype(value.dtype), (length & 255).astype(value.dtype)
        field = _low_bits(length, value.dtype)
        if type[0] == "u":
            return value >> start & field
        is_negative = (length > 0) & (value >> start + length - 1 & 1 == 1)
        return np.where(is_negative, value >> start | ~field, value >> start & field)

    return _computing(function, target, type, (value, type), (start, "u32"), (length, "u32"))


@decodes("bfi.(?P<type>b32|b64)")
def insert_field(target, field, value, start, length, type):
    def function(field, value, start, length):
        place = _low_bits(length & 255, value.dtype) << (start & 255)
        return value & ~place | field << (start & 255) & place

    return _computing(function, target, type, (field, type), (value, type), (start, "u32"), (length, "u32"))


@decodes("prmt.b32")
def permute_bytes(*operands):
    def function(low, high, selectors):
        both, chosen = _join([low, high], 64), []
        for index in range(4):
            selector = selectors >> 4 * index
            byte = both >> 8 * (selector & 7) & 255
            chosen.append(np.where(selector & 8, (byte >> 7) * 255, byte))  # the fourth bit spreads the sign
        return _join(chosen, 32)

    return _of_one_type(function, "b32", *operands)


@decodes("popc.(?P<type>b32|b64)")
def count_ones(target, value, type):
    def function(value):
        return sum(value >> index & 1 for index in range(bits_of(type))).astype(np.uint32)

    return _computing(function, target, "u32", (value, type))


# Floating point


def _flushed(values):
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, values * 0, values)


def _widening(type, ftz=None):
    """From what a register holds to numbers that NumPy computes with."""
    if type in ("bf16", "f16"):
        return from_bf16 if type == "bf16" else lambda values: values.view(np.float16).astype(np.float32)
    return _flushed if ftz and type == "f32" else lambda values: values


def _rounding(type, ftz=None):
    if type == "bf16":
        return to_bf16
    if type == "f16":
        return lambda values: np.where(np.isnan(values), _F16_NAN, values.astype(np.float16))
    dtype = dtype_of(type)
    if ftz and type == "f32":
        return lambda values: _flushed(values.astype(dtype, copy=False))
    return lambda values: values.astype(dtype, copy=False)


_FLOAT_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "tanh": np.tanh,
    "rsqrt": lambda a: 1 / np.sqrt(a.astype(np.float64)),
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,  # the product is exact
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
}


@decodes(f"(?P<name>add|sub|mul)(?:.rn)?{FTZ}.(?P<type>f32)")
@decodes(f"(?P<name>fma).rn{FTZ}.(?P<type>f32)")
@decodes(f"(?P<name>neg|abs|min|max){FTZ}.(?P<type>f32)")
@decodes(f"(?P<name>div).(?:full|rn){FTZ}.(?P<type>f32)")
@decodes(f"(?P<name>sqrt|rcp).(?:approx|rn){FTZ}.(?P<type>f32)")
@decodes(f"(?P<name>ex2|lg2|rsqrt|tanh).approx{FTZ}.(?P<type>f32)")
@decodes(f"(?P<name>add|sub|mul|fma)(?:.rn)?.(?P<type>{HALF})")
@decodes(f"(?P<name>neg|abs|min|max|min.NaN|max.NaN|copysign).(?P<type>f32|{HALF})")
def float_arithmetic(*operands, name, type, ftz=None):
    function, element = _FLOAT_FUNCTIONS[name], type.removesuffix("x2")
    if type == "f32" and not ftz and name not in ("fma", "rsqrt"):
        return _of_one_type(function, type, *operands)
    widen, narrow = _widening(element, ftz), _rounding(element, ftz)

    def single(*values):
        return narrow(function(*map(widen, values)))

    def paired(*values):
        halves = [single(*((value >> shift).astype(np.uint16) for value in values)) for shift in (0, 16)]
        return _join([half.view(np.uint16) for half in halves], 32)

    return _of_one_type(single if type == element else paired, type, *operands)


# Comparisons


def _either_is_nan(a, b):
    return np.isnan(a) | np.isnan(b)


def _comparison(name):
    """An ordered comparison is false for a NaN. An unordered one, which ends in `u`, is true."""
    if name in ("nan", "num"):
        return _either_is_nan if name == "nan" else lambda a, b: ~_either_is_nan(a, b)
    ordered = (lambda a, b: (a < b) | (a > b)) if name == "ne" else getattr(operator, name[:2])
    return (lambda a, b: ordered(a, b) | _either_is_nan(a, b)) if name.endswith("u") else ordered


@decodes(f"setp.(?P<name>eq|ne|lt|le|gt|ge).(?P<type>{INTEGER}|{BITS})")
@decodes(f"setp.(?P<name>(?:eq|ne|lt|le|gt|ge)u?|nan|num){FTZ}.(?P<type>f32)")
@decodes("setp.(?P<name>(?:eq|ne|lt|le|gt|ge)u?|nan|num).(?P<type>f16)")
def compare(target, a, b, name, type, ftz=None):
    function, widen = _comparison(name), _widening(type, ftz)
    return _computing(lambda a, b: function(widen(a), widen(b)), target, "pred", (a, type), (b, type))


# Conversions

_TO_INTEGRAL = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@decodes(f"cvt.(?P<to>{INTEGER}|[su]8).(?P<type>{INTEGER}|[su]8)")
@decodes(f"cvt.rn.(?P<to>f32|f16).(?P<type>{INTEGER}|[su]8)")
@decodes("cvt.(?P<to>f32).(?P<type>b?f16)")
@decodes("cvt.rn.(?P<to>b?f16).(?P<type>f32)")
def convert(target, source, to, type):
    widen, narrow = _widening(type), _rounding(to)
    return _computing(lambda value: narrow(widen(value)), target, to, (source, type))


@decodes("cvt.rn.(?P<to>b?f16)x2.f32")
def convert_pair(target, high, low, to):
    narrow = _rounding(to)
    sources = (low, "f32"), (high, "f32")
    return _computing(lambda *pair: _join([narrow(x).view(np.uint16) for x in pair], 32), target, "b32", *sources)


@decodes(f"cvt.(?P<mode>r[nzmp]i){FTZ}.(?P<to>f32|[su](?:16|32)).f32")
def convert_to_integral(target, source, mode, ftz, to):
    """An integer type saturates, and takes NaN as zero."""
    widen, dtype = _widening("f32", ftz), dtype_of(to)

    def function(value):
        value = _TO_INTEGRAL[mode](widen(value))
        if to != "f32":
            value = np.nan_to_num(value.astype(np.float64)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return value.astype(dtype)

    return _computing(function, target, to, (source, "f32"))
