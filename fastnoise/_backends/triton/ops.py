"""Each operation's arithmetic in Triton. The rest of its description comes from csrc/ops."""

# Triton reads the annotations of a jitted function, so they cannot be Python's types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .stream import clamp, negate, polynomial, quantile, signed_uniform


class Steps(NamedTuple):
    """`c` holds a Job's exact constants if the operation has `words`, and else the rounded ones.

    The table has the working type.
    """

    unscaled: Any  # (w, extra, table, c). With two `words` or more, `extra` is v.
    finish: Any  # (unscaled, scale, shift, c)
    cost: int = 1  # Roughly, in normals. A dearer operation takes shorter tiles.
    check: Any = None  # (scale, shift, c, mask). It asserts that the operands are valid.
    wide: Any = None  # (w, v, h, c). With three `words`, it replaces `unscaled` if c[1] >= 2^32.


@triton.jit
def normal(w, extra, table, c):
    return quantile(signed_uniform(w, extra, table.dtype.element_ty), table)


@triton.jit
def uniform(w, extra, table, c):
    if table.dtype.element_ty.is_fp64():
        return tl.fma((w.to(tl.uint64) << 21 | extra >> 11).to(tl.float64), 2.0**-53, 0.0)
    else:
        return tl.fma((w >> 8).to(tl.float32), 2.0**-24, 0.0)


@triton.jit
def truncated(w, extra, table, c):
    width, below_low, below_high, above_low, above_high = c[4], c[5], c[6], c[7], c[8]
    s = signed_uniform(w, extra, table.dtype.element_ty)
    below = tl.fma(s, width, tl.where(s > 0, below_low, below_high))
    above = tl.fma(negate(s), width, tl.where(s > 0, above_low, above_high))
    least: tl.constexpr = 2.0**-33 if s.dtype.is_fp64() else 2.0**-9
    t = clamp(tl.where(below <= above, below, above), least, 2.0**31)
    return quantile(tl.where(below <= above, t, negate(t)), table)


@triton.jit
def exponential(w, extra, table, c):
    t = signed_uniform(w, extra, table.dtype.element_ty)
    return polynomial(t, table, tl.where(t > 0, 0, 513 if t.dtype.is_fp64() else 321))


@triton.jit
def word(w, extra, table, c):
    return w


@triton.jit
def _times_range(word, c):
    """For the low word of the range less one, which is c[1]."""
    return word.to(tl.uint64) * c[1].to(tl.uint32) + word


@triton.jit
def narrow_integer(w, v, table, c):
    return c[0] + (_times_range(w, c) + (_times_range(v, c) >> 32) >> 32)


@triton.jit
def _carried(word, carry, c):
    """(range * word + carry) >> 32. No sum can overflow."""
    low = _times_range(word, c) + carry.to(tl.uint32)
    return word.to(tl.uint64) * (c[1] >> 32) + (carry >> 32) + (low >> 32)


@triton.jit
def wide_integer(w, v, h, c):
    return c[0] + _carried(w, _carried(v, _carried(h, tl.zeros_like(c[0]), c), c), c)


@triton.jit
def both_words(w, extra, table, c):
    return (w.to(tl.uint64) << 32 | extra).to(tl.int64)


@triton.jit
def scaled(z, scale, shift, c):
    return tl.fma(scale, z, shift)


@triton.jit
def clamped(z, scale, shift, c):
    return clamp(tl.fma(scale, z, shift), c[2], c[3])


@triton.jit
def unchanged(z, scale, shift, c):
    return z


@triton.jit
def _if_below(w, threshold, value):
    """In 32 bits, although the threshold may be 2^32."""
    zero = tl.zeros_like(value)
    return tl.where(w <= (threshold - 1).to(tl.uint32), tl.where(threshold != 0, value, zero), zero)


@triton.jit
def one_below_threshold(w, scale, shift, c):
    return _if_below(w, c[1], c[0])


@triton.jit
def one_below_input(w, scale, p, c):
    """csrc/ops/bernoulli.h says why this is exact."""
    if p.dtype.is_fp64():
        below = tl.fma(w.to(tl.float64), 2.0**-32, 2.0**-33) < p
    else:
        rest = tl.fma(p, 2.0**24, negate((w >> 8).to(tl.float32)))
        below = tl.fma((w & 255).to(tl.float32), 2.0**-8, 2.0**-9) < rest
    return tl.where(below, c[0], 0)


@triton.jit
def check_probability(scale, p, c, mask):
    valid = (p >= 0) & (p <= 1) | (c[1] == 0) | ~mask
    tl.device_assert(valid, "fastnoise: bernoulli needs 0 <= p <= 1")


@triton.jit
def slope(u, scale, x, c):
    return tl.where(x <= 0, clamped(u, scale, c[1], c), 1.0)


@triton.jit
def dropped(w, scale, x, c):
    return x * _if_below(w, c[0], scale)


@triton.jit
def score(e, scale, weight, c):
    """Triton's division is correctly rounded in float64, though not in float32."""
    if e.dtype.is_fp64():
        subnormal = weight.to(tl.int64, bitcast=True) < 1 << 52
        bits = tl.where(subnormal, tl.fma(weight, 2.0**64, 0.0), weight).to(tl.int64, bitcast=True)
        m = (bits & (2**52 - 1) | 1022 << 52).to(tl.float64, bitcast=True)
        exponent = (bits >> 52) - tl.where(subnormal, 2045 + 64, 2045) << 52
        return tl.where(weight > 0, (m / e).to(tl.int64, bitcast=True) + exponent, -(2**63))
    else:
        return weight.to(tl.float64) / e.to(tl.float64)


@triton.jit
def point(fraction, scale, total, c):
    return tl.umulhi(total.to(tl.uint64), fraction.to(tl.uint64))


@triton.jit
def _shortened(w, x, DROPPED: tl.constexpr):
    bits = x.to(tl.uint32, bitcast=True) + ((w ^ 0xFFFFFFFF) >> 32 - DROPPED)
    return (bits >> DROPPED << DROPPED).to(tl.float32, bitcast=True)


@triton.jit
def rounded(w, scale, x, c):
    if c[0]:  # To float16.
        steps = tl.abs(x) * 2.0**24
        whole = tl.where(steps < 1024, steps, 0.0).to(tl.int32).to(tl.float32)
        above = (tl.where(steps < 1024, steps - whole, 0.0) * 2.0**31).to(tl.int32)
        small = (whole + ((w >> 1).to(tl.int32) < above).to(tl.float32)) * 2.0**-24
        small = tl.where(x.to(tl.int32, bitcast=True) < 0, negate(small), small)
        result = tl.where(steps < 1024, small, _shortened(w, x, 13))
    else:
        result = _shortened(w, x, 16)
    return tl.where(x != x, x, result)


STEPS = {
    "normal": Steps(normal, scaled),
    "add": Steps(normal, scaled),
    "uniform": Steps(uniform, clamped),
    "truncated": Steps(truncated, clamped, cost=2),
    "permutation": Steps(both_words, unchanged),
    "bernoulli": Steps(word, one_below_threshold),
    "bernoulli32": Steps(word, one_below_input, check=check_probability),
    "bernoulli64": Steps(word, one_below_input, check=check_probability),
    "dropout": Steps(word, dropped),
    "integers": Steps(narrow_integer, unchanged, wide=wide_integer),
    "exponential": Steps(exponential, clamped),
    "race": Steps(exponential, score),
    "choice": Steps(both_words, point),
    "slopes": Steps(uniform, slope),
    **dict.fromkeys(("round", "add_round32", "add_round16"), Steps(word, rounded)),
}
