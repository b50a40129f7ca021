"""The truncated normal's constants are the exact values, rounded once."""

import math
import random
from fractions import Fraction

import mpmath
import pytest

from fastnoise._operations import masses as module
from tests import oracle


def intervals():
    rng = random.Random(0)
    yield from [(-12, 12), (-2.0, 2.0), (0.0, 12), (-0.0, 5e-324), (12, 12), (-1e-40, 1e-30)]
    for _ in range(40):
        a, between_anchors = rng.uniform(-12, 12), rng.randrange(-383, 384, 2) / 32
        yield a, rng.uniform(a, 12)
        yield a, min(a + 10 ** rng.uniform(-14, 0), 12)
        yield between_anchors, math.nextafter(between_anchors, 12)


def test_masses_are_mpmaths():
    for a, b in intervals():
        want = oracle._masses(1, 0, a, b)
        assert module.masses(a, b) == want, (a, b)
        assert module.masses(a, b, bits=28) == want, "most roundings are in doubt at first"


@pytest.mark.parametrize("bits", [28, 80])
def test_the_error_bound_holds(bits):
    rng = random.Random(1)
    for x in (0, 12, *(k / 16 + rng.choice([-1, 1, rng.random()]) / 32 for k in range(1, 192))):
        with mpmath.workdps(100):
            exact = Fraction(str(mpmath.ncdf(-x))) * 2 ** (2 * bits + module._DEPTH)
        tail, error = module._tail(x, bits)
        assert abs(tail - exact) <= error < exact / 2 ** (bits - 14), x
