"""The operations of csrc/ops/variate.h in Triton. Their headers give the reasons.

An attempt takes `(blocks, a, b, table, c)`, and returns its result and whether that is accepted.
"""

# Triton reads the annotations of a jitted function, so they cannot be Python's types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .elementary import (
    atanh_rest,
    exponential,
    logarithm,
    quotient,
    reciprocal_root,
    times_exponential,
)
from .stream import clamp, negate, quantile


class Steps(NamedTuple):
    attempt: Any
    check: Any = None  # (a, b, c, mask). It asserts that the parameters are valid.
    search: Any = None  # (words, a, b, c, mask) gives a result, and where that is to be used.


@triton.jit
def _signed_uniform(w, half, REAL: tl.constexpr):
    BITS: tl.constexpr = 16 if REAL.is_fp64() else 8
    return w.to(tl.int32).to(REAL) + ((half >> 16 - BITS).to(REAL) + 0.5) * 2.0**-BITS


@triton.jit
def _normal(words, table):
    return quantile(_signed_uniform(words[0], words[1] & 0xFFFF, table.dtype.element_ty), table)


@triton.jit
def _exponential_variate(words, REAL: tl.constexpr):
    y = _signed_uniform(words[2], words[1] >> 16, REAL) * -(2.0**-32)
    return negate(logarithm(tl.where(y < 0, 1 + y, y), y)[0])


@triton.jit
def _is_parameter(x):
    return (x >= 0) & (x < float("inf"))


@triton.jit
def _factors(words, alpha, table):
    d = alpha + 2 / 3
    y = _normal(words, table) * (reciprocal_root(d, 4 if d.dtype.is_fp64() else 3) * (1 / 3))
    v = 1 + y
    log, near, s, rest = logarithm(v, y)
    rest = tl.where(
        near, y * y * (s * 0.5 - y * (1 / 3)) + rest, y * y * (0.5 - y * (1 / 3)) + (log - y)
    )
    BITS: tl.constexpr = 31 if d.dtype.is_fp64() else 23
    u = ((words[3] >> 32 - BITS).to(d.dtype) + 0.5) * 2.0**-BITS
    g = tl.where(near, d + d * (y * (3 + y * (3 + y))), d * (v * v * v))
    return g, _exponential_variate(words, d.dtype), (g > 0) & (u < exponential(d * rest * 3))


@triton.jit
def _decay(e, alpha):
    LEAST: tl.constexpr = 2.0**-1000 if e.dtype.is_fp64() else 2.0**-100
    return quotient(e, tl.where(alpha < LEAST, LEAST, alpha))


@triton.jit
def check_concentration(a, alpha, c, mask):
    valid = _is_parameter(alpha) | ~mask
    tl.device_assert(valid, "fastnoise: a concentration is negative, infinite or NaN")


@triton.jit
def gamma(blocks, a, alpha, table, c):
    g, e, accepted = _factors(blocks[0], alpha, table)
    return clamp(times_exponential(g, negate(_decay(e, alpha))), c[2], c[3]), accepted


@triton.jit
def check_concentrations(a, b, c, mask):
    check_concentration(a, a, c, mask)
    check_concentration(b, b, c, mask)


@triton.jit
def beta(blocks, a, b, table, c):
    first, second = _factors(blocks[0], a, table), _factors(blocks[1], b, table)
    gap = _decay(first[1], a) - _decay(second[1], b)
    kept = tl.where(gap > 0, second[0], first[0]) * 0.5
    scaled = times_exponential(tl.where(gap > 0, first[0], second[0]) * 0.5, negate(tl.abs(gap)))
    part = quotient(tl.where(scaled < kept, scaled, kept), scaled + kept)
    x = tl.where(tl.where(gap > 0, scaled < kept, kept < scaled), part, c[0] - part)
    return clamp(x, c[2], c[3]), first[2] & second[2]


@triton.jit
def log_gamma(blocks, a, alpha, table, c):
    g, e, accepted = _factors(blocks[0], alpha, table)
    g, decay = g.to(tl.float64), _decay(e.to(tl.float64), alpha.to(tl.float64))
    return logarithm(g, g - 1)[0] - decay, accepted


@triton.jit
def weights(blocks, log, top, table, c):
    return times_exponential(c[0], log - top), True


@triton.jit
def normalise(blocks, x, total, table, c):
    return clamp(x / total, c[2], c[3]), True


@triton.jit
def _uniform(high, low):
    bits = high.to(tl.uint64) << 20 | (low >> 12).to(tl.uint64) | 1023 << 52
    return bits.to(tl.float64, bitcast=True) - (1 - 2.0**-53)


@triton.jit
def _law(words, n, b, TRIALS: tl.constexpr):
    """p, the mean, and the first uniform."""
    u = _uniform(words[0], words[1])
    if TRIALS:
        p = tl.where(b > 0.5, 1 - b, b)
        return p, n * p, tl.where(b > 0.5, 1 - u, u)
    else:
        return tl.zeros_like(b), b, u


@triton.jit
def _count(k, n, b, c, TRIALS: tl.constexpr):
    if TRIALS:
        k = tl.where(b > 0.5, n - k, k)
    return tl.where(k > c[3], c[3], tl.abs(k))


@triton.jit
def _search(words, n, b, c, mask, TRIALS: tl.constexpr):
    p, mean, u = _law(words, n, b, TRIALS)
    odds, is_searched = p / (1 - p), mean < 12.566
    term = exponential(n * logarithm(1 - p, negate(p))[0] if TRIALS else negate(b))
    rest = tl.where(mask & is_searched, u * (1 - 2.0**-43) - term, 0.0)
    count, k = tl.zeros_like(b), tl.full((), 1, tl.float64)
    while (k <= 64) & (tl.max((rest > 0).to(tl.int32)) > 0):
        count = tl.where(rest > 0, k, count)
        term = tl.where(rest > 0, term * (n * odds - (k - 1) * odds if TRIALS else b), 0.0)
        rest, k = rest * k - term, k + 1
    return _count(count, n, b, c, TRIALS), is_searched


@triton.jit
def _log_chance(k, distance, mean):
    x, excess, inverse = k + 0.5, distance + 0.5, 1 / mean
    log, near, s, rest = logarithm(x * inverse, excess * inverse)
    deviance = tl.where(near, excess * s + x * rest, x * log - excess)
    r = 1 / x
    q = r * r
    series = 1 / 24 + q * (-7 / 2880 + q * (31 / 40320 - q * (127 / 215040)))
    return tl.where(k == 0, 0.07236494292470008, r * series) - deviance


@triton.jit
def _counts(words, n, b, c, TRIALS: tl.constexpr):
    p, mean, u = _law(words, n, b, TRIALS)
    tau = 0.39 * reciprocal_root(mean * (1 - p) if TRIALS else mean, 2)
    width, odds, base = 4 * (tau + tau * atanh_rest(tau)), u / (1 - u), tl.floor(mean)
    fraction = mean - base
    centre = fraction + (p * 0.5 - 0.25)
    j = tl.floor(logarithm(odds, odds - 1)[0] / width + (centre + 0.5))
    k, w = base + j, exponential(negate(tl.abs(j - centre)) * width)
    log, inside = _log_chance(k, j - fraction, mean), k >= 0
    if TRIALS:
        log, inside = log + _log_chance(n - k, fraction - j, n - mean), inside & (k <= n)
    v, lean = _uniform(words[2], words[3]), tau * (1 - w)
    is_under = v * (4.24 + 1.2 * tau) * w < exponential(log) * ((1 + w) * (1 + w) - lean * lean)
    return _count(k, n, b, c, TRIALS), inside & is_under


@triton.jit
def check_rate(a, rate, c, mask):
    tl.device_assert(_is_parameter(rate) | ~mask, "fastnoise: a rate is negative, infinite or NaN")


@triton.jit
def poisson(blocks, a, rate, table, c):
    return _counts(blocks[0], a, rate, c, False)


@triton.jit
def search_poisson(words, a, rate, c, mask):
    return _search(words, a, rate, c, mask, False)


@triton.jit
def check_trials(n, p, c, mask):
    tl.device_assert(
        _is_parameter(n) & (n == tl.floor(n)) & (p >= 0) & (p <= 1) | (c[1] != 0) | ~mask,
        "fastnoise: binomial needs a whole count that is not negative, and 0 <= prob <= 1",
    )


@triton.jit
def _as_in_torch(n, p):
    """See Law in csrc/ops/counts.h."""
    is_none = (n <= 0) | (p <= 0)
    return tl.where(is_none, 0.0, tl.floor(n)), tl.where(is_none, 0.0, tl.where(p > 1, 1.0, p))


@triton.jit
def binomial(blocks, count, prob, table, c):
    n, p = _as_in_torch(count, prob)
    return _counts(blocks[0], n, p, c, True)


@triton.jit
def search_binomial(words, count, prob, c, mask):
    n, p = _as_in_torch(count, prob)
    return _search(words, n, p, c, mask, True)


@triton.jit
def log_normal(blocks, sigma, mean, table, c):
    return times_exponential(1.0, sigma * _normal(blocks[0], table) + mean), True


@triton.jit
def cauchy(blocks, sigma, median, table, c):
    return sigma * quotient(_normal(blocks[0], table), _normal(blocks[1], table)) + median, True


@triton.jit
def geometric(blocks, p, b, table, c):
    rate = negate(logarithm(1 - p, negate(p))[0])
    return clamp(tl.floor(_exponential_variate(blocks[0], p.dtype) / rate) + 1, 1.0, c[3]), True


STEPS = {
    "gamma": Steps(gamma, check_concentration),
    "beta": Steps(beta, check_concentrations),
    "log_gamma32": Steps(log_gamma, check_concentration),
    "log_gamma64": Steps(log_gamma, check_concentration),
    "weights": Steps(weights),
    "normalise": Steps(normalise),
    "poisson": Steps(poisson, check_rate, search_poisson),
    "binomial": Steps(binomial, check_trials, search_binomial),
    "log_normal": Steps(log_normal),
    "cauchy": Steps(cauchy),
    "geometric": Steps(geometric),
}
