"""The stream's draws that have blocks of their own, and stochastic rounding, in NumPy.

It goes on from reference.py. Parameters are arrays in the working type, one for each position in
`i`. NumPy rounds each operation by itself, and takes a Python number in the array's type.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .reference import Array, clamp, philox, quantile, words

GAMMA = 0xBA61A62B6F0EE9EF
BETA = 0xCCB9F68CD3B76A0A
DIRICHLET = 0xAE7D236DFF74BBF2
POISSON = 0x23F1449DD2F766FC
BINOMIAL = 0x977A70E7C53A7250
LOG_NORMAL = 0xECA3CB62A79F706C
CAUCHY = 0x5D21472A415BD43A
GEOMETRIC = 0x4A4757E3E23AB59D
ROUNDING = 0x9F50705AD87A978C
ATTEMPTS = 32
SWITCH = 12.566  # A count with a smaller mean is found by a search.


def _by_type(x: Array, single: Any, double: Any) -> Any:
    return single if x.dtype == np.float32 else double


def _series(x: Array, coefficients: list[float]) -> Any:
    """A polynomial by Estrin's scheme. The constant term comes first."""
    if len(coefficients) == 1:
        return coefficients[0]
    low, power = 1, x
    while 2 * low < len(coefficients):
        low, power = 2 * low, power * power
    return _series(x, coefficients[:low]) + power * _series(x, coefficients[low:])


def atanh_rest(s: Array) -> Array:
    """atanh(s) / s - 1."""
    terms = range(_by_type(s, 4, 9))
    return np.asarray(s * s * _series(s * s, [1 / (2 * k + 3) for k in terms]))


class Logarithm(NamedTuple):
    value: Array
    near: Array
    s: Array
    rest: Array


def logarithm(x: Array, excess: Array) -> Logarithm:
    """`excess` is x - 1."""
    mantissa, exponent = np.frexp(x)
    low = mantissa < _by_type(
        x, float.fromhex("0x1.6A09E6p-1"), float.fromhex("0x1.6A09E667F3BCDp-1")
    )
    mantissa, exponent = np.where(low, 2 * mantissa, mantissa), exponent - low
    f = np.where(exponent == 0, excess, mantissa - 1)
    s = f / (2 + f)
    rest = (s + s) * atanh_rest(s)
    value = exponent.astype(x.dtype) * 0.6931471805599453 + ((s + s) + rest)
    return Logarithm(value, exponent == 0, s, rest)


def exponential(x: Array) -> Array:
    parts = _by_type(
        x, ("0x1.62E4p-1", "0x1.7F7D1Cp-20"), ("0x1.62E42FEEp-1", "0x1.A39EF35793C76p-33")
    )
    (high, low), limit = map(float.fromhex, parts), x.dtype.type(_by_type(x, 87, 708))
    x = clamp(x, -limit, limit)
    n = np.rint(x * 1.4426950408889634)
    r = (x - n * high) - n * low
    total = 1 + r * _series(r, [1 / math.factorial(k + 1) for k in range(_by_type(x, 7, 13))])
    return np.asarray(np.ldexp(total, n.astype(np.int32)))


def times_exponential(factor: Array | float, x: Array) -> Array:
    root = exponential(x * 0.5)
    return np.asarray(factor * root * root)


def reciprocal_root(x: Array, steps: int) -> Array:
    bits = x.view(_by_type(x, np.int32, np.int64))
    y = (_by_type(x, 0x5F3759DF, 0x5FE6EB50C7B537A9) - (bits >> 1)).view(x.dtype)
    for _ in range(steps):
        y = y * (1.5 - x * 0.5 * y * y)
    return np.asarray(y)


def block(seed: int, stream: int, i: Array, salt: int, attempt: int = 0, which: int = 0) -> Array:
    """The four words of each position's first or second block."""
    stream ^= salt * (2 * attempt + 1) % 2**64
    return philox([i % 2**32, i >> 32 | which << 31, stream % 2**32, stream >> 32], seed)


def _signed_uniform(w: Array, half: Array, real: Any) -> Array:
    bits = 8 if real == np.float32 else 16
    fraction = ((half >> 16 - bits) + 0.5) / 2**bits
    return np.asarray(w.view(np.int32).astype(real) + fraction.astype(real))


def _normal(w: Array, real: Any) -> Array:
    return quantile(_signed_uniform(w[0], w[1] & 0xFFFF, real))


def _exponential_variate(w: Array, real: Any) -> Array:
    y = _signed_uniform(w[2], w[1] >> 16, real) * -(2.0**-32)
    return -logarithm(np.where(y < 0, 1 + y, y), y).value


@np.errstate(all="ignore")  # A value that will be rejected may be anything.
def _first_accepted(attempt: Callable[[int], tuple[Array, Array]]) -> Array:
    result, accepted = attempt(0)
    for number in range(1, ATTEMPTS):
        if accepted.all():
            break
        value, now = attempt(number)
        result, accepted = np.where(accepted, result, value), accepted | now
    return np.where(accepted, result, np.nan).astype(result.dtype)


def _factors(w: Array, alpha: Array) -> tuple[Array, Array, Array]:
    """G, E, and whether G is accepted."""
    d = alpha + 2 / 3
    y = _normal(w, d.dtype) * (reciprocal_root(d, _by_type(d, 3, 4)) * (1 / 3))
    v = 1 + y
    log = logarithm(v, y)
    near = y * y * (log.s * 0.5 - y * (1 / 3)) + log.rest
    rest = np.where(log.near, near, y * y * (0.5 - y * (1 / 3)) + (log.value - y))
    bits = _by_type(d, 23, 31)
    u = ((w[3] >> 32 - bits) + 0.5) / 2**bits
    g = np.where(log.near, d + d * (y * (3 + y * (3 + y))), d * (v * v * v))
    return g, _exponential_variate(w, d.dtype), (g > 0) & (u < exponential(d * rest * 3))


def _decay(e: Array, alpha: Array) -> Array:
    return np.asarray(e / np.maximum(alpha, _by_type(e, 2.0**-100, 2.0**-1000)))


def gamma(seed: int, stream: int, i: Array, alpha: Array) -> Array:
    """This and the next two are then clamped to their dtype's range."""

    def attempt(number: int) -> tuple[Array, Array]:
        g, e, accepted = _factors(block(seed, stream, i, GAMMA, number), alpha)
        return times_exponential(g, -_decay(e, alpha)), accepted

    return _first_accepted(attempt)


def beta(seed: int, stream: int, i: Array, a: Array, b: Array) -> Array:
    def attempt(number: int) -> tuple[Array, Array]:
        g1, e1, first = _factors(block(seed, stream, i, BETA, number, 0), a)
        g0, e0, second = _factors(block(seed, stream, i, BETA, number, 1), b)
        gap = _decay(e1, a) - _decay(e0, b)
        x1 = np.where(gap > 0, times_exponential(g1 * 0.5, -gap), g1 * 0.5)
        x0 = np.where(gap > 0, g0 * 0.5, times_exponential(g0 * 0.5, gap))
        return np.where(x1 < x0, x1 / (x1 + x0), 1 - x0 / (x1 + x0)), first & second

    return _first_accepted(attempt)


@np.errstate(under="ignore")
def dirichlet(seed: int, stream: int, i: Array, alpha: Array) -> Array:
    """The last dimension of `i` and of `alpha` is a row. The result is float64."""

    def attempt(number: int) -> tuple[Array, Array]:
        g, e, accepted = _factors(block(seed, stream, i, DIRICHLET, number), alpha)
        g, e, wide = (each.astype(np.float64) for each in (g, e, alpha))
        return logarithm(g, g - 1).value - _decay(e, wide), accepted

    logs, scale = _first_accepted(attempt), 2 ** (62 - (i.shape[-1] - 1).bit_length())
    weights = times_exponential(float(scale), logs - logs.max(-1, keepdims=True))
    total = weights.astype(np.int64).sum(-1, keepdims=True)
    if i.shape[-1] > 32:
        total += (weights % 1 * scale).astype(np.int64).sum(-1, keepdims=True) // scale
    return np.asarray(weights / total)


def _uniform(high: Array, low: Array) -> Array:
    return np.asarray(high / 2**32 + ((low >> 12) + 0.5) / 2**52)


def log_chance(k: Array, distance: Array, mean: Array) -> Array:
    """ln of Poisson's chance of k = mean + distance, times sqrt(2 pi mean)."""
    x, excess, inverse = k + 0.5, distance + 0.5, 1 / mean
    log, r = logarithm(x * inverse, excess * inverse), 1 / x
    deviance = np.where(log.near, excess * log.s + x * log.rest, x * log.value - excess)
    series = 1 / 24 + r * r * (-7 / 2880 + r * r * (31 / 40320 - r * r * (127 / 215040)))
    return np.asarray(np.where(k == 0, 0.07236494292470008, r * series) - deviance)


class Law:
    """A binomial count with p at most 0.5, or with no `n` a Poisson count, whose p is 0."""

    def __init__(self, mean: Array, p: Array, n: Array | None) -> None:
        self.mean, self.p, self.n = mean, p, n
        self.tau = 0.39 * reciprocal_root(mean * (1 - p), 2)
        self.width = 4 * (self.tau + self.tau * atanh_rest(self.tau))
        self.fraction = mean - np.floor(mean)
        self.centre = self.fraction + (p * 0.5 - 0.25)

    def search(self, u: Array) -> Array:
        n, p, odds = self.n, self.p, self.p / (1 - self.p)
        term = exponential(-self.mean if n is None else n * logarithm(1 - p, -p).value)
        rest, count = u * (1 - 2**-43) - term, np.zeros_like(u)
        for k in range(1, 65):
            count += rest > 0
            term = np.where(
                rest > 0, term * (self.mean if n is None else n * odds - (k - 1) * odds), 0
            )
            rest = rest * k - term
        return count

    def attempt(self, u: Array, v: Array) -> tuple[Array, Array]:
        odds = u / (1 - u)
        j = np.floor(logarithm(odds, odds - 1).value / self.width + (self.centre + 0.5))
        (k, w, height), n = self.at(j), np.inf if self.n is None else self.n
        return k, (k >= 0) & (k <= n) & (v * (4.24 + 1.2 * self.tau) * w < height)

    def at(self, j: Array) -> tuple[Array, Array, Array]:
        """The count that is j from floor(mean), and two numbers whose ratio is its acceptance."""
        k, w = np.floor(self.mean) + j, exponential(-np.abs(j - self.centre) * self.width)
        log, lean = log_chance(k, j - self.fraction, self.mean), self.tau * (1 - w)
        if self.n is not None:
            log = log + log_chance(self.n - k, self.fraction - j, self.n - self.mean)
        return k, w, exponential(log) * ((1 + w) * (1 + w) - lean * lean)


@np.errstate(all="ignore")
def _counts(blocks: Callable[[int], Array], mean: Array, p: Array, n: Any, mirrored: Any) -> Array:
    law = Law(mean, p, n)

    def attempt(number: int) -> tuple[Array, Array]:
        w = blocks(number)
        u = np.where(mirrored, 1 - _uniform(w[0], w[1]), _uniform(w[0], w[1]))
        k, accepted = law.attempt(u, _uniform(w[2], w[3]))
        if number:
            return k, accepted
        return np.where(mean < SWITCH, law.search(u), k), accepted | (mean < SWITCH)

    return _first_accepted(attempt)


def poisson(seed: int, stream: int, i: Array, rate: Array) -> Array:
    """This and the next take float64, whatever the dtype."""
    return _counts(lambda j: block(seed, stream, i, POISSON, j), rate, rate * 0, None, False) + 0.0


def binomial(seed: int, stream: int, i: Array, n: Array, prob: Array) -> Array:
    p = np.minimum(prob, 1 - prob)
    k = _counts(lambda j: block(seed, stream, i, BINOMIAL, j), n * p, p, n, prob > 0.5)
    return np.where(prob > 0.5, n - k, k) + 0.0


@np.errstate(over="ignore", under="ignore")
def log_normal(seed: int, stream: int, i: Array, real: Any, mean: float, sigma: float) -> Array:
    z = _normal(block(seed, stream, i, LOG_NORMAL), real)
    return times_exponential(1.0, real(sigma) * z + real(mean))


def cauchy(seed: int, stream: int, i: Array, real: Any, median: float, sigma: float) -> Array:
    above, below = (_normal(block(seed, stream, i, CAUCHY, 0, which), real) for which in (0, 1))
    return np.asarray(real(sigma) * (above / below) + real(median))


def geometric(seed: int, stream: int, i: Array, p: float) -> Array:
    e = _exponential_variate(block(seed, stream, i, GEOMETRIC), np.float64)
    chance = np.array([max(p, 2.0**-1000)])
    return np.asarray(np.floor(e / -logarithm(1 - chance, -chance).value) + 1)


@np.errstate(all="ignore")
def rounded(seed: int, stream: int, i: Array, x: Array, bits: int, least_step: float) -> Array:
    """float32 values, to a dtype with this many bits of precision and this least subnormal."""
    size = np.abs(x).astype(np.float64)
    step = np.maximum(np.ldexp(1.0, np.frexp(size)[1] - bits), least_step)
    fraction, whole = np.modf(size / step)
    away = words(seed, stream ^ ROUNDING, i) >> 1 < np.floor(fraction * 2**31)
    return np.asarray(np.copysign((whole + away) * step, x).astype(np.float32))
