"""Correctly rounded operations that NumPy lacks.

Rounding twice to nearest is not rounding once. So each intermediate result here is *rounded to
odd*: if it is inexact, its last bit is set, which keeps it off the next rounding's ties.
"""

import contextlib
import ctypes
import math
import sys
from fractions import Fraction

import numpy as np


def flushes_subnormals() -> bool:
    return sys.float_info.min / 2 == 0


@contextlib.contextmanager
def ieee_environment():
    """Keep subnormals even if this thread has flush-to-zero on, and silence NumPy's warnings."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        if flushes_subnormals():
            libm, saved = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(256)
            libm.fegetenv(saved)
            stack.callback(libm.fesetenv, saved)
            libm.fesetenv(ctypes.c_void_p(-1))  # glibc's FE_DFL_ENV
        yield


def _two_sum(a, b):
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _to_odd(nearest, error):
    """Round `nearest + error` to odd, where `error` is under one unit in the last place."""
    inexact = (error != 0) & np.isfinite(nearest)
    overshot = inexact & (np.signbit(error) != np.signbit(nearest))
    return ((nearest.view(f"u{nearest.itemsize}") - overshot) | inexact).view(nearest.dtype)


def widen(values, kind: str):
    """float64 for a float or integer array; bfloat16 comes as bits. Rounds to odd if it must."""
    if kind == "bf16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    if kind in ("s64", "u64"):
        low = values & 0xFFFFFFFF
        return _to_odd(*_two_sum((values - low).astype(np.float64), low.astype(np.float64)))
    return values.astype(np.float64, copy=False)


def narrow(values, kind: str):
    """Round float64 once, to nearest even; bfloat16 is returned as bits."""
    if kind != "bf16":
        return values.astype(f"float{kind[1:]}", copy=False)
    single = values.astype(np.float32)
    bits = _to_odd(single, values - single).view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)


def fma_short(a, b, c):
    """a * b + c rounded to odd in float64, for factors short enough that a * b is exact."""
    return _to_odd(*_two_sum(a * b, c))


def _split(a):
    scaled = a * (2.0**27 + 1)
    high = scaled - (scaled - a)
    return high, a - high


def _moderate(a, exponent: int):
    return (np.abs(a) > 2.0**-exponent) & (np.abs(a) < 2.0**exponent)


def _fma_rational(a: float, b: float, c: float) -> float:
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def fma_double(a, b, c):
    """Boldo and Melquiond's emulation, with rationals where it could overflow or underflow."""
    a, b, c = np.broadcast_arrays(a, b, c)
    product, (a1, a0), (b1, b0) = a * b, _split(a), _split(b)
    product_error = ((a1 * b1 - product) + a1 * b0 + a0 * b1) + a0 * b0
    total, total_error = _two_sum(c, product)
    result = total + _to_odd(*_two_sum(total_error, product_error))
    safe = _moderate(a, 400) & _moderate(b, 400) & (_moderate(c, 900) | (c == 0))
    if not safe.all():
        exact_product = (a == 0) | (b == 0) | ~np.isfinite(a) | ~np.isfinite(b)
        result = np.where(exact_product, product + c, result)
        for i in np.flatnonzero(~safe & ~exact_product):
            result[i] = _fma_rational(float(a[i]), float(b[i]), float(c[i]))
    return result
