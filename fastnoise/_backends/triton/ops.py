"""Each operation's arithmetic in Triton. The rest of its description comes from csrc/ops."""

# Triton reads the annotations of a jitted function, so they cannot be Python's types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .stream import clamp, negate, polynomial, quantile, signed_uniform


class Steps(NamedTuple):
    """`c` holds a Job's constants, which the operation's header names.

    The table has the working type.
    """

    unscaled: Any  # (w, extra, table, c). With two `words` or more, `extra` is v.
    finish: Any  # (unscaled, c), then a normal's scale and shift, or any input and old value.
    cost: int = 1  # Roughly, in normals. A dearer operation takes shorter tiles.
    check: Any = None  # (c, mask, input). It asserts that the input is valid.
    wide: Any = None  # (w, v, h, c). With three `words`, it replaces `unscaled` for a wide range.
    round: Any = None  # (w, result, DTYPE). It rounds stochastically, to a value that DTYPE holds.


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
    width, below_low, below_high, above_low, above_high = c[4:9]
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
def _times_range(word, last):
    """The range is last + 1. This reads only the low word of `last`."""
    return word.to(tl.uint64) * last.to(tl.uint32) + word


@triton.jit
def narrow_integer(w, v, table, c):
    low, last = c[:2]
    return low + (_times_range(w, last) + (_times_range(v, last) >> 32) >> 32)


@triton.jit
def _carried(word, carry, last):
    """(range * word + carry) >> 32. No sum can overflow."""
    low = _times_range(word, last) + carry.to(tl.uint32)
    return word.to(tl.uint64) * (last >> 32) + (carry >> 32) + (low >> 32)


@triton.jit
def wide_integer(w, v, h, c):
    low, last = c[:2]
    return low + _carried(w, _carried(v, _carried(h, tl.zeros_like(low), last), last), last)


@triton.jit
def both_words(w, extra, table, c):
    return (w.to(tl.uint64) << 32 | extra).to(tl.int64)


@triton.jit
def scaled(z, c, scale, shift):
    return tl.fma(scale, z, shift)


@triton.jit
def clamped(z, c):
    scale, shift, lowest, highest = c[:4]
    return clamp(tl.fma(scale, z, shift), lowest, highest)


@triton.jit
def unchanged(z, c):
    return z


@triton.jit
def _if_below(w, threshold, value):
    """In 32 bits, although the threshold may be 2^32."""
    zero = tl.zeros_like(value)
    return tl.where(w <= (threshold - 1).to(tl.uint32), tl.where(threshold != 0, value, zero), zero)


@triton.jit
def one_below_threshold(w, c):
    one, threshold = c[:2]
    return _if_below(w, threshold, one)


@triton.jit
def one_below_input(w, c, p):
    """csrc/ops/bernoulli.h says why this is exact."""
    one = c[0]
    if p.dtype.is_fp64():
        below = tl.fma(w.to(tl.float64), 2.0**-32, 2.0**-33) < p
    else:
        rest = tl.fma(p, 2.0**24, negate((w >> 8).to(tl.float32)))
        below = tl.fma((w & 255).to(tl.float32), 2.0**-8, 2.0**-9) < rest
    return tl.where(below, one, 0)


@triton.jit
def check_probability(c, mask, p):
    _, checks = c[:2]
    valid = (p >= 0) & (p <= 1) | (checks == 0) | ~mask
    tl.device_assert(valid, "fastnoise: bernoulli needs 0 <= p <= 1")


@triton.jit
def slope(u, c, input):
    return tl.where(input <= 0, clamped(u, c), 1.0)


@triton.jit
def dropped(w, c, input):
    threshold, factor = c[:2]
    return input * _if_below(w, threshold, factor)


@triton.jit
def score(e, c, weight):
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
def point(fraction, c, total):
    return tl.umulhi(total.to(tl.uint64), fraction.to(tl.uint64))


@triton.jit
def _shortened(w, x, DROPPED: tl.constexpr):
    bits = x.to(tl.uint32, bitcast=True) + ((w ^ 0xFFFFFFFF) >> 32 - DROPPED)
    return (bits >> DROPPED << DROPPED).to(tl.float32, bitcast=True)


@triton.jit
def rounded(w, x, DTYPE: tl.constexpr):
    if DTYPE.is_fp16():
        steps = tl.abs(x) * 2.0**24
        whole = tl.where(steps < 1024, steps, 0.0).to(tl.int32).to(tl.float32)
        above = (tl.where(steps < 1024, steps - whole, 0.0) * 2.0**31).to(tl.int32)
        small = (whole + ((w >> 1).to(tl.int32) < above).to(tl.float32)) * 2.0**-24
        small = tl.where(x.to(tl.int32, bitcast=True) < 0, negate(small), small)
        result = tl.where(steps < 1024, small, _shortened(w, x, 13))
    else:
        result = _shortened(w, x, 16)
    return tl.where(x != x, x, result)


@triton.jit
def copied(w, c, source):
    return source


@triton.jit
def added(w, c, other, old):
    alpha = c[0]
    return tl.fma(alpha, other, old)


@triton.jit
def plus_noise(z, c, input):
    _, _, scale = c[:3]
    return tl.fma(scale, z, input)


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
    "round": Steps(word, copied, round=rounded),
    "add_round32": Steps(word, added, round=rounded),
    "add_round16": Steps(word, added, round=rounded),
    "added": Steps(normal, plus_noise),
    "sum": Steps(normal, scaled, round=rounded),
}
