"""From an operation's scalars to the constants of its kernel. See docs/stream.md.

Nothing here uses the platform's libm: frexp and floor are exact, and mpmath works in integers.
"""

import functools
import math
from collections.abc import Callable

import torch

from . import _C
from ._backends.job import ADD, NORMAL, TRUNCATED, UNIFORM, working_type

_SQRT_HALF = 0.7071067811865476
_FAR = 12  # Standard deviations. Bounds further out count as this.


def constants(op: int, scalars: tuple[float, ...], dtype: torch.dtype) -> tuple[float, ...]:
    """Raises ValueError where `dtype` cannot hold the result rightly."""
    return _C.exactly(_BY_OP[op], (dtype, *scalars)) if op in _BY_OP else ()


def _fits(dtype: torch.dtype, **values: float) -> None:
    for name, value in values.items():
        if not abs(value) <= torch.finfo(dtype).max:
            raise ValueError(f"{name} is {value}, beyond the range of {dtype}; use a wider dtype")


def _normal(dtype: torch.dtype, sigma: float, mean: float) -> tuple[float, ...]:
    scale = sigma * _SQRT_HALF if dtype.is_complex else sigma
    _fits(working_type(dtype), sigma=scale, mean=mean)
    return scale, mean


def _add(dtype: torch.dtype, sigma: float, alpha: float) -> tuple[float, ...]:
    _fits(working_type(dtype), **{"alpha * sigma": alpha * sigma})
    return _normal(dtype, alpha * sigma, 0.0)


def _to(
    dtype: torch.dtype, x: float, rounding: Callable[[float], int], below: bool = False
) -> float:
    """`x` rounded to a finite value of `dtype`; with `below`, to the next one down from `x`."""
    info = torch.finfo(dtype)
    if abs(x) > info.max:
        return math.copysign(info.max, x)
    fraction, exponent = math.frexp(x)
    exponent -= below and fraction == 0.5  # Steps are finer just under a power of two.
    step = max(math.ldexp(0.5, exponent) if x else 0, info.tiny) * info.eps
    return (rounding(x / step) - below) * step


class NoValueError(ValueError):
    """The bounds are too close for the dtype."""


def _not_empty(dtype: torch.dtype, low: float, high: float, lowest: float, highest: float) -> None:
    if not (lowest <= highest and low <= highest and lowest <= high):
        raise NoValueError(
            f"low={low} and high={high} leave no value to draw once they are rounded to {dtype};"
            " widen them, or use a wider dtype"
        )


@functools.lru_cache(maxsize=256)
def _uniform(dtype: torch.dtype, low: float, high: float) -> tuple[float, ...]:
    dtype, real = dtype.to_real(), working_type(dtype)
    _fits(dtype, low=low, high=high)
    _fits(real, **{"high - low": high - low})
    # Below `high` as the dtype holds it, since that is what torch compares with.
    highest = _to(dtype, _to(dtype, _to(real, high, round), round), round, below=True)
    lowest = _to(dtype, low, math.ceil)
    _not_empty(dtype, low, high, lowest, highest)
    return high - low, low + 0.0, lowest, highest


@functools.lru_cache(maxsize=256)
def _truncated(
    dtype: torch.dtype, sigma: float, mean: float, low: float, high: float
) -> tuple[float, ...]:
    real = working_type(dtype)
    _fits(real, sigma=sigma, mean=mean)
    lowest, highest = _to(dtype, low, math.ceil), _to(dtype, high, math.floor)
    _not_empty(dtype, low, high, lowest, highest)
    if sigma == 0 and not low <= mean <= high:
        raise ValueError(f"sigma is 0, so mean={mean} must lie between low={low} and high={high}")
    bounds = ((low - mean) / sigma, (high - mean) / sigma) if sigma else (-_FAR, _FAR)
    a, b = (min(max(bound, -_FAR), _FAR) for bound in bounds)
    masses = _masses(a, b)

    # The table resolves z only so finely, and only so far out.
    resolution, least = (1e-6, 2**-9) if real == torch.float32 else (1e-14, 2**-33)
    width, below_low, below_high, above_low, above_high = masses
    beyond = max(min(below_high, least) - below_low, 0) + max(min(above_low, least) - above_high, 0)
    advice = "use float64, or " if real == torch.float32 else ""
    if beyond > 1e-5 * width * 2**32 or a == _FAR or b == -_FAR:
        raise ValueError(
            f"low={low} and high={high} lie too far in the tail for {dtype} (sigma={sigma},"
            f" mean={mean}); {advice}bring the outer bound within {7 if advice else 9} sigma"
        )
    if b - a < 1000 * resolution:
        raise ValueError(
            f"low={low} and high={high} are too close for sigma={sigma} in {dtype};"
            f" {advice}use uniform_, which is the same shape over so short a range"
        )
    return sigma + 0.0, mean + 0.0, lowest, highest, *masses


def _masses(a: float, b: float) -> tuple[float, ...]:
    """The mass between a and b, then 2^32 times that below a, below b, above a and above b."""
    import mpmath  # Slow to import.

    mp = mpmath.MPContext()
    mp.prec = 256
    tails = [mp.ncdf(x) for x in (a, b, -a, -b)]
    return float(tails[1] - tails[0]), *(float(tail * 2**32) for tail in tails)


_BY_OP: dict[int, Callable[..., tuple[float, ...]]] = {
    NORMAL: _normal,
    ADD: _add,
    UNIFORM: _uniform,
    TRUNCATED: _truncated,
}
