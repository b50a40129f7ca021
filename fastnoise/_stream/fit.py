"""Fits the two tables of the inverse normal CDF: `python -m fastnoise._stream.fit FOLDER`.

The committed tables define the stream; this script records how they were made. It computes with
mpmath's integers alone, so it gives the same bytes on every machine.
"""

import sys
from pathlib import Path
from typing import Any

import mpmath
import numpy as np

mp = mpmath.MPContext()
mp.prec = 200


def _quantile(t: Any) -> Any:
    return mp.sqrt(2) * mp.erfinv(t / 2**31 - 1)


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


def _sample(row: int, lowest_octave: int, count: int) -> tuple[int, list[Any], list[Any]]:
    """A row's octave, Chebyshev nodes in [-1/16, 1/16], and the quantiles there."""
    octave = lowest_octave + row // 8
    middle = 1 + mp.mpf(2 * (row % 8) + 1) / 16
    nodes = [mp.cospi(mp.mpf(2 * k + 1) / (2 * count)) / 16 for k in range(count)]
    return octave, nodes, [_quantile(mp.ldexp(middle + x, octave)) for x in nodes]


def row32(row: int) -> list[float]:
    """A cubic in abs(t)."""
    if row == 320:  # Stands for all that rounds to 2^31, by the middle of that range.
        return [float(_quantile(mp.mpf(2**31 - 32))), 0.0, 0.0, 0.0]
    octave, nodes, values = _sample(row, -9, 8)
    mantissas = [1 + mp.mpf(2 * (row % 8) + 1) / 16 + x for x in nodes]
    return [c * 2.0 ** (-octave * k) for k, c in enumerate(_fit(mantissas, values, 3, 24))]


def row64(row: int) -> list[float]:
    """A polynomial of degree 8 in the distance of abs(t)'s mantissa from the row's middle."""
    if row == 512:
        return [float(_quantile(2**31 - mp.ldexp(1, -24)))] + [0.0] * 8
    _, nodes, values = _sample(row, -33, 12)
    return _fit(nodes, values, 8, 53)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    np.array([row32(row) for row in range(321)], "<f4").tofile(folder / "table32.bin")
    np.array([row64(row) for row in range(513)], "<f8").tofile(folder / "table64.bin")
