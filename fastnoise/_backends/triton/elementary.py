"""The stream's own logarithm, exponential and reciprocal square root, as in csrc/elementary.h.

Their kernels must be compiled with no fusion. A named number must be a `tl.constexpr`, because one
that is assigned to a plain variable would become a float32.
"""

# Triton reads the annotations of a jitted function, so they cannot be Python's types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import math

import triton
import triton.language as tl

from .stream import clamp

_LN2, _LOG2_E = tl.constexpr(0.6931471805599453), tl.constexpr(1.4426950408889634)


@triton.constexpr_function
def _coefficient(of_exp, k):
    return 1 / math.factorial(k + 1) if of_exp else 1 / (2 * k + 3)


@triton.jit
def _series(x, OF_EXP: tl.constexpr, COUNT: tl.constexpr, FIRST: tl.constexpr = 0):
    """By Estrin's scheme."""
    if COUNT == 1:
        return tl.full(x.shape, _coefficient(OF_EXP, FIRST), x.dtype)
    else:
        LOW: tl.constexpr = 8 if COUNT > 8 else 4 if COUNT > 4 else 2 if COUNT > 2 else 1
        power = x
        for _ in tl.static_range((LOW > 1) + (LOW > 2) + (LOW > 4)):
            power *= power
        return _series(x, OF_EXP, LOW, FIRST) + power * _series(x, OF_EXP, COUNT - LOW, FIRST + LOW)


@triton.jit
def quotient(a, b):
    """Triton's own division is correctly rounded only in float64."""
    if b.dtype.is_fp64():
        return a / b
    else:
        return tl.div_rn(a, b)


@triton.jit
def atanh_rest(s):
    return s * s * _series(s * s, False, 9 if s.dtype.is_fp64() else 4)


@triton.jit
def logarithm(x, excess):
    """Its value, whether x is near 1, and there the parts s and rest."""
    WIDE: tl.constexpr = x.dtype.is_fp64()
    MANTISSA: tl.constexpr = 52 if WIDE else 23
    ROOT_OF_HALF: tl.constexpr = 0x3FE6A09E667F3BCD if WIDE else 0x3F3504F3
    shifted = x.to(tl.int64 if WIDE else tl.int32, bitcast=True) - ROOT_OF_HALF
    exponent = (shifted >> MANTISSA).to(tl.int32)
    mantissa = ((shifted & (1 << MANTISSA) - 1) + ROOT_OF_HALF).to(x.dtype, bitcast=True)
    f = tl.where(exponent == 0, excess, mantissa - 1)
    s = quotient(f, 2 + f)
    rest = (s + s) * atanh_rest(s)
    return exponent.to(x.dtype) * _LN2 + ((s + s) + rest), exponent == 0, s, rest


@triton.jit
def exponential(x):
    WIDE: tl.constexpr = x.dtype.is_fp64()
    MANTISSA: tl.constexpr = 52 if WIDE else 23
    BIAS: tl.constexpr = 1023 if WIDE else 127
    LIMIT: tl.constexpr = 708.0 if WIDE else 87.0  # It keeps the result normal.
    ROUNDER: tl.constexpr = 3.0 * 2**51 if WIDE else 3.0 * 2**22  # Adding it rounds to an integer.
    LN2_HIGH: tl.constexpr = 0.6931471803691238 if WIDE else 0.693145751953125
    LN2_LOW: tl.constexpr = 1.9082149292705877e-10 if WIDE else 1.4286068203094173e-06
    DEGREE: tl.constexpr = 13 if WIDE else 7
    x = clamp(x, -LIMIT, LIMIT)
    shifted = x * _LOG2_E + ROUNDER
    n = shifted - ROUNDER
    r = (x - n * LN2_HIGH) - n * LN2_LOW
    bits = shifted.to(tl.int64 if WIDE else tl.int32, bitcast=True)
    power = (bits << MANTISSA) + (BIAS << MANTISSA)
    total = 1 + r * _series(r, True, DEGREE)
    return total * power.to(x.dtype, bitcast=True)


@triton.jit
def times_exponential(factor, x):
    root = exponential(x * 0.5)
    return factor * root * root


@triton.jit
def reciprocal_root(x, STEPS: tl.constexpr):
    WIDE: tl.constexpr = x.dtype.is_fp64()
    GUESS: tl.constexpr = 0x5FE6EB50C7B537A9 if WIDE else 0x5F3759DF
    bits = x.to(tl.int64 if WIDE else tl.int32, bitcast=True)
    y = (GUESS - (bits >> 1)).to(x.dtype, bitcast=True)
    for _ in tl.static_range(STEPS):
        y = y * (1.5 - x * 0.5 * y * y)
    return y
