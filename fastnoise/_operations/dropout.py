"""Dropout: a Bernoulli draw, applied to an input in the same pass."""

from typing import SupportsIndex

import torch
from torch import Tensor

from .. import _checks
from .._engine.multiply import multiply
from .._engine.operation import Operand, Operation, Scalars
from .._errors import RefusedTypeError
from .._keys.source import Generators, source
from .arguments import Seed
from .bernoulli import check, threshold


def _constants(dtype: torch.dtype, p: float) -> Scalars:
    q = 1 - _checks.probability(p)
    return threshold(q), 1 / q if q else 0.0


DROPOUT = Operation(
    "dropout", _checks.REAL, check, _constants, (Operand("input"),), detaches_operands=True
)
# Its mask alone, which torch's own dropout returns too.
MASK = Operation(
    "bernoulli",
    (torch.bool,),
    check,
    lambda _, p: (1, threshold(1 - p)),
    graph_flag=True,
    title="dropout",
)


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Tensor:
    """Zeroes each element with probability `p`, and multiplies the others by `1 / (1 - p)`.

    No mask is stored: the backward pass draws it again from the key. With `inplace`, the result is
    written into `input`. With `p=0` or `training=False` the result is `input` itself, and no key is
    taken. `generator`, `seed` and `offset` are as in `normal_`.

    >>> fastnoise.dropout(torch.ones(6), seed=12345)
    tensor([2., 2., 0., 0., 0., 0.])
    """
    if not isinstance(input, Tensor):
        raise RefusedTypeError(f"input must be a tensor; got {type(input).__name__}")
    if type(p) is not float or not 0 <= p <= 1:
        p = _checks.probability(p)
    if training and p != 0:
        return multiply(input, DROPOUT, (p,), (generator, seed, offset), inplace)
    if generator is not None or seed is not None or type(offset) is not int or offset:
        source((generator, seed, offset))  # Bad arguments are bad in evaluation too.
    return input
