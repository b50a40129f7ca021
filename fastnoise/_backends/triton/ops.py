"""Each operation's arithmetic in Triton. The rest of its description comes from csrc/ops."""

# Triton reads the annotations of a jitted function, so they cannot be Python's types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .stream import clamp, negate, quantile, signed_uniform


class Steps(NamedTuple):
    """`c` holds a Job's constants, and the table has the working type."""

    unscaled: Any  # (w, extra, table, c)
    finish: Any  # (unscaled, scale, shift, c)
    cost: int = 1  # Roughly, in normals. A dearer operation takes shorter tiles.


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
def sort_key(w, extra, table, c):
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


STEPS = {
    "normal": Steps(normal, scaled),
    "add": Steps(normal, scaled),
    "uniform": Steps(uniform, clamped),
    "truncated": Steps(truncated, clamped, cost=2),
    "permutation": Steps(sort_key, unchanged),
}
