"""The fma of a CPU that has no such instruction, against exact arithmetic."""

import itertools
import math
import re
import subprocess
from fractions import Fraction

import numpy as np
import pytest

from fastnoise import _C
from tests.native import remote

pytestmark = pytest.mark.cross
COUNT = 1500  # Of each kind of case.


def exact(a, b, c, info):
    if not (math.isfinite(a) and math.isfinite(b) and a and b):
        return a * b + c
    if not math.isfinite(c):
        return c
    value = Fraction(a) * Fraction(b) + Fraction(c)
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = round(abs(value) / step) * step  # Ties go to even.
    return (math.inf if size >= 2**info.maxexp else float(size)) * (-1 if value < 0 else 1)


def hard_cases(real):
    info, random = np.finfo(real), np.random.default_rng(0)
    digits, least = info.nmant + 1, info.minexp - info.nmant

    def between(low, high):
        return random.integers(low, high, COUNT, dtype=np.int32)

    def signed(mantissa, exponent):
        return np.ldexp(mantissa * random.choice([-1, 1], COUNT), exponent).astype(real)

    def dense():
        return 1 + random.random(COUNT)

    def sparse():
        return 1 + sum(np.ldexp(1.0 * between(-1, 2), -between(2, digits)) for _ in range(2))

    ends = 0, info.smallest_subnormal, info.tiny, 0.5, 1, 1 + info.eps, 2, info.max, np.inf, np.nan
    yield np.array([*itertools.product([*ends, *(-x for x in ends)], repeat=3)], real).T
    # Results of ordinary size, around the subnormals, and around the largest value.
    for low, high in (-20, 20), (least - 3, least + 3 * digits), (info.maxexp - 3, info.maxexp + 1):
        size = between(low, high)
        for make in dense, sparse:
            apart = between(-info.maxexp // 2, info.maxexp // 2)
            a, b = signed(make(), size // 2 + apart), signed(make(), size - size // 2 - apart)
            yield a, b, signed(make(), size + between(-3 * digits, digits + 4))
            yield a, b, -(a * b) * (1 + between(-2, 3) * info.eps).astype(real)  # They cancel.
        # The product is a hair less than half of c's last place.
        hair, half = (
            np.ldexp(1.0, -between(digits // 2, digits)),
            np.maximum(size - digits, least - 1),
        )
        yield signed(1 + hair, half // 2), signed(1 - hair, half - half // 2), signed(dense(), size)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_it_rounds_once(real):
    with np.errstate(all="ignore"):
        a, b, c = np.concatenate([*hard_cases(real)], axis=1)
        info, twice = np.finfo(real), (a.astype(np.longdouble) * b + c).astype(real)
    cases = zip(a.tolist(), b.tolist(), c.tolist(), strict=True)
    want = np.array([exact(*case, info) for case in cases], real)

    def wrong(got):
        same = (got == want) & (np.signbit(got) == np.signbit(want))
        return np.stack([a, b, c], 1)[~(same | np.isnan(got) & np.isnan(want))]

    assert len(wrong(twice)) > 100, "these cases should catch a wider type that rounds twice"
    for build in "sanitized", "clang", "aarch64":
        assert not len(wrong(remote.fused(build, a, b, c))), build


def test_the_extension_takes_no_rounding_from_the_c_library():
    imports = subprocess.check_output(["nm", "-D", "--undefined-only", _C.__file__], text=True)
    assert "PyModuleDef_Init" in imports
    assert not re.findall(r" (?:fma|exp2?|log2?|pow|sin|cos|erfc?)[fl]?\b", imports)
