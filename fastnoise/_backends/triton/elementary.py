"""The stream's own logarithm, exponential and reciprocal square root, as in csrc/elementary.h.

Their kernels must be compiled with no fusion. A constant is written where it is used, because one
that is given a name would become a float32.
"""

# Triton reads the annotations of a jitted function, so they cannot be Python's types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import math

import triton
import triton.language as tl

from .stream import clamp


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
    return exponent.to(x.dtype) * 0.6931471805599453 + ((s + s) + rest), exponent == 0, s, rest


@triton.jit
def exponential(x):
    if x.dtype.is_fp64():
        x = clamp(x, -708.0, 708.0)
        shifted = x * 1.4426950408889634 + 3.0 * 2**51
        n = shifted - 3.0 * 2**51
        r = (x - n * 0.6931471803691238) - n * 1.9082149292705877e-10
        power = (shifted.to(tl.int64, bitcast=True) << 52) + (1023 << 52)
    else:
        x = clamp(x, -87.0, 87.0)
        shifted = x * 1.4426950408889634 + 3.0 * 2**22
        n = shifted - 3.0 * 2**22
        r = (x - n * 0.693145751953125) - n * 1.4286068203094173e-06
        power = (shifted.to(tl.int32, bitcast=True) << 23) + (127 << 23)
    total = 1 + r * _series(r, True, 13 if x.dtype.is_fp64() else 7)
    return total * power.to(x.dtype, bitcast=True)


@triton.jit
def times_exponential(factor, x):
    root = exponential(x * 0.5)
    return factor * root * root


@triton.jit
def reciprocal_root(x, STEPS: tl.constexpr):
    if x.dtype.is_fp64():
        y = (0x5FE6EB50C7B537A9 - (x.to(tl.int64, bitcast=True) >> 1)).to(x.dtype, bitcast=True)
    else:
        y = (0x5F3759DF - (x.to(tl.int32, bitcast=True) >> 1)).to(x.dtype, bitcast=True)
    for _ in tl.static_range(STEPS):
        y = y * (1.5 - x * 0.5 * y * y)
    return y
