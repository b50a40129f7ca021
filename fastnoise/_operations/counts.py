"""Poisson and binomial counts."""

import math
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from .. import _checks
from .._engine.fill import fill
from .._engine.operation import Operand, Operation, Scalars
from .._keys.source import Generators
from .arguments import Seed
from .parameters import Parameter, as_tensors, empty_for, no_scalars, result_type


def _constants(dtype: torch.dtype) -> Scalars:
    return 1.0, 0.0, 0.0, torch.finfo(dtype).max


_TRIALS = Operand("count", math.inf, True, whole=True), Operand("prob", 1, True)
POISSON = Operation(
    "poisson", _checks.REAL, no_scalars, _constants, (Operand("rate", math.inf, True),), True
)
BINOMIAL = Operation("binomial", _checks.REAL, no_scalars, _constants, _TRIALS, True)


def poisson(
    rate: Parameter, *, generator: Generators = None, seed: Seed = None, offset: SupportsIndex = 0
) -> Tensor:
    """A Poisson count for each element of `rate`, in its dtype. The key comes as in `normal_`.

    A rate that is negative, infinite or NaN raises ValueError, or on a GPU fails an assertion.

    >>> fastnoise.poisson(torch.tensor([0.0, 3.0, 1e6]), seed=12345)
    @@poisson
    """
    return _counts(POISSON, (rate,), generator, seed, offset)


def binomial(
    count: Parameter,
    prob: Parameter,
    *,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Tensor:
    """The successes in `count` trials that each have the chance `prob`. Otherwise as `poisson`.

    The two broadcast, and `count` must be whole. The result has their floating-point dtype.

    >>> fastnoise.binomial(100, torch.tensor([0.0, 0.3, 1.0]), seed=12345)
    @@binomial
    """
    return _counts(BINOMIAL, (count, prob), generator, seed, offset)


def _counts(operation: Operation, given: tuple[Any, ...], *key: Any) -> Tensor:
    dtype = result_type(operation, given)
    if all(isinstance(each, Tensor) and each.is_floating_point() for each in given):
        tensors = as_tensors(given, dtype)
    else:  # A number or an integer must not be rounded before it is used.
        tensors = as_tensors(given, torch.float64)
    counts = fill(empty_for(tensors), operation, tensors, key[0], key[1], key[2], True)
    return counts if counts.dtype == dtype else counts.clamp_max(torch.finfo(dtype).max).to(dtype)
