"""Poisson and binomial counts."""

import math
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from .. import _checks
from .._engine.fill import fill
from .._engine.operation import Operand, Operation
from .._keys.source import Generators, Keys, on_behalf_of
from .arguments import Seed
from .parameters import (
    Parameter,
    are_real_tensors,
    as_tensors,
    empty_for,
    lacks_float64,
    no_scalars,
    result_type,
)

POISSON = Operation(
    "poisson",
    _checks.REAL,
    no_scalars,
    lambda dtype: (torch.finfo(dtype).max,),
    (Operand("rate", math.inf, asserts=True),),
    detaches_operands=True,
    picks=True,
)
_STRICT, _LENIENT = 0.0, 1.0  # Whether a GPU's binomial kernel asserts that its operands are valid.
BINOMIAL = Operation(
    "binomial",
    _checks.REAL,
    no_scalars,
    lambda dtype: (torch.finfo(dtype).max, _STRICT),
    (Operand("count", math.inf, asserts=True, integral=True), Operand("prob", 1, asserts=True)),
    detaches_operands=True,
    graph_flag=True,
    picks=True,
)
# For `install`. Like torch's own kernel, it has a result for any count and any probability.
TORCH_BINOMIAL = Operation(
    "binomial",
    _checks.REAL,
    no_scalars,
    lambda dtype: (torch.finfo(dtype).max, _LENIENT),
    (Operand("count"), Operand("prob")),
    graph_flag=False,
    picks=True,
)


def poisson(
    rate: Parameter, *, generator: Generators = None, seed: Seed = None, offset: SupportsIndex = 0
) -> Tensor:
    """A Poisson count for each element of `rate`, in its dtype.

    A rate that is negative, infinite or NaN raises ValueError, or on a GPU fails an assertion.
    `generator`, `seed` and `offset` are as in `normal_`.

    >>> fastnoise.poisson(torch.tensor([0.0, 3.0, 1e6]), seed=12345)
    tensor([0.0000e+00, 6.0000e+00, 9.9969e+05])
    """
    return _counts(POISSON, (rate,), (generator, seed, offset))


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
    `generator`, `seed` and `offset` are as in `normal_`.

    >>> fastnoise.binomial(100, torch.tensor([0.0, 0.3, 1.0]), seed=12345)
    tensor([  0.,  35., 100.])
    """
    return _counts(BINOMIAL, (count, prob), (generator, seed, offset))


def _counts(operation: Operation, given: tuple[Any, ...], keys: Keys) -> Tensor:
    dtype = result_type(operation, given)
    if are_real_tensors(given):
        tensors = as_tensors(given, dtype)
        return fill(empty_for(tensors), operation, tensors, keys, new=True)
    devices = [each.device for each in given if isinstance(each, Tensor) and not each.is_cpu]
    if devices and lacks_float64(devices[0]):
        given = tuple(each.cpu() if isinstance(each, Tensor) else each for each in given)
        keys = on_behalf_of(devices[0], keys)
    # A number or an integer must not be rounded before it is used.
    counts = _counts(operation, as_tensors(given, torch.float64), keys)
    return counts.clamp_max(torch.finfo(dtype).max).to(dtype).to([*devices, counts.device][0])
