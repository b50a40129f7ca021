"""Floating-point instructions. Approximate and flushing forms stay unknown."""

import functools

import numpy as np

from .decoding import dtype_of, opcode
from .errors import PtxError
from .floats import fma_double, fma_short, narrow, widen
from .integer_ops import COMPARE, set_predicate
from .parser import type_bits

SCALAR = "(f16|bf16|f32|f64)"
FLOAT = "(f16|bf16|f32|f64|f16x2|bf16x2|f32x2)"
INTEGER = "([su](?:8|16|32|64))"


def _pack(low, high):
    width = low.itemsize
    return high.view(f"u{width}").astype(f"u{2 * width}") << 8 * width | low.view(f"u{width}")


def _in_double(operands, function, kind: str, arity: int):
    """Apply a float64 function to each element, and round.

    float64 is more than twice as long as the shorter types, so for add, multiply, divide and
    square root its own rounding cannot change theirs.
    """
    element = kind.removesuffix("x2")
    width, dtype = type_bits(element), dtype_of(element)

    def scalar(*values):
        return narrow(function(*(widen(value, element) for value in values)), element)

    def half(values, shift):
        return scalar(*((value >> shift).astype(f"uint{width}").view(dtype) for value in values))

    def packed(*values):
        return _pack(half(values, 0), half(values, width))

    return operands.compute(scalar if element == kind else packed, *[kind] * (arity + 1))


@opcode(f"(add|sub|mul)(?:.rn)?.{FLOAT}")
@opcode("(div).rn.(f32|f64)")
def _arithmetic(operands, name, kind):
    function = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}[name]
    return _in_double(operands, function, kind, 2)


# PTX has only approximate forms of all but the first two. `rounded` puts these in their place.
_UNARY = {"sqrt": np.sqrt, "rcp": np.reciprocal, "rsqrt": lambda a: 1 / np.sqrt(a)}
_UNARY |= {"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh}


@opcode(f"({'|'.join(_UNARY)}).rn.(f32|f64)")
def _unary(operands, name, kind):
    return _in_double(operands, _UNARY[name], kind, 1)


@opcode(f"fma.rn.{FLOAT}")
@opcode("mad.rn.(f32|f64)")
def _fma(operands, kind):
    if kind == "f64":
        return operands.compute(fma_double, *[kind] * 4, selected_only=True)
    return _in_double(operands, fma_short, kind, 3)


@opcode("fma.rm.f32")
def _fma_rounded_down(operands):
    """NVIDIA's expf uses it, and the next instruction."""

    def fma(*values):
        exact = fma_short(*(widen(value, "f32") for value in values))
        nearest = exact.astype(np.float32)
        return np.where(nearest > exact, np.nextafter(nearest, np.float32(-np.inf)), nearest)

    return operands.compute(fma, *["f32"] * 4)


@opcode("cvt.sat.f32.f32")
def _saturate(operands):
    return _in_double(operands, lambda a: np.nan_to_num(a).clip(0, 1), "f32", 1)


@opcode("(add|sub|fma)(?:.rn)?.f32.(f16|bf16)")
def _mixed_precision(operands, name, kind):
    function = {"add": np.add, "sub": np.subtract, "fma": fma_short}[name]
    kinds = [kind] * (2 if name == "fma" else 1) + ["f32"]
    return operands.compute(lambda *values: function(*map(widen, values, kinds)), "f32", *kinds)


@opcode("(abs|neg).(f16|bf16|f32|f64|f16x2|bf16x2)")
def _sign(operands, name, kind):
    bits = f"b{type_bits(kind)}"
    sign = dtype_of(bits).type(0x80008000 if "x2" in kind else 1 << type_bits(kind) - 1)
    return operands.compute(lambda a: a & ~sign if name == "abs" else a ^ sign, bits, bits)


@opcode("copysign.(f32|f64)")
def _copysign(operands, kind):
    return operands.compute(lambda sign, size: np.copysign(size, sign), kind, kind, kind)


@opcode("(min|max)(.NaN)?.(f16|bf16|f32|f16x2|bf16x2)")
@opcode("(min|max)().(f64)")
def _extreme(operands, name, keep_nan, kind):
    def choose(a, b):
        # PTX orders -0 before +0.
        before = (a < b) | ((a == b) & np.signbit(a))
        result = np.where(np.isnan(b) | (~np.isnan(a) & (before == (name == "min"))), a, b)
        return np.where(np.isnan(a) | np.isnan(b), np.nan, result) if keep_nan else result

    arity = 3 if kind == "f32" and len(operands.texts) == 4 else 2  # Three came with sm_100.
    return _in_double(operands, lambda *values: functools.reduce(choose, values), kind, arity)


@opcode(f"setp.(?:(eq|ne|lt|le|gt|ge)(u?)|(num|nan))(?:.(and|or|xor))?.{SCALAR}")
def _compare(operands, name, or_unordered, order, combine, kind):
    def test(a, b):
        a, b = widen(a, kind), widen(b, kind)
        unordered = np.isnan(a) | np.isnan(b)
        if order:
            return unordered == (order == "nan")
        return np.where(unordered, bool(or_unordered), COMPARE[name](a, b))

    return set_predicate(operands, test, combine, kind)


@opcode("setp.(eq|ne|lt|le|gt|ge)(u?).(f16|bf16)x2")
def _compare_pairs(operands, name, or_unordered, kind):
    """The first predicate is for the low halves, and the second for the high ones."""
    targets, *sources = operands.expect(3)
    readers = [operands.reader(source, "b32") for source in sources]
    writers = [operands.writer(target, "pred") for target in targets.split("|")]

    def run(threads):
        pairs = [read(threads) for read in readers]
        for half, write in enumerate(writers):
            halves = ((pair >> 16 * half).astype("uint16").view(dtype_of(kind)) for pair in pairs)
            a, b = (widen(each, kind) for each in halves)
            write(
                threads,
                np.where(np.isnan(a) | np.isnan(b), bool(or_unordered), COMPARE[name](a, b)),
            )

    return run


@opcode(f"cvt(.rn)?.{SCALAR}.{SCALAR}")
@opcode(f"cvt(.rn).{SCALAR}.{INTEGER}")
def _to_float(operands, rounding, result, kind):
    if not rounding and type_bits(result) < type_bits(kind):
        raise PtxError("a narrowing conversion needs a rounding modifier")

    def convert(a):
        if result == "f64" and kind in ("s64", "u64"):
            return a.astype(np.float64)
        return narrow(widen(a, kind), result)

    return operands.compute(convert, result, kind, wider=True)


@opcode("cvt.rn.(f16|bf16)x2.f32")
def _to_pair(operands, element):
    def convert(high, low):
        return _pack(narrow(widen(low, "f32"), element), narrow(widen(high, "f32"), element))

    return operands.compute(convert, "b32", "f32", "f32")


_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@opcode(rf"cvt.(r[nzmp]i).{SCALAR}.\2")
def _round(operands, mode, kind):
    return _in_double(operands, _TO_WHOLE[mode], kind, 1)


@opcode(f"cvt.(r[nzmp]i)(?:.sat)?.{INTEGER}.{SCALAR}")
def _to_integer(operands, mode, result, kind):
    dtype = dtype_of(result)
    limits = np.iinfo(dtype)
    top_bit = limits.min or 1 << limits.bits - 1
    for_nan = dtype.type(top_bit if kind == "f64" or limits.bits == 64 else 0)

    def convert(a):
        whole = _TO_WHOLE[mode](widen(a, kind))
        inside = np.maximum(whole, float(limits.min)).astype(dtype)
        clamped = np.where(whole >= float(limits.max), dtype.type(limits.max), inside)
        return np.where(np.isnan(whole), for_nan, clamped)

    return operands.compute(convert, result, kind, wider=True)
