"""Stream version 1 in NumPy, written to be read. Every back end is tested against it.

`real` is the working type, np.float32 or np.float64. `i` is a uint64 array of positions.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastnoise._stream import exponential32, exponential64, table32, table64

Array = NDArray[Any]
NORMAL, UNIFORM, TRUNCATED, PERMUTATION = range(4)  # The kinds of draw.
# The other kinds xor one of these into the stream, and leave the counter's kind bits at 0.
BERNOULLI = 0x83555A586F017E25
INTEGERS = 0xB64A67344DCDC73B
EXPONENTIAL = 0xFB7AFB8450D24B34
RACE = 0x940B9874E83CEF1C
CHOICE = 0x2AE2EA44308882F9
_LOW = 0xFFFFFFFF


def philox(counter: list[Any], seed: int) -> Array:
    """Philox4x32-10. The four words are held in uint64, so that products fit."""
    x0, x1, x2, x3 = np.broadcast_arrays(*(np.asarray(c, np.uint64) for c in counter))
    k0, k1 = seed & _LOW, seed >> 32
    for _ in range(10):
        p, q = x0 * 0xD2511F53, x2 * 0xCD9E8D57
        x0, x1, x2, x3 = (q >> 32) ^ x1 ^ k0, q & _LOW, (p >> 32) ^ x3 ^ k1, p & _LOW
        k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
    return np.array([x0, x1, x2, x3], np.uint32)


def words(seed: int, stream: int, i: Array, kind: int = NORMAL, second: bool = False) -> Array:
    """w[i], or v[i] when `second`."""
    high = (i >> 34) | (kind << 29) | (second << 31)
    blocks = philox([(i >> 2) & _LOW, high, stream & _LOW, stream >> 32], seed)
    return np.asarray(np.choose((i & 3).astype(np.intp), blocks))


def signed_uniform(seed: int, stream: int, i: Array, kind: int, real: Any) -> Array:
    """t: 2^32 times the mass below the value if positive, minus the mass above it if negative."""
    if real is np.float32:
        f = ((words(seed, stream, i ^ 1, kind) & 255) + 0.5) / 2**8
    else:
        f = (words(seed, stream, i, kind, second=True) + 0.5) / 2**32
    return np.asarray(words(seed, stream, i, kind).view(np.int32).astype(real) + f.astype(real))


def quantile(t: Array) -> Array:
    """The normal value that t stands for."""
    z = _polynomial(t, table32() if t.dtype == np.float32 else table64())
    return np.where(t < 0, -z, z)


def exponential_quantile(t: Array) -> Array:
    """The exponential value that t stands for."""
    table = exponential32() if t.dtype == np.float32 else exponential64()
    return _polynomial(t, table, np.where(t < 0, len(table) // 2, 0))


def _polynomial(t: Array, table: Array, first_row: Array | int = 0) -> Array:
    x: Array = np.abs(t)
    if t.dtype == np.float32:
        rows = table[first_row + (x.view(np.int32) >> 20) - (127 - 9) * 8]
    else:
        bits = x.view(np.int64)
        rows = table[first_row + (bits >> 49) - (1023 - 33) * 8]
        x = ((bits & (2**49 - 1)) | (1023 << 52)).view(np.float64) - 1.0625
    y = rows[..., -1]
    for k in reversed(range(rows.shape[-1] - 1)):
        y = fma(y, x, rows[..., k])
    return np.asarray(y)


def normal(seed: int, stream: int, i: Array, real: Any) -> Array:
    """z. A fill is fma(sigma, z, mean), and an add is fma(alpha * sigma, z, x)."""
    return quantile(signed_uniform(seed, stream, i, NORMAL, real))


def normal_sum(seeds: list[int], alphas: list[float], i: Array, x: Array, half: float = 1) -> Array:
    """x is in the working type, and so is the result. `half` is a complex element's factor."""
    real = x.dtype.type
    if len(seeds) == 1:  # An add.
        return fma(normal(seeds[0], 0, i, real), real(alphas[0] * half), x)
    total = np.zeros_like(x)
    for seed, alpha in zip(seeds, alphas, strict=True):
        total = fma(normal(seed, 0, i, real), real(alpha), total)
    return fma(total, real(half), x)


def uniform(seed: int, stream: int, i: Array, real: Any) -> Array:
    """u in [0, 1). A fill is clamp(fma(high - low, u, low))."""
    w = words(seed, stream, i, UNIFORM)
    if real is np.float32:
        return np.asarray((w >> 8).astype(np.float32) / 2**24)
    return np.asarray(w / 2**32 + (words(seed, stream, i, UNIFORM, second=True) >> 11) / 2**53)


def truncated(seed: int, stream: int, i: Array, real: Any, masses: tuple[float, ...]) -> Array:
    """z between two bounds. A fill is clamp(fma(sigma, z, mean))."""
    width, below_low, below_high, above_low, above_high = (real(m) for m in masses)
    s = signed_uniform(seed, stream, i, TRUNCATED, real)
    below = fma(s, width, np.where(s > 0, below_low, below_high))
    above = fma(-s, width, np.where(s > 0, above_low, above_high))
    t = clamp(np.minimum(below, above), 2.0**-9 if real is np.float32 else 2.0**-33, 2.0**31)
    return quantile(np.where(below <= above, t, -t))


def sort_keys(seed: int, stream: int, i: Array) -> Array:
    """Signed 64-bit integers. A permutation is their stable argsort."""
    w, v = (words(seed, stream, i, PERMUTATION, second) for second in (False, True))
    return np.asarray((w.astype(np.uint64) << 32) | v).view(np.int64)


def bernoulli(seed: int, stream: int, i: Array, p: Array | float) -> Array:
    """True with probability p. Both sides of the comparison are exact in float64."""
    return np.asarray((words(seed, stream ^ BERNOULLI, i) + 0.5) / 2**32 < np.float64(p))


def dropout(seed: int, stream: int, i: Array, p: float, x: Array) -> Array:
    """x is in the working type, and so is the result."""
    real = x.dtype.type
    scale = real(1 / (1 - p) if p < 1 else 0)
    with np.errstate(all="ignore"):
        return np.asarray(x * np.where(bernoulli(seed, stream, i, 1 - p), scale, real(0)))


def integers(seed: int, stream: int, i: Array, low: int, high: int) -> Array:
    """Python integers from low to high - 1."""
    fraction, bits = _both_words(seed, stream ^ INTEGERS, i), 64
    if high - low > 2**32:
        third = words(seed, stream ^ INTEGERS, i, kind=1).astype(object)
        fraction, bits = fraction << 32 | third, 96
    return np.asarray(low + ((high - low) * fraction >> bits))


def _both_words(seed: int, stream: int, i: Array) -> Array:
    w, v = (words(seed, stream, i, second=second).astype(object) for second in (False, True))
    return np.asarray(w << 32 | v)


def exponential(seed: int, stream: int, i: Array, real: Any) -> Array:
    """E. A fill is clamp(E * (1 / rate))."""
    return exponential_quantile(signed_uniform(seed, stream ^ EXPONENTIAL, i, 0, real))


def race(seed: int, stream: int, i: Array, weights: Array) -> Array:
    """One row's categories, the winner first. Each has a position, and a working-type weight."""
    e = exponential_quantile(signed_uniform(seed, stream ^ RACE, i, 0, weights.dtype.type))
    mantissa, exponent = np.frexp(weights.astype(np.float64))
    # The bits of weight / E, with the sign's bit lent to the exponent, so that any quotient fits.
    scores = (mantissa / e).view(np.int64) + ((exponent.astype(np.int64) - 1023) << 52)
    return np.argsort(-np.where(weights > 0, scores, 1 - 2**63), kind="stable")


def shares(weights: Array) -> Array:
    """One row's weights as integers, whose sum is a little under 2^63."""
    weights = weights.astype(np.float64)
    shift = 62 - (len(weights) - 1).bit_length() - np.frexp(weights.max())[1]
    bound = np.ldexp(weights, shift).astype(np.int64).sum() + len(weights)
    shift += 63 - np.frexp(np.float64(bound))[1]
    return np.asarray(np.ldexp(weights, shift).astype(np.int64))


def choice(seed: int, stream: int, i: Array, weights: Array) -> Array:
    """Samples with replacement from one row, one for each position."""
    ends = np.cumsum(shares(weights))
    points = int(ends[-1]) * _both_words(seed, stream ^ CHOICE, i) >> 64
    return np.asarray(np.searchsorted(ends, points.astype(np.int64), side="right"))


def clamp(x: Array, lowest: float, highest: float) -> Array:
    """Comparisons, since min and max treat the sign of zero differently on different chips."""
    return np.where(x < lowest, lowest, np.where(x > highest, highest, x))


def fma(a: Array, b: Array, c: Array) -> Array:
    """a * b + c, rounded once. NumPy has no such operation."""
    with np.errstate(all="ignore"):
        if a.dtype == np.float64:
            return np.asarray(np.frompyfunc(_fma64, 3, 1)(a, b, c), np.float64)
        # The product is exact in float64. Rounding the sum to odd makes the second rounding safe.
        product = np.asarray(a, np.float64) * b
        total = product + c
        part = total - product
        error = (product - (total - part)) + (c - part)
        even = (total.view(np.uint64) & 1 == 0) & (np.abs(error) > 0)
        odd = np.where(even, np.nextafter(total, np.copysign(np.inf, error)), total)
        return odd.astype(np.float32)


def _fma64(a: float, b: float, c: float) -> float:
    try:
        (an, ad), (bn, bd), (cn, cd) = (x.as_integer_ratio() for x in (a, b, c))
        numerator = an * bn * cd + cn * ad * bd
        # Python rounds a quotient of integers correctly.
        return numerator / (ad * bd * cd) if numerator else a * b + c
    except (OverflowError, ValueError):  # An infinity or a NaN.
        return a * b + c
