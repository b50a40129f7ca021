"""Masses of the normal distribution, correctly rounded. They come from integers, with no libm."""

import functools
import math
from collections.abc import Callable

_GRID = 16  # Anchors to a standard deviation.
_DEPTH = 128  # As far as 12 standard deviations, the density is above 2^-106.


def masses(a: float, b: float, bits: int = 80) -> tuple[float, ...]:
    """The mass between a and b, then 2^32 times that below a, below b, above a and above b.

    Both lie within 12 of zero. If `bits` leave a rounding in doubt, twice as many are tried.
    """
    one = 1 << 2 * bits + _DEPTH
    (below_a, error_a), (below_b, error_b) = _below(a, bits), _below(b, bits)
    found = []
    for mass, error, unit in (
        (below_b - below_a, error_a + error_b if a != b else 0, one),
        (below_a, error_a, one >> 32),
        (below_b, error_b, one >> 32),
        (one - below_a, error_a, one >> 32),
        (one - below_b, error_b, one >> 32),
    ):
        value = (mass + error) / unit  # Python rounds a quotient of integers correctly.
        if value != (mass - error) / unit:
            return masses(a, b, 2 * bits)
        found.append(value)
    return tuple(found)


def _below(x: float, bits: int) -> tuple[int, int]:
    """The mass below x and a bound on its error, in units of 2^-(2 * bits + _DEPTH)."""
    tail, error = _tail(abs(x), bits)
    return tail if x < 0 else (1 << 2 * bits + _DEPTH) - tail, error


@functools.lru_cache(maxsize=8)  # Bounds are often symmetric, or stay at 12.
def _tail(x: float, bits: int) -> tuple[int, int]:
    """As `_below`, for the mass above x >= 0. It is a short step from the nearest anchor.

    With h = x - c, the tail at c shrinks by the density at c times the integral of
    exp(-c u - u^2 / 2) from 0 to h, whose Taylor series is summed here.
    """
    k = round(x * _GRID)
    numerator, denominator = (x - k / _GRID).as_integer_ratio()  # The difference is exact.
    h = (numerator << bits) // denominator
    ch, hh = k * h // _GRID, h * h >> bits
    integral, term, before, n = 0, h, 0, 1
    while term or before:
        integral += term // n
        term, before = -(ch * term + hh * before >> bits) // n, term
        n += 1
    tail, density = _anchor(k, bits)
    # A step's roundings cost under 3 units, and it passes on under 0.4 of the error before it.
    return (tail << bits) - density * integral, density * 8 * (n + 2)


@functools.cache
def _anchor(k: int, bits: int) -> tuple[int, int]:
    """The mass above c = k / _GRID and the density there, to 2 units of 2^-(bits + _DEPTH).

    The mass from 0 to c is the density times c + c^3 / 3 + c^5 / (3 * 5) + ...
    """
    spare = _DEPTH  # `odd` magnifies the density's rounding by about exp(c^2 / 2).
    one = 1 << bits + _DEPTH + spare
    pi = _series(2 * one, lambda n: (n, 2 * n + 1))
    growth = _series(one, lambda n: (k * k, 2 * n * _GRID**2))  # exp(c^2 / 2)
    odd = _series(one * k // _GRID, lambda n: (k * k, (2 * n + 1) * _GRID**2))
    density = one**3 // (math.isqrt(2 * pi * one) * growth)
    return one // 2 - density * odd // one >> spare, density >> spare


def _series(term: int, ratio: Callable[[int], tuple[int, int]]) -> int:
    """The sum of positive terms, of which the nth is the fraction `ratio(n)` of the one before."""
    total = n = 0
    while term:
        total, n = total + term, n + 1
        numerator, denominator = ratio(n)
        term = term * numerator // denominator
    return total
