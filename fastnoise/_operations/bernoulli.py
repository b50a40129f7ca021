"""Ones and zeros."""

import math
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from .. import _checks
from .._engine.fill import fill
from .._engine.operation import Operand, Operation, Scalars
from .._errors import RefusedTypeError
from .._keys.source import Generators
from .arguments import Seed, Target

_ONES = dict.fromkeys(_checks.INTEGRAL, 1) | {  # As bits.
    torch.float16: 15 << 10,
    torch.bfloat16: 127 << 7,
    torch.float32: 127 << 23,
    torch.float64: 1023 << 52,
}


def check(p: Any) -> Scalars:
    return (_checks.probability(p),)


def threshold(p: float) -> int:
    """The words below it give a 1."""
    return math.ceil(_checks.probability(p) * 2**33) // 2


def _with_input(name: str) -> Operation:
    return Operation(
        name,
        (*_ONES,),
        lambda: (),
        lambda dtype: (_ONES[dtype], 1),
        (Operand("p", 1, asserts=True),),
        title="bernoulli",
        picks=True,
    )


BERNOULLI = Operation(
    "bernoulli", (*_ONES,), check, lambda dtype, p: (_ONES[dtype], threshold(p)), graph_flag=False
)
# With a probability for each element.
BERNOULLI32, BERNOULLI64 = _with_input("bernoulli32"), _with_input("bernoulli64")
BY_DTYPE = dict.fromkeys(_checks.REAL, BERNOULLI32) | {torch.float64: BERNOULLI64}


def bernoulli_(
    tensor: Target,
    p: float | Tensor = 0.5,
    *,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Target:
    """Fills `tensor` with ones, each with probability `p`, and zeros.

    The dtype may be bool, an integer or a real one, and does not affect the values. `p` may be a
    tensor that broadcasts, and no gradient reaches it. A value outside [0, 1] raises
    ValueError, or on a GPU fails an assertion. `generator`, `seed` and `offset` are as in
    `normal_`.

    >>> fastnoise.bernoulli_(torch.empty(3), torch.tensor([0.0, 1.0, 0.0]))
    tensor([0., 1., 0.])
    """
    if type(p) is float or not isinstance(p, Tensor):
        return fill(tensor, BERNOULLI, (p,), (generator, seed, offset))
    if (operation := BY_DTYPE.get(p.dtype)) is None:
        raise RefusedTypeError(f"p must be float16, bfloat16, float32 or float64; got {p.dtype}")
    return fill(
        tensor, operation, (p.detach() if p.requires_grad else p,), (generator, seed, offset)
    )
