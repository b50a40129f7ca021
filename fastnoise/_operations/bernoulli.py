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


def _with_input(name: str, asserts: bool) -> Operation:
    def constants(dtype: torch.dtype) -> Scalars:
        return _ONES[dtype], int(asserts)

    operands = (Operand("p", 1, asserts),)
    return Operation(
        name,
        (*_ONES,),
        lambda: (),
        constants,
        operands,
        trusted=asserts,
        title="bernoulli",
        picks=True,
    )


BERNOULLI = Operation("bernoulli", (*_ONES,), check, lambda dtype, p: (_ONES[dtype], threshold(p)))
# With a probability for each element.
BERNOULLI32, BERNOULLI64 = (_with_input(name, False) for name in ("bernoulli32", "bernoulli64"))
_BY_DTYPE = dict.fromkeys(_checks.REAL, BERNOULLI32) | {torch.float64: BERNOULLI64}
# For `install`, by the dtype of p. As in torch, a GPU stops at a p that is out of range.
ASSERTING = dict.fromkeys(_checks.REAL, _with_input("bernoulli32", True))
ASSERTING[torch.float64] = _with_input("bernoulli64", True)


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
    tensor that broadcasts, and no gradient reaches it. On a GPU its values are not checked: those
    above 1 give 1, and negative ones and NaN give 0. `generator`, `seed` and `offset` are as in
    `normal_`.

    >>> fastnoise.bernoulli_(torch.empty(3), torch.tensor([0.0, 1.0, 0.0]))
    tensor([0., 1., 0.])
    """
    if type(p) is float or not isinstance(p, Tensor):
        return fill(tensor, BERNOULLI, (p,), generator, seed, offset)
    if (operation := _BY_DTYPE.get(p.dtype)) is None:
        raise RefusedTypeError(f"p must be float16, bfloat16, float32 or float64; got {p.dtype}")
    return fill(tensor, operation, (p.detach() if p.requires_grad else p,), generator, seed, offset)
