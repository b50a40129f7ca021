"""The arithmetic of docs/stream.md that several operations share, as in csrc/values.h.

Every float operation is an explicit fma or a conversion. That leaves a compiler nothing to
contract, so these functions are also right inside users' kernels, where fusion is on.
"""

# Triton reads the annotations of a jitted function, so they cannot be Python's types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import numpy as np
import torch
import triton
import triton.language as tl

from ..capture import lasting
from ..tables import NORMAL, coefficients


def new_table(device: torch.device, real: torch.dtype, which: int = NORMAL) -> torch.Tensor:
    """What `polynomial` reads. A float64 row is padded, so that it too loads 16 bytes at a time."""
    rows = np.pad(coefficients(which, real), ((0, 0), (0, int(real == torch.float64))))
    return lasting(rows.shape, real, device).copy_(torch.from_numpy(rows))


@triton.jit
def philox(x0, x1, seed, stream):
    """The block whose counter starts with the uint32 words x0 and x1."""
    x2, x3 = stream.to(tl.uint32), (stream >> 32).to(tl.uint32)
    k0, k1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        p, q = x0.to(tl.uint64) * 0xD2511F53, x2.to(tl.uint64) * 0xCD9E8D57
        x0, x2 = (q >> 32).to(tl.uint32) ^ (x1 ^ k0), (p >> 32).to(tl.uint32) ^ (x3 ^ k1)
        x1, x3 = q.to(tl.uint32), p.to(tl.uint32)
        k0 = tl.add(k0, 0x9E3779B9, sanitize_overflow=False)
        k1 = tl.add(k1, 0xBB67AE85, sanitize_overflow=False)
    return x0, x1, x2, x3


@triton.jit
def words(low, high, seed, stream, KIND: tl.constexpr, SECOND: tl.constexpr):
    """A block's four words w[i], then four extras: v[i] with SECOND, and otherwise w[i ^ 1]."""
    high |= KIND << 29
    w = philox(low, high, seed, stream)
    extra = (w[1], w[0], w[3], w[2])
    if SECOND:
        extra = philox(low, high | 1 << 31, seed, stream)
    return w, extra


@triton.jit
def signed_uniform(w, extra, REAL: tl.constexpr):
    whole = w.to(tl.int32).to(REAL)
    if REAL.is_fp64():
        return tl.fma(tl.fma(extra.to(REAL), 2.0, 1.0), 2.0**-33, whole)
    else:
        return tl.fma((extra << 24 | 1 << 23).to(REAL), 2.0**-32, whole)


@triton.jit
def polynomial(t, table, skipped):
    """That of t's row, counted after `skipped` rows."""
    if t.dtype.is_fp64():
        bits = t.to(tl.uint64, bitcast=True)
        row = table - (1023 - 33) * 8 * 10 + (((bits >> 49).to(tl.int32) & 0x3FFF) + skipped) * 10
        x = tl.fma((bits & (2**49 - 1) | 1024 << 52).to(tl.float64, bitcast=True), 0.5, -1.0625)
        pairs = tl.expand_dims(row, -1) + tl.arange(0, 2)
        z, _ = tl.split(tl.load(pairs + 8))
        for k in tl.static_range(6, -2, -2):
            even, odd = tl.split(tl.load(pairs + k))
            z = tl.fma(tl.fma(z, x, odd), x, even)
        return z
    else:
        bits = t.to(tl.uint32, bitcast=True)
        row = table - (127 - 9) * 8 * 4 + ((bits >> 20 & 0x7FF).to(tl.int32) + skipped) * 4
        c = tl.load(tl.expand_dims(row, -1) + tl.arange(0, 4))
        even, odd = tl.split(tl.reshape(c, c.shape[:-1] + [2, 2]))  # noqa: RUF005
        c0, c2 = tl.split(even)
        c1, c3 = tl.split(odd)
        x = tl.abs(t)
        return tl.fma(tl.fma(tl.fma(c3, x, c2), x, c1), x, c0)


@triton.jit
def quantile(t, table):
    """The normal value that t stands for."""
    BITS: tl.constexpr = tl.uint64 if t.dtype.is_fp64() else tl.uint32
    sign = t.to(BITS, bitcast=True) & 1 << t.dtype.primitive_bitwidth - 1
    return (polynomial(t, table, 0).to(BITS, bitcast=True) ^ sign).to(t.dtype, bitcast=True)


@triton.jit
def clamp(x, lowest, highest):
    x = tl.where(x < lowest, lowest, x)
    return tl.where(x > highest, highest, x)


@triton.jit
def negate(x):
    """Triton's own minus subtracts from zero."""
    if x.dtype.is_fp64():
        return (x.to(tl.uint64, bitcast=True) ^ 1 << 63).to(x.dtype, bitcast=True)
    else:
        return (x.to(tl.uint32, bitcast=True) ^ 1 << 31).to(x.dtype, bitcast=True)
