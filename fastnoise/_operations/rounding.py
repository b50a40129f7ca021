"""Stochastic rounding to bfloat16 and float16."""

from collections.abc import Iterable
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from .. import _checks
from .._engine import tensors
from .._engine.fill import fill
from .._engine.operation import Operand, Operation, Scalars
from .._errors import RefusedTypeError, RefusedValueError
from .._keys.source import Generators
from .arguments import Seed, Target
from .bounds import fits

_HALVES = torch.bfloat16, torch.float16


def _constants(dtype: torch.dtype, alpha: float) -> Scalars:
    return (fits(torch.float32, "alpha", alpha),)


def _check(alpha: Any) -> Scalars:
    return (_checks.number("alpha", alpha),)


ROUND = Operation(
    "round", _HALVES, lambda: (), lambda _: (), (Operand("source"),), title="copy_stochastic"
)
# For an input in float32, and for one in the target's own dtype.
ADD_ROUND32, ADD_ROUND16 = (
    Operation(name, _HALVES, _check, _constants, (Operand("other"),), title="add_stochastic")
    for name in ("add_round32", "add_round16")
)


def copy_stochastic_(
    target: Target,
    source: Tensor | Iterable[Tensor],
    *,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Target:
    """Copies a float32 `source` into a bfloat16 or float16 `target`, and returns that.

    Each value becomes one of its two neighbours, with the chances that make its mean exact. Both
    may be lists of equal length, which take consecutive positions. `generator`, `seed` and `offset`
    are as in `normal_`.

    >>> half = torch.empty(4, dtype=torch.bfloat16)
    >>> fastnoise.copy_stochastic_(half, torch.full((4,), 257.0), seed=12345)
    tensor([258., 256., 258., 256.], dtype=torch.bfloat16)
    """
    target, source = _paired("source", target, source)
    return fill(target, ROUND, (source,), (generator, seed, offset))


def add_stochastic_(
    target: Target,
    other: Tensor | Iterable[Tensor],
    *,
    alpha: float = 1.0,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Target:
    """Adds `alpha * other` to `target` in float32, and rounds the sum as `copy_stochastic_` does.

    So an update that is far smaller than a step of the dtype still counts, on average, unless it is
    too small even for float32. `generator`, `seed` and `offset` are as in `normal_`.

    >>> weights = torch.ones(10000, dtype=torch.bfloat16)
    >>> fastnoise.add_stochastic_(weights, weights, alpha=0.001, seed=12345).float().mean()
    tensor(1.0010)
    """
    target, given = _paired("other", target, other)
    pairs = zip(target, given, strict=True) if isinstance(given, list) else [(target, given)]
    operation = ADD_ROUND16 if all(a.dtype == b.dtype for a, b in pairs) else ADD_ROUND32
    return fill(target, operation, (alpha, given), (generator, seed, offset))


def _paired(name: str, target: Any, given: Any) -> tuple[Any, Any]:
    """Two tensors, or targets and a list with as many tensors."""
    if isinstance(target, Tensor) != isinstance(given, Tensor):
        raise RefusedTypeError(
            f"target and {name} must both be tensors, or both lists of them; got"
            f" {type(target).__name__} and {type(given).__name__}"
        )
    if isinstance(given, Tensor):
        return target, _checked(name, given)
    targets, inputs = tensors.listed(target, _HALVES), tensors.listed(given, _checks.REAL)
    if len(targets) != len(inputs):
        raise RefusedValueError(f"target has {len(targets)} tensors, but {name} has {len(inputs)}")
    inputs = [_checked(name, each) for each in inputs]
    return target if isinstance(target, list | tuple) else targets, inputs


def _checked(name: str, value: Tensor) -> Tensor:
    if value.dtype not in (torch.float32, *_HALVES):
        raise RefusedTypeError(
            f"{name} must be float32, bfloat16 or float16; got {value.dtype}. Pass {name}.float()"
        )
    return value
