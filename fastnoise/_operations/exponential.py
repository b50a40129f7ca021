"""Exponential values."""

from typing import Any, SupportsIndex

import torch

from .. import _checks
from .._engine.fill import fill
from .._engine.operation import Operation, Scalars
from .._errors import RefusedValueError
from .._keys.source import Generators
from .arguments import Seed, Target


def _check(rate: Any) -> Scalars:
    checked = _checks.number("rate", rate)
    if checked <= 0:
        raise RefusedValueError(f"rate must be positive; got {checked}")
    return (checked,)


def _constants(dtype: torch.dtype, rate: float) -> Scalars:
    info, scale = torch.finfo(dtype), 1 / _check(rate)[0]
    if not info.tiny <= scale <= info.max / 16:
        raise RefusedValueError(
            f"in {dtype} the rate must be from {16 / info.max:.3g} to {1 / info.tiny:.3g}; got"
            f" {rate}. Use a wider dtype, or draw with rate=1 and scale the result"
        )
    return scale, 0.0, info.tiny * info.eps, info.max


EXPONENTIAL = Operation("exponential", _checks.REAL, _check, _constants)


def exponential_(
    tensor: Target,
    rate: float = 1.0,
    *,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Target:
    """Fills `tensor` with exponential values whose mean is `1 / rate`.

    None is 0 or infinite, in any dtype, so taking logarithms or dividing by them is safe.
    `generator`, `seed` and `offset` are as in `normal_`.

    >>> bool(fastnoise.exponential_(torch.empty(10000, dtype=torch.float16)).min() > 0)
    True
    """
    return fill(tensor, EXPONENTIAL, (rate,), (generator, seed, offset))
