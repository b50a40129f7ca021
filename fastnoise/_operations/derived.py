"""The draws of torch's that follow from a normal or an exponential value, for `install`."""

import math
from typing import Any

import torch

from .. import _checks
from .._engine.operation import Operation, Scalars
from .._errors import RefusedValueError


def _check(sigma: Any, centre: Any) -> Scalars:
    if not sigma > 0:
        raise RefusedValueError(f"sigma must be positive; got {sigma}")
    return float(sigma), float(centre)


def _check_geometric(p: Any, highest: Any) -> Scalars:
    if not 0 < p < 1:
        raise RefusedValueError(f"p must be between 0 and 1; got {p}")
    return max(p, 2.0**-1000), 0.0, 1.0, highest  # Exported graphs hold all four.


def greatest(dtype: torch.dtype) -> float:
    """The greatest float64 that converts to the dtype."""
    if dtype in _checks.REAL:
        return torch.finfo(dtype).max
    return min(float(torch.iinfo(dtype).max), math.nextafter(2.0**63, 0))


_WORKING = torch.float32, torch.float64
LOG_NORMAL = Operation("log_normal", _WORKING, _check, lambda _, *scalars: scalars)
CAUCHY = Operation("cauchy", _WORKING, _check, lambda _, *scalars: scalars)
GEOMETRIC = Operation(
    "geometric", _WORKING[1:], _check_geometric, lambda _, p, *rest: (p, rest[-1])
)
