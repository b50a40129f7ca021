"""Fits the tables of the inverse CDFs: `python -m spec.fit FOLDER`.

The committed tables define the stream; this script records how they were made. It computes with
mpmath's integers alone, so it gives the same bytes on every machine.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mpmath
import numpy as np

mp = mpmath.MPContext()
mp.prec = 200


def _quantile(t: Any) -> Any:
    return mp.sqrt(2) * mp.erfinv(t / 2**31 - 1)


def _below_median(t: Any) -> Any:
    """The exponential value that t > 0 stands for."""
    return -mp.log1p(-t / 2**32)


def _above_median(t: Any) -> Any:
    """The exponential value that -t stands for."""
    return -mp.log(t / 2**32)


def _fit(xs: list[Any], ys: list[Any], degree: int, bits: int) -> list[float]:
    """Least squares. Each coefficient is rounded in turn, and the lower ones absorb its error."""
    rounded: list[float] = []
    for top in range(degree, -1, -1):
        powers = mp.matrix([[x**k for k in range(top + 1)] for x in xs])
        highest = mp.lu_solve(powers, mp.matrix(ys))[top]
        highest = mp.fadd(highest, 0, prec=bits)
        ys = [y - highest * x**top for x, y in zip(xs, ys, strict=True)]
        rounded.insert(0, float(highest))
    return rounded


def _nodes(count: int) -> list[Any]:
    return [mp.cospi(mp.mpf(2 * k + 1) / (2 * count)) for k in range(count)]


def _sample(
    row: int, lowest_octave: int, count: int, quantile: Callable[[Any], Any]
) -> tuple[int, list[Any], list[Any]]:
    """A row's octave, Chebyshev nodes in [-1/16, 1/16], and the quantiles there."""
    octave = lowest_octave + row // 8
    middle = 1 + mp.mpf(2 * (row % 8) + 1) / 16
    nodes = [x / 16 for x in _nodes(count)]
    return octave, nodes, [quantile(mp.ldexp(middle + x, octave)) for x in nodes]


def _cubic(row: int, quantile: Callable[[Any], Any]) -> list[float]:
    octave, nodes, values = _sample(row, -9, 8, quantile)
    mantissas = [1 + mp.mpf(2 * (row % 8) + 1) / 16 + x for x in nodes]
    return [c * 2.0 ** (-octave * k) for k, c in enumerate(_fit(mantissas, values, 3, 24))]


def _octic(row: int, quantile: Callable[[Any], Any]) -> list[float]:
    _, nodes, values = _sample(row, -33, 12, quantile)
    return _fit(nodes, values, 8, 53)


def row32(row: int) -> list[float]:
    """A cubic in abs(t)."""
    if row == 320:  # Stands for all that rounds to 2^31, by the middle of that range.
        return [float(_quantile(mp.mpf(2**31 - 32))), 0.0, 0.0, 0.0]
    return _cubic(row, _quantile)


def row64(row: int) -> list[float]:
    """A polynomial of degree 8 in the distance of abs(t)'s mantissa from the row's middle."""
    if row == 512:
        return [float(_quantile(2**31 - mp.ldexp(1, -24)))] + [0.0] * 8
    return _octic(row, _quantile)


def exponential_row32(row: int) -> list[float]:
    """A cubic in abs(t). All rows follow from 40 of them, which a kernel can keep in registers."""
    if row >= 321:  # A logarithm: each octave is the top one, stretched and raised.
        octave, eighth = divmod(row - 321, 8)
        down = 39 - octave
        constant, *rest = _cubic(312 + eighth, _above_median)
        raised = mp.fadd(constant, down * mp.fadd(mp.ln2, 0, prec=24), prec=24)
        return [float(raised)] + [c * 2.0 ** (down * k) for k, c in enumerate(rest, 1)]
    if row > 288:
        return _cubic(min(row, 319), _below_median)
    # From 0 to the end of row 288, t times one quadratic keeps the relative error small.
    ts = [(1 + x) * 9 * 2**23 for x in _nodes(8)]
    quadratic = _fit([t / 2**27 for t in ts], [_below_median(t) / t for t in ts], 2, 24)
    return [0.0] + [c * 2.0 ** (-27 * k) for k, c in enumerate(quadratic)]


def exponential_row64(row: int) -> list[float]:
    """A polynomial as in row64."""
    if row % 513 == 512:
        return [float(mp.ln2)] + [0.0] * 8
    fitted = _octic(row % 513, _below_median if row < 513 else _above_median)
    # Terms too small to matter would hold only the rounding errors of the fit.
    return [c if abs(c) > fitted[0] * 2.0**-60 else 0.0 for c in fitted]


if __name__ == "__main__":
    for name, make, rows, dtype in (
        ("table32.bin", row32, 321, "<f4"),
        ("table64.bin", row64, 513, "<f8"),
        ("exponential32.bin", exponential_row32, 642, "<f4"),
        ("exponential64.bin", exponential_row64, 1026, "<f8"),
    ):
        np.array([make(row) for row in range(rows)], dtype).tofile(Path(sys.argv[1]) / name)
