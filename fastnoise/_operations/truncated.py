"""Normal values between two bounds."""

import functools
import math
from typing import Any, SupportsIndex

import torch

from .. import _checks
from .._backends.job import working_type
from .._engine.fill import fill
from .._engine.operation import Operation, Scalars
from .._errors import RefusedValueError
from .._keys.source import Generators
from .arguments import Seed, Target
from .bounds import fits, not_empty, ordered, rounded
from .masses import masses

_FAR = 12  # Standard deviations. Bounds further out count as this.


def _check(sigma: Any, mean: Any, low: Any, high: Any) -> Scalars:
    return (
        _checks.bounded("sigma", sigma),
        _checks.number("mean", mean),
        *ordered(low, high, finite=False),
    )


@functools.lru_cache(maxsize=256)
def _constants(dtype: torch.dtype, sigma: float, mean: float, low: float, high: float) -> Scalars:
    real = working_type(dtype)
    sigma, mean = fits(real, "sigma", sigma), fits(real, "mean", mean)
    lowest, highest = rounded(dtype, low, math.ceil), rounded(dtype, high, math.floor)
    not_empty(dtype, low, high, lowest, highest)
    if sigma == 0 and not low <= mean <= high:
        raise RefusedValueError(
            f"sigma is 0, so mean={mean} must lie between low={low} and high={high}"
        )
    bounds = ((low - mean) / sigma, (high - mean) / sigma) if sigma else (-_FAR, _FAR)
    a, b = min(max(bounds[0], -_FAR), _FAR), min(max(bounds[1], -_FAR), _FAR)
    width, below_low, below_high, above_low, above_high = exact = masses(a, b)

    # The table resolves z only so finely, and only so far out.
    resolution, least = (1e-6, 2**-9) if real == torch.float32 else (1e-14, 2**-33)
    beyond = max(min(below_high, least) - below_low, 0) + max(min(above_low, least) - above_high, 0)
    advice = "use float64, or " if real == torch.float32 else ""
    if beyond > 1e-5 * width * 2**32 or a == _FAR or b == -_FAR:
        raise RefusedValueError(
            f"low={low} and high={high} lie too far in the tail for {dtype} (sigma={sigma},"
            f" mean={mean}); {advice}bring the outer bound within {7 if advice else 9} sigma"
        )
    if b - a < 1000 * resolution:
        raise RefusedValueError(
            f"low={low} and high={high} are too close for sigma={sigma} in {dtype};"
            f" {advice}use uniform_, which is the same shape over so short a range"
        )
    return sigma + 0.0, mean + 0.0, lowest, highest, *exact


TRUNCATED = Operation("truncated", _checks.REAL, _check, _constants, title="trunc_normal")


def trunc_normal_(
    tensor: Target,
    sigma: float = 1.0,
    *,
    mean: float = 0.0,
    low: float = -2.0,
    high: float = 2.0,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Target:
    """Fills `tensor` with normal values cut to `low <= x <= high`.

    `sigma` and `mean` are those of the normal before it is cut. The bounds are absolute, not
    multiples of sigma, and may be infinite. `generator`, `seed` and `offset` are as in `normal_`.

    >>> bool(fastnoise.trunc_normal_(torch.empty(100), low=5, high=6).min() >= 5)
    True
    """
    return fill(tensor, TRUNCATED, (sigma, mean, low, high), (generator, seed, offset))
