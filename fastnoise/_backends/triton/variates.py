"""The operations of csrc/ops/variate.h in Triton. Their headers give the reasons.

`c` holds a Job's constants, and each step takes the operation's inputs last.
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

# Counts in csrc/ops/counts.h explains these.
_SEARCHED_BELOW = tl.constexpr(12.566)
_SEARCH_MARGIN = tl.constexpr(2.0**-43)
_SEARCH_STEPS = tl.constexpr(64)
_SHARPNESS = tl.constexpr(0.39)
_HAT, _HAT_SLOPE = tl.constexpr(4.24), tl.constexpr(1.2)
_STIRLING_AT_ZERO = tl.constexpr(0.07236494292470008)


class Steps(NamedTuple):
    attempt: Any  # (blocks, table, c, *inputs) gives a result, and whether that is accepted.
    check: Any = None  # (c, mask, *inputs) asserts that the inputs are valid.
    search: Any = None  # (words, c, mask, *inputs) gives a result, and where that is to be used.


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
    """Marsaglia and Tsang's Gamma(alpha + 1), an exponential value, and whether to accept them."""
    NEWTON_STEPS: tl.constexpr = 4 if alpha.dtype.is_fp64() else 3
    d = alpha + 2 / 3
    y = _normal(words, table) * (reciprocal_root(d, NEWTON_STEPS) * (1 / 3))
    v = 1 + y
    log, near, s, rest = logarithm(v, y)
    rest = tl.where(
        near, y * y * (s * 0.5 - y * (1 / 3)) + rest, y * y * (0.5 - y * (1 / 3)) + (log - y)
    )
    BITS: tl.constexpr = 31 if d.dtype.is_fp64() else 23
    u = ((words[3] >> 32 - BITS).to(d.dtype) + 0.5) * 2.0**-BITS
    g = tl.where(near, d + d * (y * (3 + y * (3 + y))), d * (v * v * v))
    accepted = (g > 0) & (u < exponential(d * rest * 3)) & _is_parameter(alpha)
    return g, _exponential_variate(words, d.dtype), accepted


@triton.jit
def _decay(e, alpha):
    LEAST: tl.constexpr = 2.0**-1000 if e.dtype.is_fp64() else 2.0**-100
    return quotient(e, tl.where(alpha < LEAST, LEAST, alpha))


@triton.jit
def _require_concentration(mask, alpha):
    valid = _is_parameter(alpha) | ~mask
    tl.device_assert(valid, "fastnoise: a concentration is negative, infinite or NaN")


@triton.jit
def check_concentration(c, mask, alpha):
    is_lenient = c[2]
    _require_concentration(mask & (is_lenient == 0), alpha)


@triton.jit
def gamma(blocks, table, c, alpha):
    lowest, highest = c[:2]
    g, e, accepted = _factors(blocks[0], alpha, table)
    return clamp(times_exponential(g, negate(_decay(e, alpha))), lowest, highest), accepted


@triton.jit
def check_concentrations(c, mask, alpha, beta):
    _require_concentration(mask, alpha)
    _require_concentration(mask, beta)


@triton.jit
def beta(blocks, table, c, alpha, beta):
    lowest, highest, top = c[:3]
    g1, e1, accepted1 = _factors(blocks[0], alpha, table)
    g2, e2, accepted2 = _factors(blocks[1], beta, table)
    gap = _decay(e1, alpha) - _decay(e2, beta)
    kept = tl.where(gap > 0, g2, g1) * 0.5
    scaled = times_exponential(tl.where(gap > 0, g1, g2) * 0.5, negate(tl.abs(gap)))
    part = quotient(tl.where(scaled < kept, scaled, kept), scaled + kept)
    x = tl.where(tl.where(gap > 0, scaled < kept, kept < scaled), part, top - part)
    return clamp(x, lowest, highest), accepted1 & accepted2


@triton.jit
def log_gamma(blocks, table, c, alpha):
    g, e, accepted = _factors(blocks[0], alpha, table)
    g, decay = g.to(tl.float64), _decay(e.to(tl.float64), alpha.to(tl.float64))
    return logarithm(g, g - 1)[0] - decay, accepted


@triton.jit
def weights(blocks, table, c, log, top):
    greatest_weight = c[0]
    return times_exponential(greatest_weight, log - top), True


@triton.jit
def normalise(blocks, table, c, weight, total):
    lowest, highest = c[:2]
    return clamp(weight / total, lowest, highest), True


@triton.jit
def _uniform(high, low):
    bits = high.to(tl.uint64) << 20 | (low >> 12).to(tl.uint64) | 1023 << 52
    return bits.to(tl.float64, bitcast=True) - (1 - 2.0**-53)


@triton.jit
def _poisson_law(rate):
    """(n, p, mean, mirrored), as Law in csrc/ops/counts.h."""
    return tl.zeros_like(rate), tl.zeros_like(rate), rate, tl.zeros(rate.shape, tl.int1)


@triton.jit
def _binomial_law(count, prob):
    is_none = (count <= 0) | (prob <= 0)
    n = tl.where(is_none, 0.0, tl.floor(count))
    chance = tl.where(is_none, 0.0, tl.where(prob > 1, 1.0, prob))
    p = tl.where(chance > 0.5, 1 - chance, chance)
    return n, p, n * p, chance > 0.5


@triton.jit
def _first_uniform(words, mirrored):
    u = _uniform(words[0], words[1])
    return tl.where(mirrored, 1 - u, u)


@triton.jit
def _count(k, law, c):
    n, _, _, mirrored = law
    k, highest = tl.where(mirrored, n - k, k), c[0]
    return tl.where(k > highest, highest, tl.abs(k))


@triton.jit
def _search(words, law, c, mask, TRIALS: tl.constexpr):
    n, p, mean, mirrored = law
    u, odds, is_searched = _first_uniform(words, mirrored), p / (1 - p), mean < _SEARCHED_BELOW
    term = exponential(n * logarithm(1 - p, negate(p))[0] if TRIALS else negate(mean))
    rest = tl.where(mask & is_searched, u * (1 - _SEARCH_MARGIN) - term, 0.0)
    count, k = tl.zeros_like(mean), tl.full((), 1, tl.float64)
    while (k <= _SEARCH_STEPS) & (tl.max((rest > 0).to(tl.int32)) > 0):
        count = tl.where(rest > 0, k, count)
        term = tl.where(rest > 0, term * (n * odds - (k - 1) * odds if TRIALS else mean), 0.0)
        rest, k = rest * k - term, k + 1
    return _count(count, law, c), is_searched


@triton.jit
def _log_chance(k, distance, mean):
    x, excess, inverse = k + 0.5, distance + 0.5, 1 / mean
    log, near, s, rest = logarithm(x * inverse, excess * inverse)
    deviance = tl.where(near, excess * s + x * rest, x * log - excess)
    r = 1 / x
    q = r * r
    stirling = 1 / 24 + q * (-7 / 2880 + q * (31 / 40320 - q * (127 / 215040)))
    return tl.where(k == 0, _STIRLING_AT_ZERO, r * stirling) - deviance


@triton.jit
def _counts(words, law, c, TRIALS: tl.constexpr):
    n, p, mean, mirrored = law
    u = _first_uniform(words, mirrored)
    tau = _SHARPNESS * reciprocal_root(mean * (1 - p) if TRIALS else mean, 2)
    width, odds, base = 4 * (tau + tau * atanh_rest(tau)), u / (1 - u), tl.floor(mean)
    fraction = mean - base
    centre = fraction + (p * 0.5 - 0.25)
    j = tl.floor(logarithm(odds, odds - 1)[0] / width + (centre + 0.5))
    k, w = base + j, exponential(negate(tl.abs(j - centre)) * width)
    log, inside = _log_chance(k, j - fraction, mean), k >= 0
    if TRIALS:
        log, inside = log + _log_chance(n - k, fraction - j, n - mean), inside & (k <= n)
    v, lean = _uniform(words[2], words[3]), tau * (1 - w)
    hat = _HAT + _HAT_SLOPE * tau
    is_under = v * hat * w < exponential(log) * ((1 + w) * (1 + w) - lean * lean)
    return _count(k, law, c), inside & is_under


@triton.jit
def check_rate(c, mask, rate):
    tl.device_assert(_is_parameter(rate) | ~mask, "fastnoise: a rate is negative, infinite or NaN")


@triton.jit
def poisson(blocks, table, c, rate):
    return _counts(blocks[0], _poisson_law(rate), c, False)


@triton.jit
def search_poisson(words, c, mask, rate):
    return _search(words, _poisson_law(rate), c, mask, False)


@triton.jit
def check_trials(c, mask, count, prob):
    _, is_lenient = c[:2]
    valid = _is_parameter(count) & (count == tl.floor(count)) & (prob >= 0) & (prob <= 1)
    tl.device_assert(
        valid | (is_lenient != 0) | ~mask,
        "fastnoise: binomial needs a whole count that is not negative, and 0 <= prob <= 1",
    )


@triton.jit
def binomial(blocks, table, c, count, prob):
    return _counts(blocks[0], _binomial_law(count, prob), c, True)


@triton.jit
def search_binomial(words, c, mask, count, prob):
    return _search(words, _binomial_law(count, prob), c, mask, True)


@triton.jit
def log_normal(blocks, table, c):
    sigma, mean = c[:2]
    return times_exponential(1.0, sigma * _normal(blocks[0], table) + mean), True


@triton.jit
def cauchy(blocks, table, c):
    sigma, median = c[:2]
    return sigma * quotient(_normal(blocks[0], table), _normal(blocks[1], table)) + median, True


@triton.jit
def geometric(blocks, table, c):
    p, highest = c[:2]
    rate = negate(logarithm(1 - p, negate(p))[0])
    return clamp(tl.floor(_exponential_variate(blocks[0], p.dtype) / rate) + 1, 1.0, highest), True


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
